#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "crossfuse/tensor.h"

namespace crossfuse {

// For the whole ones in a tensor on the host. They take fewer faults to fill, and fewer entries of
// the TLB.
inline void AskForHugePages(const Tensor& tensor) {
  constexpr int64_t kPageBytes = 2 << 20;
  char* const start = static_cast<char*>(tensor.data());
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % kPageBytes);
  const int64_t pages = (tensor.span_bytes() - skipped) / kPageBytes;
  if (pages > 0) madvise(start + skipped, pages * kPageBytes, MADV_HUGEPAGE);
}

}  // namespace crossfuse
