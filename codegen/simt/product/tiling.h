// What a Tiles schedule comes to on a device: the registers and the shared memory of one block.
#pragma once

#include <optional>
#include <vector>

#include "simt/matrix/block_product.h"
#include "simt/product/product.h"

namespace crossfuse::simt {

struct Tiling {
  // How an operand gets to the threads that multiply it.
  enum class Route {
    kCopied,  // To shared memory in the background, several steps ahead.
    kStaged,  // Loaded one step ahead, computed, and then written to shared memory.
    kDirect,  // Loaded one step ahead by the threads that multiply it, and computed there.
  };
  struct Feed {
    Route route = Route::kStaged;
    Layout layout;
    Direction dense = Direction::kAcross;
    Offset size;
    DType dtype = DType::kF32;  // As it is multiplied. For FMAs it is widened on the way.
    Distribution loads;
    int slots = 0;  // Its tiles in shared memory.

    int tile_bytes() const { return size.row * size.column * ByteSize(dtype); }
  };

  // Nothing if the schedule's sizes do not fit together, or do not fit these units.
  static std::optional<Tiling> Make(const Tiles& schedule, const Product& product,
                                    const Numerics& numerics, absl::Span<const MatrixUnit> units,
                                    bool async_copies);

  std::vector<Feed> feeds;             // For each operand.
  std::vector<BlockProduct> products;  // For each dot.
  int warps_k = 1;
  int64_t sum_bytes = 0;
  int64_t shared_bytes = 0;  // The loops, and then the sums, take turns in them.
};

// That of the first dot which has one, or null.
const MatrixUnit* FirstUnit(const Product& product, const Numerics& numerics,
                            absl::Span<const MatrixUnit> units);

// The operands of these dots, each once.
std::vector<int> OperandsOf(const Product& product, absl::Span<const int> dots);

}  // namespace crossfuse::simt
