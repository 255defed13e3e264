// Every number that the CPU's scheduler and emitter decide by. The thread count is not among them,
// so that it cannot change a result.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "runtime/task.h"
#include "schedule/target.h"

namespace crossfuse::cpu {

inline constexpr int kPageBytes = 4096;

// What follows from the target's caches. Lengths count f32 elements.
struct MachineModel {
  Target target;

  // A larger last-level cache is shared by dozens of cores, so a kernel cannot count on more of it.
  int64_t last_level_bytes = std::min<int64_t>(target.last_level_bytes, 32 << 20);
  // A section that moves more than this leaves little in the cache for the next kernel.
  int64_t stream_bytes = last_level_bytes / 8 * 3;
  // This much stays in the second-level cache while other data flows through it.
  int64_t resident_bytes = target.l2_bytes / 4;
  int64_t longest_kept_row = resident_bytes / 4;
  // A packed tile is held twice, before and after it is transposed.
  int64_t packed_tile_elements = resident_bytes / 4 / 2;
  // A reduction packs as many whole rows as a register has lanes, and at most 16.
  int64_t longest_packed_row = target.l2_bytes / 4 / 16;
  // Across rows, each has about 32 bytes of accumulators that should stay in the first-level cache.
  int64_t tile_rows = static_cast<int64_t>(std::bit_floor<uint64_t>(target.l1_bytes / 32));

  // Products. A packed block of b stays in the second-level cache while a and the sums go by, and
  // the dot form's panel in the first. The registers that hold no sums are the operands'.
  int64_t packed_block_bytes = target.l2_bytes * 2 / 5;
  int64_t dot_panel_bytes = target.l1_bytes * 2 / 3;
  // Windows of a planar image take a cache line for every few steps, and a tile's stay in the first
  // level beside its panel of b.
  double deepest_windows = static_cast<double>(target.l1_bytes) / 160;
  // Lines that are a page apart share a set of the first-level cache, which has a way for each
  // page. With b streaming through, eight ways hold only four such lines of a.
  int crowded_rows = target.l1_bytes / kPageBytes > 8 ? 8 : 4;
  // A streamed b is not even packed for so few rows. Its lines crowd the sets too.
  int most_rows_in_place = crowded_rows < 8 ? 24 : 64;
  // Each row of the dot form's tile is a stream. With deep prefetches, fewer are faster, and
  // fewest where they never break off, and there is one column and little work on a.
  int most_dot_streams = target.needs_deep_prefetch() ? 4 : 8;
  int most_light_dot_streams = target.needs_deep_prefetch() ? 2 : 8;
  int accumulators = target.registers() * 3 / 4;
  int full_tile = target.registers() <= 16 ? 8 : accumulators;  // So many sums hide their loads.
  // For each vector of b in a step. A larger tile has the time to wait for it.
  double panel_cycles = target.registers() <= 16 ? 0.1 : 0;

