#include "tile/tiling.h"

#include <algorithm>
#include <bit>

#include "crossfuse/device_api/analysis.h"

namespace crossfuse::tile {
namespace {

// Below this many elements a tile's fixed costs outweigh what another core gains.
constexpr int64_t kWorthwhileTile = 2048;
// Lanes that a line keeps when both sides of a tile want to be long. It makes bursts of 256 bytes.
constexpr int64_t kBurst = 64;
// A multiple of lines with which 16-bit elements can be transposed.
constexpr int64_t kTransposedLines = 16;
// Lines among which a load that they have in common costs little, if it must be repeated.
constexpr int64_t kSharingLines = 16;
constexpr int64_t kLongRowSteps = 256;

class Chooser {
 public:
  Chooser(const Phase& phase, const Context& context, absl::Span<const int64_t> symbols)
      : phase_(phase),
        section_(phase.section),
        context_(context),
        multiple_(LaneMultiple(section_, context)),
        scans_(Has(Stage::Kind::kScan)),
        contiguous_bytes_(section_.rank()) {
    for (const Expr& extent : section_.extents) extents_.push_back(Evaluate(extent, symbols));
    for (const Instr& instr : section_.body) {
      if (instr.kind == Instr::Kind::kLoad) Weigh(instr.ref, instr.index, 1);
    }
    for (const Store& store : section_.stores) Weigh(store.buffer, store.index, 1.25);
    lane_axis_ = Best([&](int axis) { return contiguous_bytes_[axis]; });
    line_axis_ = ChooseLineAxis();
  }

  // The tiling with at most this many elements, unless that is below the least possible.
  Tiling Shape(int64_t elements) const {
    Tiling tiling{.lane_axis = lane_axis_, .lanes = static_cast<int>(multiple_)};
    if (lane_axis_ < 0) return tiling;
    const int64_t height = line_axis_ < 0 ? 1 : Wanted(line_axis_);
    const bool transposes = IsWorthTransposing(line_axis_);
    const int64_t whole = RoundUp(extents_[lane_axis_], multiple_);
    int64_t lanes = elements;
    if (transposes) {
      lanes = std::min(elements / kTransposedLines, std::max(kBurst, elements / height));
    } else if (IsInner(line_axis_) && !IsInner(lane_axis_)) {
      lanes = std::min(elements, elements / height >= kBurst ? elements / height : 4 * kBurst);
    } else if (whole > elements && LinesShareALoad()) {
      lanes = std::min(elements, std::max(elements / std::min(height, kSharingLines), 4 * kBurst));
    }
    const int64_t unit = lanes >= context_.device.granule ? context_.device.granule : multiple_;
    if (lanes < whole || !section_.extents[lane_axis_].is_constant()) lanes = lanes / unit * unit;
    lanes = std::clamp(lanes, multiple_, RoundUp(Wanted(lane_axis_), multiple_));
    int64_t lines = std::clamp<int64_t>(elements / lanes, 1, height);
    if (transposes && elements / lanes >= kTransposedLines) {
      lines = std::min(elements / lanes / kTransposedLines, CeilDiv(height, kTransposedLines)) *
              kTransposedLines;
    }
    tiling.lanes = static_cast<int>(lanes);
    tiling.lines = static_cast<int>(lines);
    if (lines > 1) tiling.line_axis = line_axis_;
    for (const int axis : {tiling.line_axis, tiling.lane_axis}) {
      if (axis >= 0 && extents_[axis] <= tiling.step(axis)) tiling.covered |= Bit(axis);
    }
    tiling.long_rows = Steps(tiling, section_.inner_axes()) > kLongRowSteps;
    return tiling;
  }

  // The largest tile that fits, and then smaller ones while that puts more cores to work.
  Tiling Choose() const {
    Phase trial = phase_;
    int64_t elements = context_.device.max_tile;
    for (;;) {
      trial.tiling = Shape(elements);
      if (Has(Stage::Kind::kColumn) && (section_.inner_axes() & ~trial.tiling.covered)) {
        return trial.tiling;
      }
      const int64_t bytes = Emit(trial, context_).scratch_bytes;
      const int64_t used = int64_t{trial.tiling.lines} * trial.tiling.lanes;
      if (bytes <= context_.device.scratch_bytes || used <= multiple_) break;
      elements = std::min(used, elements) * context_.device.scratch_bytes / bytes;
    }
    const uint64_t inner = section_.inner_axes();
    for (elements /= 2; elements >= kWorthwhileTile; elements /= 2) {
      const int64_t units = Steps(trial.tiling, section_.parallel_axes());
      if (units >= context_.device.cores || IsSerial(section_, context_)) break;
      const Phase smaller{section_, phase_.split, Shape(elements)};
      if (Steps(smaller.tiling, section_.parallel_axes()) > units &&
          (smaller.tiling.covered & inner) == (trial.tiling.covered & inner) &&
          Emit(smaller, context_).scratch_bytes <= context_.device.scratch_bytes) {
        trial.tiling = smaller.tiling;
      }
    }
    return trial.tiling;
  }

