// The small functions that generated code calls.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "crossfuse/codegen/simt/dialect.h"

namespace crossfuse::simt {

// The definition of every xf_ function that `source` calls, each before its callers. The dialect's
// own come first, and portable ones fill in the rest.
absl::StatusOr<std::string> DefineHelpers(absl::string_view source, const Dialect& dialect);

}  // namespace crossfuse::simt
