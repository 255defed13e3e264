// The runs of memory that a task reads side by side, and how much of them has been asked for.
#pragma once

#include <cstdint>

#include "runtime/task.h"

namespace crossfuse::cpu {

struct Streams {
  // A core drops prefetches beyond about so many at once.
  static constexpr int64_t kLinesAtOnce = 32;

  // Prefetches the next lines of each, into the second-level cache.
  void Fetch() {
    for (int64_t lines = 0; lines < kLinesAtOnce && fetched < length; lines += count) {
      for (int64_t i = 0; i < count; ++i) {
        __builtin_prefetch(first + i * length + fetched, /*write=*/0, /*locality=*/2);
      }
      fetched += kCacheLineBytes;
    }
  }

  const char* first = nullptr;
  int64_t count = 0, length = 0;  // Each begins where the one before it ends.
  int64_t fetched = 0;
};

}  // namespace crossfuse::cpu
