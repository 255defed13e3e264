// What the tile scheduler believes about a device's speed, beyond the limits that it declares. No
// figure here has been tuned on hardware.
#pragma once

#include <cstdint>

#include "crossfuse/codegen/tile/program.h"

namespace crossfuse::tile {

struct MachineModel : DeviceProperties {
  explicit MachineModel(const DeviceProperties& device) : DeviceProperties(device) {}

  // The 32-bit elements in one aligned block of the scratchpad.
  int block_words = alignment / 4;
  // A copy of fewer lanes than this is mostly overhead, and one of the second runs at full speed.
  int64_t short_burst = int64_t{8} * block_words;
  int64_t long_burst = 4 * short_burst;
  // With a multiple of so many lines, even 16-bit elements fill whole blocks when transposed.
  int64_t transposed_lines = alignment / 2;
  // Below this many elements, a tile's fixed costs outweigh what another core gains.
  int64_t least_shared_tile = int64_t{32} * granule;
  // What usually fits beside its temporaries, for estimates that are made before any code exists.
  int64_t typical_tile = max_tile / 2;

  // How much a stored byte weighs against a loaded one in choosing the lanes' axis.
  static constexpr double kStoreWeight = 1.25;
  // Accesses that are contiguous across the lines are transposed once they have this share of the
  // bytes that are contiguous along them.
  static constexpr double kTransposedShare = 1.0 / 8;
  // Lines follow an inner axis, which keeps rows whole, unless another is so many times longer.
  static constexpr int64_t kInnerAxisPreference = 4;
  // Among this many lines, a load that they share costs little even if it must be repeated.
  static constexpr int64_t kSharingLines = 16;
  // The fewest tiles that are worth giving to a core as its part of a split row.
  static constexpr int64_t kTilesPerPart = 4;
  // For accuracy, a float sum of more tiles than the first moves to a second accumulator after
  // every so many as the second.
  static constexpr int64_t kLongSumTiles = 256;
  static constexpr int kSumBlockTiles = 128;

  // A matrix that lies in pieces with a shorter side than this is packed for the matrix cores.
  static constexpr int64_t kShortestSide = 32;
  // A tile of sums has no longer side than the first, and is not halved for more cores' sake once
  // it is down to the second.
  static constexpr int64_t kLongestSide = 256, kLeastSharedSide = 64;
  // In terms. A longer stage only delays the first multiplication.
  static constexpr int64_t kLongestStage = 512;
  // A dot is split for idle cores into parts of at least the first length, and for accuracy into
  // parts of about the second.
  static constexpr int64_t kTermsPerPart = 1024, kLongSumTerms = 8192;
};

}  // namespace crossfuse::tile
