// Calling a plugin's C functions.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse {

// An xf_sink that appends to a string.
class StringSink : public xf_sink {
 public:
  explicit StringSink(std::string& target)
      : xf_sink{&target, [](void* context, const void* data, size_t size) {
                  static_cast<std::string*>(context)->append(static_cast<const char*>(data), size);
                }} {}
};

inline xf_bytes Bytes(absl::string_view bytes) { return {bytes.data(), bytes.size()}; }

// Calls `function` with an error sink after its other arguments. `who` begins the error's message.
template <typename Function, typename... Args>
absl::Status CallAbi(absl::string_view who, Function function, Args... args) {
  std::string message;
  const StringSink error(message);
  const xf_code code = function(args..., &error);
  if (code == XF_OK) return absl::OkStatus();
  return absl::Status(static_cast<absl::StatusCode>(code), absl::StrCat(who, ": ", message));
}

// The table of an extension at version 1, or null. It must have `size` bytes.
template <typename Table>
const Table* FindExtension(const xf_plugin& plugin, const char* name, size_t size = sizeof(Table)) {
  const auto* table =
      static_cast<const Table*>(plugin.extension ? plugin.extension(name, 1) : nullptr);
  return table && table->struct_size >= size ? table : nullptr;
}

}  // namespace crossfuse
