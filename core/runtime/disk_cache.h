// Compiled kernels on disk, shared between processes.
//
// An entry holds its whole key and a checksum, so neither a colliding name nor a damaged file can
// give a wrong kernel. It appears by a rename, so readers never see part of one. A cache that
// cannot be read or written only costs time.
#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace crossfuse {

std::optional<std::string> ReadCacheEntry(const std::string& directory, absl::string_view key);
void WriteCacheEntry(const std::string& directory, absl::string_view key, absl::string_view value);

}  // namespace crossfuse
