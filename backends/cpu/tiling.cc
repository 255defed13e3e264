#include "tiling.h"

#include <algorithm>
#include <cstdlib>
#include <optional>

namespace crossfuse::cpu {
namespace {

// Enough that starting a box costs nothing, and few enough to share the work evenly.
constexpr int64_t kBoxElements = 8 << 10;
// Split rows have about this many parts in all, each of at least kPartElements.
constexpr int64_t kSplitBoxes = 64;
constexpr int64_t kPartElements = 32 << 10;
// Across rows, a tile's accumulators should stay in the first-level cache.
constexpr int64_t kTileRows = 1024;
// A staged tile aims at runs of this many elements in both orders.
constexpr int64_t kStagedRun = 256;
constexpr int64_t kStagedElements = 32 << 10;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// The axes along which two positions of a scatter always write different elements: those that can
// be read back from an address as a digit of a mixed-radix number can.
uint64_t CollisionFreeAxes(const Store& store, absl::Span<const int64_t> symbols) {
  struct Digit {
    Var var;
    int64_t stride, limit;
  };
  std::vector<Digit> digits;
  Expr rest = store.index;
  Walk(store.index, [&](const Expr& e) {
    if (e.kind() != Expr::Kind::kVar || e.var().kind == VarKind::kSymbol) return;
    const auto only = [&](int64_t value) {
      return Substitute(store.index, [&](const Expr& variable) -> Expr {
        if (variable.var().kind == VarKind::kSymbol) return variable;
        return variable == e ? value : 0;
      });
    };
    const Expr stride = only(1) - only(0);
    rest = rest - stride * e;
    digits.push_back({e.var(), std::abs(Evaluate(stride, symbols)), Evaluate(e.limit(), symbols)});
  });
  if (rest.axes() != 0 || rest.Contains(VarKind::kValue)) return 0;
  std::sort(digits.begin(), digits.end(),
            [](const Digit& a, const Digit& b) { return a.stride < b.stride; });
  uint64_t axes = 0;
  int64_t span = 0;
  for (const Digit& digit : digits) {
    if (digit.limit <= 1) continue;
    if (digit.stride <= span) {
      axes = 0;
    } else if (digit.var.kind == VarKind::kAxis) {
      axes |= uint64_t{1} << digit.var.index;
    }
    span += digit.stride * (digit.limit - 1);
  }
  return axes;
}

class Tiler {
 public:
  Tiler(const Plan& plan, absl::Span<const int64_t> symbols)
      : plan_(plan), section_(*plan.section), schedule_(plan.schedule) {
    for (const Expr& extent : section_.extents) extents_.push_back(Evaluate(extent, symbols));
    for (const Store& store : section_.stores) {
      if (!store.index.Contains(VarKind::kValue) && store.mode == Store::Mode::kAssign) continue;
      const bool shared =
          std::count_if(section_.stores.begin(), section_.stores.end(),
                        [&](const Store& other) { return other.buffer == store.buffer; }) > 1;
      uint64_t axes = shared ? 0 : CollisionFreeAxes(store, symbols);
      if (store.scope == Store::Scope::kRow) axes |= section_.inner_axes();
      if (store.scope == Store::Scope::kColumn) axes |= section_.parallel_axes();
      divisible_ &= axes;
    }
  }

  Tiling Run(int64_t& workspace_bytes) && {
    Tiling tiling{extents_};
    for (const Phase& phase : plan_.phases) tiling.grids.push_back(MakeGrid(phase));
    const std::vector<int64_t>& tile = tiling.grids[0].tile;
    tiling.parts = Boxes(tile, section_.inner_axes());
    tiling.blocks = Boxes(tile, section_.parallel_axes());
    for (const Array& array : plan_.arrays) {
      const bool local = array.is_local();
      int64_t elements = local                                 ? 1
                         : array.kind == Array::Kind::kPerPart ? tiling.parts
                                                               : tiling.blocks;
      for (int axis : array.axes) {
        const int64_t unit = schedule_.Unit(axis);
        const int64_t steps = CeilDiv(local ? tile[axis] : extents_[axis], unit);
        elements *= (array.kind == Array::Kind::kStaged ? steps | 1 : steps) * unit;
      }
      if (schedule_.peel) elements += schedule_.lanes;  // A tail can start at the last element.
      int64_t& end = local ? tiling.scratch_bytes : workspace_bytes;
      tiling.array_offsets.push_back(end);
      // A bf16 is kept as an f32.
      end += RoundUp(elements * ByteSize(ComputeType(array.dtype)), 64);
    }
    return tiling;
  }

 private:
  int64_t Count(const std::vector<int64_t>& sizes, uint64_t axes) const {
    int64_t count = 1;
    for (int axis : plan_.Loops(axes)) count *= sizes[axis];
    return count;
  }

