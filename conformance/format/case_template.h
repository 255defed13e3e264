// The first step in reading a file of cases: it is cut at each `case` directive, and each part is
// repeated over the values of its `for` directives.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace crossfuse::conformance {

using Words = std::vector<absl::string_view>;

// The words of the line's directive, or none. They end at a comment, unless they are free text.
absl::StatusOr<Words> DirectiveOf(absl::string_view line);
absl::Status AtLine(int number, const absl::Status& status);

// One case of a file, before its parameters are replaced. It points into the file's text.
class CaseTemplate {
 public:
  using Binding = std::map<absl::string_view, absl::string_view>;

  // Fails, before anything is expanded, if the result would be past a limit.
  static absl::StatusOr<std::vector<CaseTemplate>> Split(absl::string_view text);

  // The combinations of its parameters' values. They are numbered with the last varying fastest.
  size_t count() const { return count_; }
  Binding Bind(size_t combination) const;
  // Such as "/row_sums:T=f32:N=7".
  std::string NameSuffix(size_t combination) const;
  // With `as_in_file`, empty lines stand for the cases before it, so that lines keep their numbers.
  std::string Text(const Binding& binding, bool as_in_file) const;

 private:
  // A `for` directive. Each of `values` has a part for each of `names`.
  struct Loop {
    Words names, values;
  };
  struct Size {
    double bytes = 0, statement_bytes = 0;
  };

  absl::Status AddLoop(const Words& words);
  std::vector<std::pair<absl::string_view, absl::string_view>> Pairs(size_t combination) const;
  absl::StatusOr<Size> Measure();

  absl::string_view name_;
  absl::string_view shared_, own_;  // The lines before the file's first case, and its own.
  int own_line_ = 1;                // The number of the first of those.
  std::vector<Loop> loops_;
  size_t count_ = 1;
};

}  // namespace crossfuse::conformance
