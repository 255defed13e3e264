// What every device kernel of Attention starts from, and the parts that they share.
#pragma once

#include <optional>
#include <vector>

#include "simt/attention/form.h"
#include "simt/matrix/block_product.h"
#include "simt/matrix/lines.h"
#include "simt/matrix/shared_tile.h"

namespace crossfuse::simt {

// How a block's threads hold the scores of a tile of queries by keys, and multiply.
struct AttentionShares {
  // Nothing if the device's units do not divide the schedule's tiles.
  static std::optional<AttentionShares> Make(const AttentionForm& form, const Attention& schedule,
                                             absl::Span<const MatrixUnit> units);

  // Each is one warp's worth of keys. The distributions below add the warps that take other keys.
  BlockProduct score_product, sum_product;
  Distribution queries, keys;    // Of [queries, terms] and [keys, terms].
  Distribution scores;           // Of [queries, keys].
  Distribution weights, values;  // Of [queries, keys] and [features, keys].
  Distribution sums;             // Of [key warps * queries, features], for one chunk of features.
  int warp_keys = 0, lane_bits = 0;
};

struct AttentionBlock {
  BodyEmitter& body;
  const AttentionForm& form;
  const Attention& schedule;
  const AttentionShares& shares;
  Part& code = body.code;
  const Chain& chain = form.chain;
  Place batch;
  Value first_feature = code.AsIndex(0);  // Of the block's slice.

  Expr Count(const Axes& axes) const { return form.facts.Count(MaskOf(axes)); }
  Expr query_tiles() const { return CeilDiv(Count(chain.queries), schedule.queries); }
  Expr key_tiles() const { return CeilDiv(Count(chain.keys), schedule.keys); }
  // Queries beyond the end repeat the last.
  Range Queries(const Value& tile) const {
    return {chain.queries, code.Let(tile * schedule.queries), schedule.queries, 1, true};
  }
  Range Keys(const Value& tile) const {
    return {chain.keys, code.Let(tile * schedule.keys), schedule.keys};
  }
  Range Features(int first, int lanes) const {
    return {chain.features,
            schedule.slices > 1 ? code.Let(first_feature + first) : code.AsIndex(first),
            schedule.features * schedule.slices, lanes};
  }
  Value Number(double x) const { return c::Constant(Literal::FromDouble(chain.dtype, x)); }
  Value Evaluate(const Expr& condition, const Position& position, int lane = 0) const {
    return code.Let(code.AsSigned(body.Index(condition, position, lane)));
  }
  // exp(x - peak), where `peak` comes from Shift.
  Value Weight(const Value& x, const Value& shift) const;
  Value Shift(const Value& peak) const;
};

// An operand on its way from memory, in the distribution that loads it.
class OperandTile {
 public:
  OperandTile(const AttentionBlock& block, const AttentionMemory& memory, int operand);

  // Of [lines, columns], whose writes and reads have no bank conflicts.
  SharedTile MakeShared() const;
  // Starts to copy one tile of lines, or does so at once where it has to be computed.
  void Copy(const Value& tile, const SharedTile& to, const Value& base) const;
  // Whether the thread's part of that tile has a value that is not moderate.
  Value IsWild(const Value& tile) const;

 private:
  Lines LocateRows(const Value& tile) const;
  Lines LocateColumns() const;

  const AttentionBlock& block_;
  const AttentionForm::Operand& operand_;
  AttentionMemory::Tile tile_;
  Direction dense_;
  int lanes_;
  Distribution loads_;
};

// The tiles of keys that a block walks: those of its part of the row that the guard leaves.
struct KeyRange {
  KeyRange() = default;
  KeyRange(const AttentionBlock& block, const Value& query_tile, const Value& part);

  // Whether some of the tile's terms may be beyond the last key, or outside the guard.
  Value IsRagged(const AttentionBlock& block, const Value& tile) const;

  Value begin, end;
  std::vector<Place> corners;  // The first query and the last, under a diagonal.
};

// A byte for each tile, which says that it cannot be skipped. A device kernel sets them beforehand.
struct TileFlags {
  TileFlags(Resources& resources, const AttentionBlock& block);

  // Each writes a whole part.
  void EmitLive(AttentionBlock& block) const;
  void EmitWild(AttentionBlock& block, bool of_keys) const;
  // The first tile of keys from `first` on that these queries need, or else `end`.
  Value NextTile(const AttentionBlock& block, const Value& query_tile, const Value& first,
                 const Value& end) const;

  Axes mask_batch;  // Heads usually share a mask.
  Value live, wild_queries, wild_keys;
};

// Sums over some of a row's keys. With a softmax, they are relative to the greatest score there.
struct PartialSums {
  Value peak, total;
  std::vector<Lanes> sums;  // For each sum, a vector of features.
};
PartialSums MergeSums(const AttentionBlock& block, absl::Span<const PartialSums> parts);
// Gives the dots their results, from the sums over all keys, and stores.
void FinishSums(const AttentionBlock& block, const PartialSums& all, const std::vector<int>& stores,
                const Position& position);

// The workspace in which the blocks of a split row leave their sums.
struct SplitSums {
  SplitSums(Resources& resources, const AttentionBlock& block);

  // `row` counts through the batch and the queries. Without a feature, it writes the softmax's.
  void Write(const AttentionBlock& block, const Value& part, const Value& row, const Value& feature,
             const PartialSums& own, const Value& condition) const;
  void EmitMerge(AttentionBlock& block) const;  // A whole part.

  Expr rows;
  Value peaks, totals;
  std::vector<Value> sums;
};

}  // namespace crossfuse::simt