  // Attention. The scores of a task stay in the second-level cache while keys and values go by.
  int64_t score_bytes = target.l2_bytes / 8;
};

// Memory.
inline constexpr int64_t kPrefetchElements = 512;  // How far ahead prefetches aim.
// The same for each of a product's streams of weights. Deep prefetches share one allowance.
inline int StreamLeadBytes(const Target& target, int streams) {
  return target.needs_deep_prefetch() ? (12 << 10) / std::max(streams, 2) : 384;
}
// The processor's own prefetcher needs runs of about this many elements.
inline constexpr int64_t kLongRun = 128;
// Non-temporal stores are very slow where they fill only part of a cache line, or share one with an
// ordinary store. These are the least bytes in a run, and in one that ends with ordinary stores.
inline constexpr int64_t kShortestStream = 4 * int64_t{kCacheLineBytes};
inline constexpr int64_t kShortestRaggedStream = 32 * int64_t{kCacheLineBytes};

// Costs, in vector instructions.
inline constexpr int kLongestShuffledStride = 4;  // A load with such a stride costs that many.
inline constexpr double kGatherCost = 1.25;       // For each lane of any other access.
inline constexpr double kMissCost = 2;            // More, if each lane has a cache line of its own.
inline constexpr int kLoopCost = 2;               // To enter a loop, or to go round it.
inline constexpr int kFoldCost = 12;              // To merge a row's lanes into one result.
inline constexpr int kBranchCost = 10;            // Less work than this is not worth skipping.
inline constexpr int kReloadCost = 3;             // Cheaper values are computed again, not saved.
inline constexpr int kMostSavedValues = 8;        // Each is another stream through the cache.
inline constexpr int kStallCost = 8;   // What a step loses by waiting for its own results.
inline constexpr int kShortBody = 64;  // A loop loses one for each so many in its body.
inline constexpr int kAccumulatorRegisters = 8;  // The other registers are the body's.
inline constexpr int kSpillCost = 2;             // For each accumulator beyond those.
// Less work than this, counted for each lane, ends before another thread could start on it.
inline constexpr int64_t kThreadedWork = 200'000;

// Short axes. Below these lengths, a constant one is merged into the axis before it.
inline constexpr int64_t kShortMapAxis = 8, kShortRowAxis = 64;
// A symbolic last axis is compiled as a constant up to these lengths, if its section is large.
inline constexpr int64_t kLongestFixedAxis = 16, kLongestFixedPowerOfTwo = 128;
inline constexpr int64_t kLargeSectionElements = 256 << 10;

// Tiles. They hold enough elements that starting one costs nothing, and few enough to share the
// work evenly.
inline constexpr int64_t kTileElements = 8 << 10;
inline constexpr int64_t kTileWork = 32 * kTileElements;  // A costlier map has smaller tiles.
// A vector axis up to this long is never divided, so that its loop has constant bounds.
inline constexpr int64_t kLongestWholeAxis = 256;
// Where rows give fewer tasks than kFewTasks, they are split into about kSplitTiles parts in all,
// each of at least kPartElements.
inline constexpr int64_t kFewTasks = 16, kSplitTiles = 64, kPartElements = 32 << 10;
inline constexpr int64_t kRowsInTask = 512;  // Across rows, so many count as one task.
// The most terms that one accumulator adds before its sum goes into an f64 total.
inline constexpr int64_t kBlockTerms = 64;

// Products. Costs are in cycles, for one vector where they concern elements.
inline constexpr double kOpCycles = 0.5, kLoadCycles = 1, kMultiplyLatency = 4, kStepCycles = 0.25;
inline constexpr double kCopyCycles = 2, kTransposeCycles = 4, kGatherCycles = 1.5;
inline constexpr double kRunCycles = 16;         // To start a short run of a copy.
inline constexpr double kPieceCycles = 400;      // To start a piece, and to end its masked tail.
inline constexpr double kCyclesPerByte = 0.1;    // From the last-level cache.
inline constexpr double kDotFormPenalty = 1.15;  // For its longer way through memory.
inline constexpr double kCrowdingPenalty = 1.1;  // For a tile whose rows just fit their set.
inline constexpr int kMostTileRows = 8;          // Each row is a stream through the cache.
// The epilogue takes a chunk of rows at once. Its size is a multiple of the usual tiles and
// vectors.
inline constexpr int kChunkRows = 96, kDotChunkRows = 480, kChunksInTask = 10;
// The dot form's streams break off at each chunk, so short rows go in larger ones: up to so many
// times the usual, to reach so many elements.
inline constexpr int kMostDotChunks = 4, kDotChunkElements = 1 << 20;
inline constexpr int kBytesAheadAcross = 3 << 10;  // For prefetches, with lanes across the rows.
// With lanes across the rows, the sums of a chunk stay in the first-level cache, and steps along k
// of up to so many bytes count as one stream.
inline constexpr int kSumsAcross = 4096, kLongestNearStep = 512, kMostVectorsAcross = 8;
inline constexpr int kStripElements = 4096, kDotStripRows = 12;  // Of a, between calls.
// A block of b is as deep as it can be at the narrow width, up to so many steps.
inline constexpr int kNarrowBlock = 128, kDeepestBlock = 1024;
// A weight that was packed ahead of time has a cache line of f32 for each step, on every processor.
inline constexpr int kPanelColumns = 16;
inline constexpr int kTransposedDepth = 256;
inline constexpr int kWidestBlock = 4096;
inline constexpr int kMostKeptBytes = 4 << 20;  // Of b, by a thread whose tasks are whole rows.
inline constexpr int kUnrolledSteps = 4;
inline constexpr int64_t kPrefetchingPanels = 2;
inline constexpr int kRowsWithoutMatrixUnit = 4;  // Beyond so many, AMX is the faster.
inline constexpr int kLongestDot = 8192;  // Lanes share its terms, so each adds only some hundred.
inline constexpr int kPackedLines = 16;   // So many lines that run along n are packed together.
// A large b whose lines run along n is streamed past so few rows.
inline constexpr int kMostStreamingRows = 256;
inline constexpr int kFewestStreams = 16, kMostStreams = 32;  // What a hardware prefetcher follows.
inline constexpr int kMostSpreadColumns =
    32;  // With more, there is time to fetch a whole tile ahead.
inline constexpr int kAliasingBytes = 1024;
// A product with few tiles and so many multiplications is split into parts of at least this depth.
inline constexpr int64_t kSplitProducts = 1 << 19, kPartDepth = 1024, kFewestParts = 4;

// Attention.
inline constexpr int kQueriesInTask = 64, kKeysOfFewQueries = 512;
inline constexpr int kKeysAhead = 8;  // How far each stream of keys is prefetched for few queries.
inline constexpr int kDeepestScore = 512, kFewestKeysInPart = 256;
// So many keys are summed in registers. Their weights and values stay in the first-level cache.
inline constexpr int kSummedKeys = 64;
inline constexpr int kLeastSkippedKeys =
    64;  // With fewer, a look at the mask is not worth its time.

// Stencils. The products of one step are all written out, so their number bounds the code's size.
inline constexpr int64_t kMostStencilTaps = 128, kMostStencilOutputs = 3;
inline constexpr int kMostNeighbours = 8, kMostStencilProducts = 400;

// Autotuning times the schedules whose estimates are within this factor of the best.
inline constexpr int kWorthTiming = 8, kMostCandidates = 8;

}  // namespace crossfuse::cpu
