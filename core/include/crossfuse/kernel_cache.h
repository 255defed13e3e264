// The cache of compiled kernels, which all devices share.
#pragma once

#include <cstdint>
#include <string>

namespace crossfuse {

// CROSSFUSE_CACHE_DIR, or else crossfuse/ in the user's cache folder. If the variable is set to
// nothing, the result is empty and no kernel is kept on disk.
std::string KernelCacheDirectory();

// Counted since the process began.
struct KernelCacheStats {
  int64_t compiled = 0;
  int64_t disk_hits = 0;
  int64_t memory_hits = 0;
};
KernelCacheStats GetKernelCacheStats();

}  // namespace crossfuse
