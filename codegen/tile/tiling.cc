#include "tile/tiling.h"

#include <algorithm>
#include <bit>

#include "crossfuse/internal/accesses.h"
#include "tile/loops.h"

namespace crossfuse::tile {
namespace {

// What a line's length must be a multiple of, so that it is aligned in every type that is moved.
int LaneMultiple(const Section& section, const Context& context) {
  int bytes = 4;
  for (const Instr& instr : section.body) {
    if (instr.kind == Instr::Kind::kLoad || IsFloat(instr.dtype)) {
      bytes = std::min(bytes, ByteSize(instr.dtype));
    }
  }
  for (const Store& store : section.stores) {
    bytes = std::min(bytes, ByteSize(context.buffers[store.buffer].dtype));
  }
  return context.machine.alignment / bytes;
}

class Chooser {
 public:
  Chooser(const LoopNest& nest, const Context& context, absl::Span<const int64_t> symbols)
      : nest_(nest),
        section_(nest.section),
        context_(context),
        machine_(context.machine),
        symbols_(symbols),
        multiple_(LaneMultiple(section_, context)),
        accesses_(ListAccesses(section_, AnalyzeDependence(section_))),
        contiguous_bytes_(section_.rank()) {
    for (const Expr& extent : section_.extents) extents_.push_back(Evaluate(extent, symbols));
    for (const MemoryAccess& access : accesses_) {
      const double bytes = (access.is_store() ? machine_.kStoreWeight : 1) *
                           ByteSize(access.dtype) *
                           CountPositions(section_, access.index.axes(), symbols);
      for (int axis = 0; axis < section_.rank(); ++axis) {
        if (StrideOf(access.index, axis) == Expr(1)) contiguous_bytes_[axis] += bytes;
      }
    }
    lane_axis_ = Best([&](int axis) { return contiguous_bytes_[axis]; });
    line_axis_ = ChooseLineAxis();
  }

  // The tiling with at most this many elements, unless that is below the least possible.
  Tiling WithElements(int64_t elements) const {
    Tiling tiling{.lane_axis = lane_axis_, .lanes = static_cast<int>(multiple_)};
    if (lane_axis_ < 0) return tiling;
    const int64_t height = line_axis_ < 0 ? 1 : RoundedExtent(line_axis_);
    const bool transposes = IsWorthTransposing(line_axis_);
    const int64_t whole = RoundUp(extents_[lane_axis_], multiple_);
    const int64_t group = machine_.transposed_lines;
    // Lines are as long as can be, unless something gains from having several in a tile.
    int64_t lanes = elements;
    if (transposes) {
      lanes = std::min(elements / group, std::max(machine_.short_burst, elements / height));
    } else if (IsInner(line_axis_) && !IsInner(lane_axis_)) {
      const bool rows_fit = elements / height >= machine_.short_burst;
      lanes = std::min(elements, rows_fit ? elements / height : machine_.long_burst);
    } else if (whole > elements && LinesShareALoad()) {
      const int64_t sharing = std::min(height, machine_.kSharingLines);
      lanes = std::min(elements, std::max(elements / sharing, machine_.long_burst));
    }
    const int64_t unit = lanes >= machine_.granule ? machine_.granule : multiple_;
    if (lanes < whole || !section_.extents[lane_axis_].is_constant()) lanes = lanes / unit * unit;
    lanes = std::clamp(lanes, multiple_, RoundUp(RoundedExtent(lane_axis_), multiple_));
    int64_t lines = std::clamp<int64_t>(elements / lanes, 1, height);
    if (transposes && elements / lanes >= group) {
      lines = std::min(elements / lanes / group, CeilDiv(height, group)) * group;
    }
    tiling.lanes = static_cast<int>(lanes);
    tiling.lines = static_cast<int>(lines);
    if (lines > 1) tiling.line_axis = line_axis_;
    for (const int axis : {tiling.line_axis, tiling.lane_axis}) {
      if (axis >= 0 && Most(section_.extents[axis]) <= tiling.step(axis)) {
        tiling.covered |= AxisBit(axis);
      }
    }
    tiling.blocked_sum =
        Most(CountTiles(section_, tiling, section_.inner_axes())) > machine_.kLongSumTiles;
    return tiling;
  }

