// The calling convention between the runtime and generated code.
#pragma once

#include <cstdint>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::cpu {

inline constexpr int64_t kNoCheck = INT64_MAX;
// The scheduler may give a section an axis for each role that it lacks.
inline constexpr int kMostAxes = kMaxAxes + 3;

inline constexpr int kCacheLineBytes = 64;

// One tile of one phase. The emitter relies on every field having 8 bytes.
struct Task {
  const void* buffers;  // xf_pointer entries.
  const uint64_t* scalars;
  const int64_t* symbols;
  const int64_t* array_offsets;  // In bytes, from `workspace` or `scratch`.
  char* workspace;
  char* scratch;
  int64_t run_input_bytes;  // See xf_launch_args.
  int64_t part, parts;      // This tile's number among those along the inner axes.
  int64_t block, blocks;    // The same along the parallel axes.
  int64_t begin[kMostAxes];
  int64_t end[kMostAxes];
  // Out: the lowest of the section's checks that has failed, with its first bad value and its size.
  int64_t failed = kNoCheck;
  int64_t value, size;
};
using PhaseFunction = void (*)(Task*);

// sums[rows, columns] = a[rows, steps] b[steps, columns], where a step is one group along k. The
// columns of b lie in panels. Strides are in bytes, and every field has 8.
struct Block {
  const char* a = nullptr;
  const char* b = nullptr;
  char* sums = nullptr;
  const char* ahead = nullptr;  // Rows that are prefetched, and never read.
  int64_t rows = 0, columns = 0, steps = 0;
  int64_t a_line = 0, a_step = 0, b_step = 0, b_panel = 0, sums_line = 0;
  int64_t ahead_line = 0;
  int64_t run_input_bytes = 0;  // As in Task.
  // Each register tile prefetches one column of this source: its own first one, plus the number of
  // its row of tiles, counted from `first_tile`.
  const char* next_b = nullptr;
  int64_t next_b_line = 0, first_tile = 0;
  int64_t accumulate = 0;  // Add to what the sums hold.
  // In place of a_line and a_step: the offset of each row of a, and of each step.
  const int64_t *a_lines = nullptr, *a_steps = nullptr;
};
using MicrokernelFunction = void (*)(const Block*);

}  // namespace crossfuse::cpu