  // Empty rows are still rows, so an empty inner axis has one box.
  int64_t Boxes(const std::vector<int64_t>& tile, uint64_t axes) const {
    int64_t count = 1;
    for (int axis : plan_.Loops(axes)) {
      count *= std::max<int64_t>(CeilDiv(extents_[axis], tile[axis]), axis >= section_.parallel);
    }
    return count;
  }

  // Widens the tile along these loops, innermost first, until they hold about `budget` positions.
  void Grow(std::vector<int64_t>& tile, const std::vector<int>& loops, int64_t budget) const {
    for (auto it = loops.rbegin(); it != loops.rend(); ++it) {
      const int64_t extent = std::max<int64_t>(extents_[*it], 1);
      const int64_t pieces = CeilDiv(extent, std::max<int64_t>(budget, 1));
      const int64_t size = std::min(RoundUp(CeilDiv(extent, pieces), schedule_.Unit(*it)), extent);
      tile[*it] = std::max(tile[*it], size);
      budget /= tile[*it];
    }
  }

  Grid MakeGrid(const Phase& phase) const {
    const uint64_t rows = section_.parallel_axes(), columns = section_.inner_axes();
    const bool bounded = !plan_.arrays.empty();  // Then the boxes' sizes matter.
    Grid grid;
    std::vector<int64_t>& tile = grid.tile;
    for (int axis = 0; axis < section_.rank(); ++axis) {
      const uint64_t spanned = phase.whole | ~phase.axes | (bounded ? 0 : ~divisible_);
      tile.push_back(spanned >> axis & 1 ? std::max<int64_t>(extents_[axis], 1) : 1);
    }
    if (phase.kind == Phase::Kind::kColumnStores) {
      Grow(tile, plan_.Loops(columns), 256);
    } else if (!schedule_.source_order.empty() && schedule_.kind == Schedule::Kind::kMap) {
      Grow(tile, schedule_.source_order, kStagedRun);
      Grow(tile, schedule_.order, kStagedRun / 2);
      while (2 * Count(tile, rows) <= kStagedElements &&
             Count(tile, rows) < Count(extents_, rows)) {
        const std::vector<int64_t> before = tile;
        for (int64_t run = kStagedRun; tile == before; run *= 2) Grow(tile, schedule_.order, run);
      }
    } else {
      TileRows(phase, tile);
    }
    grid.boxes = Boxes(tile, phase.axes);
    for (int axis : plan_.Loops(phase.axes & ~divisible_)) {
      grid.serial |= tile[axis] < extents_[axis];
    }
    double cost = 2;
    for (int i = 0; i < plan_.passes.size(); ++i) {
      if (phase.kind == Phase::Kind::kWhole ||
          (phase.kind == Phase::Kind::kPass && phase.pass == i)) {
        cost += plan_.passes[i].cost;
      }
    }
    if (phase.kind == Phase::Kind::kColumnStores)
      cost += static_cast<double>(Count(extents_, rows)) / kBlockTerms * 4;
    grid.work = cost * static_cast<double>(Count(extents_, phase.axes));
    return grid;
  }

  void TileRows(const Phase& phase, std::vector<int64_t>& tile) const {
    const uint64_t rows = section_.parallel_axes(), columns = section_.inner_axes();
    const int64_t length = std::max<int64_t>(Count(extents_, columns), 1);
    int64_t budget = kBoxElements / length;
    if (schedule_.axis() < section_.parallel) {
      // Short axes that lie inside the vector axis in memory share its cache lines.
      for (int axis = schedule_.axis() + 1; axis < section_.parallel; ++axis) {
        if (extents_[axis] > 1 && extents_[axis] * Count(tile, rows) < 64)
          tile[axis] = extents_[axis];
      }
    }
    if (schedule_.kind == Schedule::Kind::kAcross) {
      Grow(tile, {schedule_.axis()}, kTileRows);
      budget = std::min(budget, extents_[schedule_.axis()] > kTileRows ? 1 : kBoxElements);
    } else if (!schedule_.source_order.empty()) {
      Grow(tile, {schedule_.source_order.back()}, schedule_.lanes);
      return;
    } else if (!plan_.column_stores.empty()) {
      budget = std::clamp<int64_t>(Count(extents_, rows) / 8, 8, kBlockTerms);
    }
    Grow(tile, plan_.Loops(rows), budget);
    if (phase.kind != Phase::Kind::kPass) return;
    const int64_t parts = CeilDiv(kSplitBoxes, std::max<int64_t>(Boxes(tile, rows), 1));
    Grow(tile, plan_.Loops(columns),
         std::max(CeilDiv(length, parts), kPartElements / Count(tile, rows)));
  }

  const Plan& plan_;
  const Section& section_;
  const Schedule& schedule_;
  std::vector<int64_t> extents_;
  uint64_t divisible_ = ~uint64_t{0};
};

}  // namespace

Tiling Tile(const Plan& plan, absl::Span<const int64_t> symbols, int64_t& workspace_bytes) {
  return Tiler(plan, symbols).Run(workspace_bytes);
}

}  // namespace crossfuse::cpu