  // The largest tile that fits, and then smaller ones while that puts more cores to work.
  Tiling Choose() const {
    const uint64_t rows = section_.parallel_axes(), inner = section_.inner_axes();
    int64_t elements = machine_.max_tile;
    Tiling best;
    for (;;) {
      best = WithElements(elements);
      if (HasStage(section_, Stage::Kind::kColumn) && (inner & ~best.covered)) return best;
      const int64_t bytes = ScratchBytes(best), used = int64_t{best.lines} * best.lanes;
      if (bytes <= machine_.scratch_bytes || used <= multiple_) break;
      elements = std::min(used, elements) * machine_.scratch_bytes / bytes;
    }
    for (elements /= 2; elements >= machine_.least_shared_tile; elements /= 2) {
      if (Tiles(best, rows) >= machine_.cores || IsSerial(section_, context_)) break;
      const Tiling smaller = WithElements(elements);
      if (Tiles(smaller, rows) > Tiles(best, rows) &&
          (smaller.covered & inner) == (best.covered & inner) &&
          ScratchBytes(smaller) <= machine_.scratch_bytes) {
        best = smaller;
      }
    }
    return best;
  }

  int64_t ScratchBytes(const Tiling& tiling) const {
    return EmitLoops({section_, nest_.split, tiling}, context_).scratch_bytes;
  }

  int64_t Tiles(const Tiling& tiling, uint64_t axes) const {
    return Evaluate(CountTiles(section_, tiling, axes), symbols_);
  }

  // The greatest value at any sizes that the choice must serve.
  int64_t Most(const Expr& e) const { return context_.general ? e.max() : Evaluate(e, symbols_); }

 private:
  bool IsInner(int axis) const { return axis >= section_.parallel; }

  bool IsWorthTransposing(int axis) const {
    return axis >= 0 &&
           contiguous_bytes_[axis] > contiguous_bytes_[lane_axis_] * machine_.kTransposedShare;
  }

  bool LinesShareALoad() const {
    const uint64_t lanes = AxisBit(lane_axis_), both = lanes | AxisBit(line_axis_);
    return std::ranges::any_of(accesses_, [&](const MemoryAccess& access) {
      return !access.is_store() && (access.index.axes() & both) == lanes;
    });
  }

  // Sizes that vary are rounded up, so that a few variants serve all of them.
  int64_t RoundedExtent(int axis) const {
    return section_.extents[axis].is_constant() ? extents_[axis]
                                                : std::bit_ceil<uint64_t>(extents_[axis]);
  }

  // The last of the axes with the highest score that is not negative, or -1. A scan's order leaves
  // only one inner axis to a tile.
  template <typename Score>
  int Best(Score score) const {
    const bool scans = HasStage(section_, Stage::Kind::kScan);
    int best = -1;
    for (int axis = 0; axis < section_.rank(); ++axis) {
      if (axis == lane_axis_ || (nest_.split && axis == section_.parallel - 1) ||
          (scans && IsInner(axis) && axis != section_.rank() - 1)) {
        continue;
      }
      if (score(axis) >= (best < 0 ? 0 : score(best))) best = axis;
    }
    return best;
  }

  int ChooseLineAxis() const {
    if (lane_axis_ < 0) return -1;
    const int transposed = Best([&](int axis) { return contiguous_bytes_[axis]; });
    if (IsWorthTransposing(transposed)) return transposed;
    // Past the lines that fill a tile, a longer axis is no better than a nearer one.
    const int64_t enough = CeilDiv(machine_.typical_tile, extents_[lane_axis_]);
    const auto length = [&](int axis) { return std::min(extents_[axis], enough); };
    const int any = Best(length);
    const int inner = Best([&](int axis) { return IsInner(axis) ? length(axis) : -1; });
    return inner >= 0 && length(inner) * machine_.kInnerAxisPreference >= length(any) ? inner : any;
  }

