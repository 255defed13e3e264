// The files of conformance/cases, which the build copies into the library.
#pragma once

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace crossfuse::conformance {

struct CaseFile {
  absl::string_view name;  // Its path there, without ".xf".
  absl::string_view text;
};

absl::Span<const CaseFile> CaseFiles();

}  // namespace crossfuse::conformance
