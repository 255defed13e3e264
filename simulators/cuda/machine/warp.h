// The state of a running kernel.

#pragma once

#include <bit>
#include <span>
#include <vector>

#include "fault.h"
#include "machine/kernel.h"
#include "machine/memory.h"

namespace crossfuse::cudasim {

struct Launch {
  const Kernel* kernel = nullptr;
  const Memory* memory = nullptr;
  int device = 0;
  int multiprocessors = 1;
  Extent grid, block, cluster = {1, 1, 1};
  uint32_t dynamic_shared_bytes = 0;
  bool cooperative = false;
  std::vector<char> parameters;
};

struct Block {
  const Launch* launch = nullptr;
  Extent index;
  std::span<Block> cluster;
  std::vector<char> shared;
  uint32_t live_threads = 0;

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
  Mask live = 0;
  std::vector<AsyncCopy> async_copies;

  // The allocation that each instruction last touched, which saves searching for it.
  const Allocation** recent_allocations = nullptr;

  const Launch& launch() const { return *block->launch; }
  Mask& predicate(Slot slot) const { return *lanes<Mask>(slot); }
  template <typename T>
  T* lanes(Slot slot) const {
    return reinterpret_cast<T*>(registers + slot);
  }
};

template <typename F>
void ForEachLane(Mask lanes, F f) {
  for (; lanes != 0; lanes &= lanes - 1) f(std::countr_zero(lanes));
}

// Throws a Fault that names the kernel, the block, the thread and the PTX line.
[[noreturn]] void FailAt(const Warp& warp, const Instruction& instruction, int lane, CUresult code,
                         const std::string& what);

// Runs every block of a launch to its end.
void Execute(const Launch& launch);

// The function that fills a special register such as "%tid", or null if there is none.
SpecialRegister::Fill FindSpecialRegister(std::string_view name);

}  // namespace crossfuse::cudasim
