// Compiled kernels and tuning choices on disk, shared between processes.
//
// An entry holds its whole key and a checksum, so neither a colliding name nor a damaged file can
// give a wrong kernel. It appears by a rename, so readers never see part of one. A cache that
// cannot be read or written only costs time.
#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace crossfuse {

enum class Entry { kKernel, kChoice };

std::optional<std::string> ReadCacheEntry(const std::string& directory, Entry kind,
                                          absl::string_view key);
// Also removes the entries that were used longest ago, if the cache has outgrown its limit.
void WriteCacheEntry(const std::string& directory, Entry kind, absl::string_view key,
                     absl::string_view value);

// A hash that is the same in every process, as 16 hexadecimal digits.
std::string Digest(absl::string_view bytes);

}  // namespace crossfuse
