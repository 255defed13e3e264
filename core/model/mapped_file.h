// A file's bytes, read-only and shared with other processes.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace crossfuse {

struct MappedFile {
  absl::string_view bytes;
  std::shared_ptr<const void> owner;
};

absl::StatusOr<MappedFile> MapFile(const std::string& path);

}  // namespace crossfuse
