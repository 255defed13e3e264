// The calling convention between the runtime and generated code.
#pragma once

#include <cstdint>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::cpu {

inline constexpr int64_t kNoCheck = INT64_MAX;

// One tile of one phase. The emitter relies on every field having 8 bytes.
struct Task {
  const void* buffers;  // xf_pointer entries.
  const uint64_t* scalars;
  const int64_t* symbols;
  const int64_t* array_offsets;  // In bytes, from `workspace` or `scratch`.
  char* workspace;
  char* scratch;
  int64_t part, parts;    // This tile's number among those along the inner axes.
  int64_t block, blocks;  // The same along the parallel axes.
  int64_t begin[kMaxAxes + 1];
  int64_t end[kMaxAxes + 1];
  // Out: the lowest of the section's checks that has failed, with its first bad value and its size.
  int64_t failed = kNoCheck;
  int64_t value, size;
};
using PhaseFunction = void (*)(Task*);

}  // namespace crossfuse::cpu