  const LoopNest& nest_;
  const Section& section_;
  const Context& context_;
  const MachineModel& machine_;
  const absl::Span<const int64_t> symbols_;
  const int64_t multiple_;
  const std::vector<MemoryAccess> accesses_;
  std::vector<int64_t> extents_;
  std::vector<double> contiguous_bytes_;  // Of the accesses that have stride 1 along each axis.
  int lane_axis_ = -1, line_axis_ = -1;
};

}  // namespace

Tiling ChooseTiling(const LoopNest& nest, const Context& context,
                    absl::Span<const int64_t> symbols) {
  return Chooser(nest, context, symbols).Choose();
}

bool IsValidTiling(const LoopNest& nest, const Context& context) {
  const Tiling& t = nest.tiling;
  return std::max(t.lane_axis, t.line_axis) < nest.section.rank() &&
         t.lines <= context.machine.max_tile / t.lanes &&
         t.lanes % LaneMultiple(nest.section, context) == 0 &&
         (t.covered & ~AxisBit(t.lane_axis) & ~AxisBit(t.line_axis)) == 0 &&
         (t.line_axis < 0 ? t.lines == 1 : t.lane_axis >= 0 && t.lane_axis != t.line_axis);
}

int ChooseParts(const Section& section, const Context& context, absl::Span<const int64_t> symbols) {
  if (!CanSplitRows(section, context)) return 1;
  const LoopNest whole{section};
  const Chooser chooser(whole, context, symbols);
  const Tiling tiling = chooser.WithElements(context.machine.typical_tile);
  const int64_t spare = context.machine.cores / chooser.Tiles(tiling, section.parallel_axes());
  const int64_t useful = std::bit_floor<uint64_t>(chooser.Tiles(tiling, section.inner_axes()) /
                                                  context.machine.kTilesPerPart);
  return static_cast<int>(std::max<int64_t>(std::min(spare, useful), 1));
}

bool CanSplitRows(const Section& section, const Context& context) {
  return section.inner_axes() != 0 && !HasStage(section, Stage::Kind::kScan) &&
         !IsSerial(section, context);
}

bool CanFuseColumns(const Section& section, const Context& context,
                    absl::Span<const int64_t> symbols) {
  if (Evaluate(Product(section.extents), symbols) == 0 || IsSerial(section, context)) return false;
  const LoopNest nest{section};
  const Chooser chooser(nest, context, symbols);
  const Tiling tiling = chooser.Choose();
  const MachineModel& machine = context.machine;
  return (section.inner_axes() & ~tiling.covered) == 0 &&
         chooser.Most(CountTiles(section, tiling, section.parallel_axes())) <=
             machine.kLongSumTiles * machine.cores &&
         chooser.ScratchBytes(tiling) <= machine.scratch_bytes;
}

Expr CountTiles(const Section& section, const Tiling& tiling, uint64_t axes) {
  Expr count = 1;
  for (int axis = 0; axis < section.rank(); ++axis) {
    if (!(axes & ~tiling.covered & AxisBit(axis))) continue;
    count = count * FloorDiv(section.extents[axis] + (tiling.step(axis) - 1), tiling.step(axis));
  }
  return count;
}

bool IsSerial(const Section& section, const Context& context) {
  return std::ranges::any_of(section.stores, [&](const Store& store) {
    return store.mode == Store::Mode::kCombine ||
           (context.deterministic && store.index.Contains(VarKind::kValue));
  });
}

bool HasStage(const Section& section, Stage::Kind kind) {
  return std::ranges::count(section.stages, kind, &Stage::kind) > 0;
}

}  // namespace crossfuse::tile
