// The lines and words of a text file, however an editor has saved it.
#pragma once

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace crossfuse {

inline constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";

// The length of the LF, CRLF or CR with which the text starts, or 0.
inline size_t LineBreakLength(absl::string_view text) {
  if (text.empty() || (text[0] != '\n' && text[0] != '\r')) return 0;
  return absl::StartsWith(text, "\r\n") ? 2 : 1;
}

class Lines {
 public:
  explicit Lines(absl::string_view text, int first_number = 1)
      : rest_(absl::StripPrefix(text, kByteOrderMark)), number_(first_number - 1) {}

  // Moves to the next line, if there is one.
  bool Next() {
    if (ended_) return false;
    size_t end = 0;
    while (end < rest_.size() && LineBreakLength(rest_.substr(end)) == 0) ++end;
    line_ = rest_.substr(0, end);
    ended_ = end == rest_.size();
    rest_.remove_prefix(end + LineBreakLength(rest_.substr(end)));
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

}  // namespace crossfuse
