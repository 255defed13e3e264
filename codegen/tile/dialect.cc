#include "crossfuse/codegen/tile/dialect.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace crossfuse::tile {
namespace {

constexpr absl::string_view kPortable =
#include "tile/portable.inc"
    ;
constexpr absl::string_view kSoftFloat =
#include "tile/soft_float.inc"
    ;
constexpr absl::string_view kSoftMath =
#include "tile/soft_math.inc"
    ;

}  // namespace

Dialect::Dialect(absl::string_view library) {
  for (absl::string_view text : {library, kPortable, kSoftFloat, kSoftMath}) Read(text);
}

void Dialect::Read(absl::string_view library) {
  std::string definition;
  int64_t depth = 0;
  for (absl::string_view line : absl::StrSplit(library, '\n')) {
    line = absl::StripTrailingAsciiWhitespace(line.substr(0, line.find("//")));
    if (line.empty()) continue;
    absl::StrAppend(&definition, line, "\n");
    depth += std::ranges::count(line, '{') - std::ranges::count(line, '}');
    if (depth > 0 || (line[0] != '#' && line.back() != '}' && line.back() != ';')) continue;
    // The name is the last before the parameters or the body, since a result's type may be one too.
    const size_t start = definition.rfind("xf_", definition.find_first_of("({"));
    if (start == std::string::npos) {
      preamble_ += definition;
    } else {
      const size_t end = definition.find_first_of(" (\n", start);
      functions_.try_emplace(definition.substr(start, end - start), definition);
    }
    definition.clear();
  }
}

std::optional<std::string> Dialect::Function(absl::string_view name) const {
  const auto found = functions_.find(name);
  return found == functions_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace crossfuse::tile
