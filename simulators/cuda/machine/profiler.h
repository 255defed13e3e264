// Counts what a launch does. docs/internals/simulators.md defines each counter.

#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "machine/access.h"

namespace crossfuse::cudasim {

inline constexpr int kSectorBytes = 32;

// Each count is for the whole grid, scaled up from the blocks that ran.
struct Counters {
  struct Global {
    double requests = 0;
    double sectors = 0;
    double efficient_sectors = 0;
    double traffic_bytes = 0;
    std::array<double, 6> bytes_by_width = {};  // For 1, 2, 4 ... bytes in each lane.
  };

  uint64_t counted_blocks = 0;
  double instructions = 0;
  double tensor_core_products = 0;
  Global read, written;
  double shared_requests = 0;
  double bank_conflicts = 0;
  double bytes_in_flight_per_block = 0;
};

class Profiler {
 public:
  // An allocation of up to `cached_bytes` stays in the L2 cache while a kernel runs.
  explicit Profiler(uint64_t cached_bytes) : cached_bytes_(cached_bytes) {}

  void StartBlock(const Block& block);
  // Sees each instruction before it runs.
  void Step(const Warp& warp, const Instruction& instruction);
  void CountGlobal(const Access& access, Mask lanes, const Allocation& allocation);
  void CountShared(const Access& access, Mask lanes);
  void CountPrefetch(const Warp& warp, uint64_t address);
  void CountProducts(size_t count) { counters_.tensor_core_products += count; }
  // The warp is about to wait for some of its asynchronous copies.
  void AwaitAsyncCopies(const Warp& warp);

  double instructions() const { return counters_.instructions; }
  Counters Total(uint64_t grid_blocks) const;

 private:
  // Indexed by whether the memory is too large to stay cached.
  template <typename T>
  using BySize = std::array<T, 2>;

  // The loads that a warp has under way together. The assembler moves loads up within straight
  // code, so a batch ends only where control or an address must wait for it.
  struct Batch {
    uint32_t number = 1;
    std::vector<uint32_t> needs;  // For each register, the batch that its value depends on.
    bool used = false;
    std::unordered_set<uint64_t> prefetched;  // Sectors that it asked for, and has not loaded.
    BySize<uint64_t> bytes = {};
    BySize<bool> warp_has_loaded = {};
  };
  struct InFlight {
    uint64_t bytes = 0, batches = 0, warps = 0;
  };
  // The sectors that a block has moved, each with how many had been moved before it.
  struct Recent {
    std::unordered_map<uint64_t, uint64_t> sectors;
    uint64_t moved = 0;
  };

  void End(Batch& batch);

  const uint64_t cached_bytes_;
  Counters counters_;
  std::vector<Batch> batches_;                 // For each resident warp.
  std::vector<std::array<Recent, 2>> recent_;  // For each resident block: reads, and writes.
  std::map<const Allocation*, std::array<uint64_t, 2>> sectors_moved_;
  BySize<InFlight> in_flight_;
};

}  // namespace crossfuse::cudasim
