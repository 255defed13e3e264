// The state of a running kernel.

#pragma once

#include <bit>
#include <span>
#include <vector>

#include "fault.h"
#include "machine/kernel.h"
#include "machine/memory.h"

namespace crossfuse::cudasim {

class Profiler;
class RaceDetector;

struct Launch {
  const Kernel* kernel = nullptr;
  const Memory* memory = nullptr;
  int device = 0;
  int multiprocessors = 1;
  Extent grid, block, cluster = {1, 1, 1};
  uint32_t dynamic_shared_bytes = 0;
  bool cooperative = false;
  std::vector<char> parameters;

  // Launches are numbered from 1 as they run. With programmatic dependent launch, one may start
  // while the previous one runs.
  uint64_t number = 0, previous_number = 0;
  bool starts_early = false;

  bool sanitize = true;
  uint64_t seed = 0;  // Of the order of blocks. With zero they run in order.
  Profiler* profiler = nullptr;
  uint64_t sample = 0;  // Unless zero, blocks stop being started after this many instructions.

  size_t warps_per_block() const { return (Volume(block) + kLanes - 1) / kLanes; }
};

struct Block {
  const Launch* launch = nullptr;
  Extent index;
  std::span<Block> cluster;
  std::span<char> shared;
  uint32_t live_threads = 0;
  uint32_t resident = 0;  // Its place among the blocks that are running.
  uint32_t turn = 0;      // How many clusters started before its own.

  // The cluster barrier's phases: those that have completed, those that a thread of this block has
  // waited for, and those that it must wait for because other blocks have used its memory.
  uint32_t cluster_phases = 0, cluster_phases_awaited = 0, cluster_phases_needed = 0;

  int rank() const { return static_cast<int>(this - cluster.data()); }
};

// One lane's cp.async, which lands only when that lane waits for it.
struct AsyncCopy {
  int lane;
  int commits = 0;  // How many groups the lane has committed since, this copy's own included.
  char* to;
  uint32_t size;
  std::array<char, 16> data = {};
};

struct Warp {
  char* registers = nullptr;
  char* local = nullptr;  // Lane after lane, Kernel::local_bytes each.
  Block* block = nullptr;
  uint32_t first_thread = 0;
  uint32_t resident = 0;  // Its place among the warps that are running.
  Mask live = 0;
  Mask arrived_at_cluster = 0;  // In the cluster barrier's current phase.
  uint32_t cluster_phases_awaited = 0;
  Mask ahead_of_previous_grid = 0;
  std::vector<AsyncCopy> async_copies;

  // The allocation that each instruction last touched, which saves searching for it.
  const Allocation** recent_allocations = nullptr;

  RaceDetector* races = nullptr;  // Either may be null.
  Profiler* profiler = nullptr;

  const Launch& launch() const { return *block->launch; }
  Mask& predicate(Register reg) const { return *lanes<Mask>(reg); }
  template <typename T>
  T* lanes(Register reg) const {
    return reinterpret_cast<T*>(registers + reg);
  }
};

template <typename F>
void ForEachLane(Mask lanes, F f) {
  for (; lanes != 0; lanes &= lanes - 1) f(std::countr_zero(lanes));
}

// Throws a Fault that names the kernel, the block, the thread and the PTX line.
[[noreturn]] void FailAt(const Warp& warp, const Instruction& instruction, int lane, CUresult code,
                         const std::string& what);

inline Extent Unflatten(uint64_t index, const Extent& extent) {
  return {static_cast<uint32_t>(index % extent[0]),
          static_cast<uint32_t>(index / extent[0] % extent[1]),
          static_cast<uint32_t>(index / extent[0] / extent[1])};
}

// Runs every block of a launch to its end.
void Execute(const Launch& launch);

// The function that fills a special register such as "%tid", or null if there is none.
SpecialRegister::Fill FindSpecialRegister(std::string_view name);

}  // namespace crossfuse::cudasim
