// What the SIMT scheduler assumes of a GPU, and every threshold that follows from it.
//
// The aim is the memory roofline: accesses of full width, each input read once, and enough loads in
// flight on every compute unit. The values were tuned on an H100 and an H200.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "crossfuse/codegen/simt/program.h"

namespace crossfuse::simt {

// What is the same, or nearly, on every GPU. Emitters may use these, and nothing below them, since
// the code must follow from the variant key alone.
inline constexpr int kMaxAccessBytes = 16;  // One thread's widest load or store.
inline constexpr int kSectorBytes = 32;     // The least that moves between a cache and memory.
inline constexpr int kLineBytes = 128;
inline constexpr int kBanks = 32;  // Of shared memory, each a word wide.
inline constexpr int kUnitThreads = 2048, kUnitRegisters = 64 * 1024;  // On one compute unit.
inline constexpr int kMinThreads = 128;                                // In a block.
// The most shared memory that a team uses at once to combine its threads' values.
inline constexpr int kMaxScratchBytes = 8 * 1024;
// The fewest trips that a block makes through its loop when it takes a chunk of a row.
inline constexpr int kMinChunkSteps = 2;
// A map with more accesses, such as a wide stencil, would spill if it issued them all at once.
inline constexpr int kMaxEarlyAccesses = 48;
// A compiler that sinks arithmetic past loads would undo that, so such a sum is pinned this often.
inline constexpr int kTermsPerPin = 8;
// A unit hides the latency of memory with so many threads, if each has several loads in flight.
inline constexpr int kBusyThreads = kUnitThreads / 2;

struct MachineModel {
  DeviceProperties device;

  // Blocks and clusters come in powers of two.
  int max_threads = static_cast<int>(std::bit_floor<unsigned>(device.max_threads));
  int max_cluster = static_cast<int>(std::bit_floor<unsigned>(device.max_cluster));
  // The largest block that takes a row. Two fit on a busy unit, so one can load while one reduces.
  int max_team = std::min(kBusyThreads / 2, max_threads);

  // The registers that a thread may give to data, and those that leave it enough to keep busy.
  int max_words = kUnitRegisters / kBusyThreads;
  int preferred_words = max_words / 2;
  // These bound the unrolled code of one thread, and with it the time to compile.
  int max_unrolled_cost = 4096, max_unroll = 16;
  // The vectors that a thread keeps in flight in a map, in a loop, and where it holds a row. The
  // first two are doubled for vectors of up to `few_lanes`.
  int map_unroll = 2, loop_unroll = 4, register_unroll = 8, few_lanes = 2;

  // A map with fewer vectors leaves some of the device's threads idle, so it is not unrolled.
  int64_t min_unrolled_vectors = int64_t{kUnitThreads} * device.compute_units;
  // Rows that give fewer blocks are split, if each would be so many steps of a team's loop.
  int min_blocks = 2 * device.compute_units, min_split_steps = 4 * kMinChunkSteps;

  // A team takes at least the threads whose words fill a line, and at least a quarter of them where
  // accesses are wide. That is also a thread for each element at the two ends of a peeled row.
  int line_threads = kLineBytes / 4, min_line_threads = kLineBytes / kMaxAccessBytes;
  // From so many vectors, a row's loop has a whole block and not `line_threads`.
  int min_block_vectors = 2 * kBlockThreads;
  // Across rows, a thread takes a whole row that is shorter than this. A scan across rows has one
  // thread for each vector of rows, so it needs so many rows.
  int min_shared_columns = 64, min_scan_rows = 64;

  // Below these extents, the elements at the ends of a row cost more than wide accesses gain.
  int min_peeled_columns = 512, min_windowed_columns = 32;
  // A peeled row with fewer vectors has a smaller team than a block: `peeled_team` in a map, or
  // `line_threads` if a block would have idle threads; and `ragged_team` in a loop over a row of a
  // symbolic length.
  int long_peeled_vectors = 8 * kBlockThreads, peeled_team = 64, ragged_team = 128;

  // A transpose needs both its axes to fill half a small tile. Its tiles may have so many words for
  // each position, and are large if they have no more than the second number.
  int min_tile_extent = kBanks / 2, max_tile_words = 8, large_tile_words = 2;
  int max_short_axis_tile = 16;

  // The shared memory that is left for rows. With three blocks on a unit, one can load while
  // another computes. Where fewer than six fit, they need `max_team` threads to keep the unit busy.
  int64_t row_bytes = device.shared_bytes - kMaxScratchBytes;
  int64_t overlapped_row_bytes = row_bytes / 3, small_block_row_bytes = row_bytes / 6;

  // For products. These follow from an A100's published rates, and have not been tuned on a GPU.
  struct Products {
    int words;  // A thread's registers.
    int max_tile = 256, max_split = 128;
    int large_tile = 128 * 64;  // From so many sums, a block has at least 256 threads.
    int max_direct_lines = 32;  // Of the other operand, for a weight to stay in registers.
    // What a thread may have: registers for sums and for loads in flight, and the accesses and the
    // multiplying instructions of one step. A step takes at most so many bytes of each line.
    int max_sum_words = words / 2, max_fetched_words = words / 8, max_step_accesses = 16;
    int max_step_multiplies = 4 * words, max_step_bytes = 2 * kLineBytes;
    int reserved_bytes = 1024;  // Of shared memory, which the system keeps for each block.

    // What a compute unit does in a cycle. Matrix units do a product for each element's bytes.
    double lanes_per_cycle = 64, unit_bytes_per_cycle = 2048, load_bytes_per_cycle = 32;
    double memory_bytes_per_cycle = 12;
    double part_line_cost = 1.5;  // Of loads that take less than a cache line of each row.
    double access_cost = 4;       // In instructions, with its index.
    double cluster_share = 0.9;   // Of the units, since clusters do not fill every group of them.
    double latency = 600, barrier_cycles = 60, launch_cycles = 4000;
  } products = {device.thread_words};
};

}  // namespace crossfuse::simt
