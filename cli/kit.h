// The `kit` command, for those who write a plugin.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace crossfuse::cli {

struct KitOptions {
  std::string name;  // Of a plugin to start. If it is empty, the kit's folder is printed.
};
absl::StatusOr<bool> Kit(const KitOptions& options);

}  // namespace crossfuse::cli