  int Parts() const {
    if (scans_ || IsSerial(section_, context_)) return 1;
    const Tiling tiling = Shape(context_.device.max_tile / 2);
    const int64_t spare = context_.device.cores / Steps(tiling, section_.parallel_axes());
    const int64_t useful = std::bit_floor<uint64_t>(Steps(tiling, section_.inner_axes()) / 4);
    return static_cast<int>(std::max<int64_t>(std::min(spare, useful), 1));
  }

 private:
  bool Has(Stage::Kind kind) const {
    return std::ranges::count(section_.stages, kind, &Stage::kind) > 0;
  }
  bool IsInner(int axis) const { return axis >= section_.parallel; }

  bool IsWorthTransposing(int axis) const {
    return axis >= 0 && contiguous_bytes_[axis] * 8 > contiguous_bytes_[lane_axis_];
  }

  bool LinesShareALoad() const {
    return std::ranges::any_of(section_.body, [&](const Instr& instr) {
      return instr.kind == Instr::Kind::kLoad &&
             (instr.index.axes() & (Bit(line_axis_) | Bit(lane_axis_))) == Bit(lane_axis_);
    });
  }

  // Sizes that vary are rounded up, so that a few variants serve all of them.
  int64_t Wanted(int axis) const {
    return section_.extents[axis].is_constant() ? extents_[axis]
                                                : std::bit_ceil<uint64_t>(extents_[axis]);
  }

  int64_t Steps(const Tiling& tiling, uint64_t axes) const {
    int64_t steps = 1;
    for (int axis = 0; axis < section_.rank(); ++axis) {
      if (axes & Bit(axis)) steps *= CeilDiv(extents_[axis], tiling.step(axis));
    }
    return steps;
  }

  void Weigh(int buffer, const Expr& index, double weight) {
    weight *= ByteSize(context_.buffers[buffer].dtype);
    for (int axis = 0; axis < section_.rank(); ++axis) {
      if (index.axes() & Bit(axis)) weight *= static_cast<double>(extents_[axis]);
    }
    for (int axis = 0; axis < section_.rank(); ++axis) {
      if (StrideOf(index, axis) == Expr(1)) contiguous_bytes_[axis] += weight;
    }
  }

  // The last of the axes with the highest score that is not negative, or -1. A scan's order leaves
  // only one inner axis to a tile.
  template <typename Score>
  int Best(Score score) const {
    int best = -1;
    for (int axis = 0; axis < section_.rank(); ++axis) {
      if (axis == lane_axis_ || (phase_.split && axis == section_.parallel - 1) ||
          (scans_ && IsInner(axis) && axis != section_.rank() - 1)) {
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
    const int64_t enough = CeilDiv(context_.device.max_tile / 2, extents_[lane_axis_]);
    const auto length = [&](int axis) { return std::min(extents_[axis], enough); };
    const int any = Best(length);
    const int inner = Best([&](int axis) { return IsInner(axis) ? length(axis) : -1; });
    return inner >= 0 && length(inner) * 4 >= length(any) ? inner : any;
  }

  const Phase& phase_;
  const Section& section_;
  const Context& context_;
  const int64_t multiple_;
  const bool scans_;
  std::vector<int64_t> extents_;
  std::vector<double> contiguous_bytes_;  // Of the accesses that have stride 1 along each axis.
  int lane_axis_ = -1, line_axis_ = -1;
};

}  // namespace

Tiling ChooseTiling(const Phase& phase, const Context& context, absl::Span<const int64_t> symbols) {
  return Chooser(phase, context, symbols).Choose();
}

int ChooseParts(const Section& section, const Context& context, absl::Span<const int64_t> symbols) {
  const Phase whole{section};
  return Chooser(whole, context, symbols).Parts();
}

bool CanFuseColumns(const Section& section, const Context& context,
                    absl::Span<const int64_t> symbols) {
  if (Evaluate(Product(section.extents), symbols) == 0 || IsSerial(section, context)) return false;
  Phase phase{section};
  phase.tiling = Chooser(phase, context, symbols).Choose();
  const int64_t blocks =
      Evaluate(CountTiles(section, phase.tiling, section.parallel_axes()), symbols);
  return (section.inner_axes() & ~phase.tiling.covered) == 0 &&
         blocks <= kLongRowSteps * context.device.cores &&
         Emit(phase, context).scratch_bytes <= context.device.scratch_bytes;
}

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
  return context.device.alignment / bytes;
}

}  // namespace crossfuse::tile
