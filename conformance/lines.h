// The lines of a text file, however an editor has saved it.
#pragma once

#include <vector>

#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace crossfuse::conformance {

// Each ends in LF, CRLF or CR, as for the graph's parser. A byte order mark is dropped.
inline std::vector<absl::string_view> SplitLines(absl::string_view text) {
  absl::ConsumePrefix(&text, "\xEF\xBB\xBF");
  std::vector<absl::string_view> lines;
  while (true) {
    const size_t end = text.find_first_of("\r\n");
    lines.push_back(text.substr(0, end));
    if (end == text.npos) return lines;
    text.remove_prefix(end + (text.substr(end, 2) == "\r\n" ? 2 : 1));
  }
}

}  // namespace crossfuse::conformance
