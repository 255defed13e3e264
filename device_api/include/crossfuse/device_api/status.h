// Early returns for absl::Status and absl::StatusOr.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define XF_RETURN_IF_ERROR(expression)                              \
  do {                                                              \
    if (::absl::Status xf_status = (expression); !xf_status.ok()) { \
      return xf_status;                                             \
    }                                                               \
  } while (false)

#define XF_ASSIGN_OR_RETURN(target, ...) \
  XF_ASSIGN_OR_RETURN_(XF_JOIN(xf_result_, __LINE__), target, __VA_ARGS__)

#define XF_ASSIGN_OR_RETURN_(result, target, ...)      \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
#define XF_JOIN(a, b) XF_JOIN_(a, b)
#define XF_JOIN_(a, b) a##b

namespace crossfuse {

// An InvalidArgument error whose message is the parts, joined.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// The same error, with "context: " before its message.
inline absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return absl::Status(status.code(), absl::StrCat(context, ": ", status.message()));
}

}  // namespace crossfuse
