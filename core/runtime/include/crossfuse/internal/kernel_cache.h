// The cache of compiled kernels, which all devices share.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace crossfuse {

// CROSSFUSE_CACHE_DIR, or else crossfuse/ in the user's cache folder. If the variable is set to
// nothing, the result is empty and no kernel is kept on disk.
std::string KernelCacheDirectory();

// In bytes: CROSSFUSE_CACHE_MIB, or else 1 GiB. Past it, what was used longest ago is removed.
int64_t KernelCacheLimit();

struct KernelCacheUsage {
  int64_t kernels = 0;
  int64_t choices = 0;  // Of autotuning.
  int64_t bytes = 0;
};
// What is on disk. With `clear` it is also removed; other files in the folder are left alone.
absl::StatusOr<KernelCacheUsage> MeasureKernelCache(bool clear = false);

// Counted since the process began.
struct KernelCacheStats {
  int64_t compiled = 0;
  int64_t disk_hits = 0;
};
KernelCacheStats GetKernelCacheStats();

}  // namespace crossfuse
