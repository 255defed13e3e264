// The lines and words of a text file, however an editor has saved it.
#pragma once

#include <algorithm>

#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace crossfuse::conformance {

// Each ends in LF, CRLF or CR, as for the graph's parser. A byte order mark is dropped.
class Lines {
 public:
  explicit Lines(absl::string_view text, int first_number = 1)
      : rest_(absl::StripPrefix(text, "\xEF\xBB\xBF")), number_(first_number - 1) {}

  // Moves to the next line, if there is one.
  bool Next() {
    if (ended_) return false;
    const auto end = std::ranges::find_if(rest_, [](char c) { return c == '\n' || c == '\r'; });
    line_ = rest_.substr(0, end - rest_.begin());
    rest_.remove_prefix(line_.size());
    ended_ = rest_.empty();
    if (!ended_ && !absl::ConsumePrefix(&rest_, "\r\n")) rest_.remove_prefix(1);
    ++number_;
    return true;
  }

  absl::string_view line() const { return line_; }
  int number() const { return number_; }
  absl::string_view rest() const { return rest_; }  // What follows the line.

 private:
  absl::string_view line_, rest_;
  int number_;
  bool ended_ = false;
};

// A range that finds each word as it is reached.
inline auto SplitWords(absl::string_view line) {
  return absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
}

}  // namespace crossfuse::conformance
