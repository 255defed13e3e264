// Reads JSON from outside. It builds no tree, so memory does not grow with the text.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"

namespace crossfuse::cli {

// The start of a container, whose members are visited next.
struct JsonObject {};
struct JsonArray {};
// std::monostate is null, or a number that is no 64-bit integer.
using JsonValue =
    std::variant<std::monostate, bool, int64_t, absl::string_view, JsonObject, JsonArray>;
// The keys that lead from the root to a value. An array's items have the empty key.
using JsonPath = absl::Span<const std::string>;

// Visits the values in order, and stops at the first error. More than 64 levels are one.
absl::Status VisitJson(absl::string_view text,
                       absl::FunctionRef<absl::Status(JsonPath, const JsonValue&)> visit);

}  // namespace crossfuse::cli
