// Proves how wide each access can be. With rows of 66 floats, vectors of four start at multiples of
// two, so `load b0[i0*66 + i1]` has width 2, and a load of b1[i0] has width 0.
#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>

#include "crossfuse/device_api/limits.h"
#include "simt/schedule/chooser.h"

namespace crossfuse::simt {

// What holds for an axis of this extent holds for all shorter ones.
constexpr auto kAnyExtent = static_cast<int64_t>(kMaxElements);

double Chooser::Footprint(int access) const {
  const MemoryAccess& a = facts.accesses()[access];
  return ElementBytes(a) * CountPositions(section, a.axes, symbols_);
}

int Chooser::DensestAxis(int access, uint64_t axes) const {
  int best = -1;
  int64_t shortest = kNoUpperBound;
  for (int axis = 0; axis < extents.size(); ++axis) {
    if (!(axes & AxisBit(axis)) || extents[axis] == 1) continue;
    const int64_t step = Step(access, axis);
    if (step == 0 || step > shortest) continue;
    shortest = step;
    best = axis;
  }
  return best;
}

int Chooser::BestAxis(uint64_t axes, bool stores_only) const {
  std::vector<double> bytes(extents.size());
  for (int i = 0; i < facts.accesses().size(); ++i) {
    if (stores_only && !facts.accesses()[i].is_store()) continue;
    if (const int axis = DensestAxis(i, axes); axis >= 0) bytes[axis] += Footprint(i);
  }
  int best = -1;
  for (int axis = 0; axis < extents.size(); ++axis) {
    if ((axes & AxisBit(axis)) && (best < 0 || bytes[axis] >= bytes[best])) best = axis;
  }
  return best;
}

int Chooser::FullLanes(int axis) const {
  std::array<double, 9> bytes_by_size = {};
  for (int i = 0; i < facts.accesses().size(); ++i) {
    if (Step(i, axis) == 1) bytes_by_size[ElementBytes(facts.accesses()[i])] += Footprint(i);
  }
  const auto size = std::ranges::max_element(bytes_by_size) - bytes_by_size.begin();
  return size == 0 ? 1 : kMaxAccessBytes / static_cast<int>(size);
}

int Chooser::PreferredLanes(int axis) const {
  int lanes = FullLanes(axis);
  while (lanes > 1 && lanes * cost_ > machine.max_unrolled_cost) lanes /= 2;
  return lanes;
}

int Chooser::FitLanes(int axis, int lanes) const {
  if (overrides.general) return static_cast<int>(std::gcd(section.extents[axis].divisor(), lanes));
  while (extents[axis] % lanes != 0) lanes = section.extents[axis].is_constant() ? lanes / 2 : 1;
  return lanes;
}

Expr Chooser::Bind(const Expr& e, int axis, const Expr& position) const {
  return Substitute(e, [&](const Expr& variable) -> Expr {
    const Var var = variable.var();
    if (overrides.general && var.kind != VarKind::kAxis) return variable;
    if (var.kind == VarKind::kSymbol) return symbols_[var.index];
    if (var.kind == VarKind::kValue) {
      return Expr::Value(var.index, std::max<int64_t>(Evaluate(variable.limit(), symbols_), 1));
    }
    if (var.index == axis) return position;
    if (!IsKnown(AxisBit(var.index))) return Expr::Axis(var.index, kAnyExtent);
    // Idle threads lie past the end of an axis, and still load what does not depend on it. So an
    // extent that happens to be 1 must not make the axis vanish from a proof of alignment.
    const bool fixed = section.extents[var.index].is_constant();
    return Expr::Axis(var.index, std::max<int64_t>(extents[var.index], fixed ? 1 : 2));
  });
}

int Chooser::WidestAccess(int access, int lanes) const {
  const MemoryAccess& a = facts.accesses()[access];
  if (a.buffer < 0) return lanes;
  if (a.is_store() && section.stores[a.store].mode == Store::Mode::kCombine) return 1;
  const int bytes = std::min<int>(kMaxAccessBytes, alignments_[a.buffer]);
  return std::clamp(bytes / ElementBytes(a), 1, lanes);
}

// Where vectors start at multiples of `lanes`.
int Chooser::Width(int access, int axis, int lanes, int repeats) const {
  const MemoryAccess& a = facts.accesses()[access];
  if (lanes == 1 || (a.indirect_axes & AxisBit(axis))) return 1;
  const auto advances_by = [&](int step, int width) {
    const int elements = width;
    if (step != 0) width *= repeats;
    const int64_t extent = IsKnown(AxisBit(axis)) ? extents[axis] : kAnyExtent;
    const Expr first = Expr::Axis(axis, extent / width) * width;
    const Expr start = Bind(a.index, axis, first);
    if (step != 0 && start.divisor() % elements != 0) return false;
    for (int lane = 1; lane < width; ++lane) {
      if (Bind(a.index, axis, first + lane) != start + step * (lane / repeats)) return false;
    }
    // The guard must hold for all lanes or none. Two values have one sign if they have one
    // quotient.
    for (const Expr& condition : a.guard) {
      const Expr quotient = FloorDiv(Bind(condition, axis, first), width);
      for (int lane = 1; lane < width; ++lane) {
        if (FloorDiv(Bind(condition, axis, first + lane), width) != quotient) return false;
      }
    }
    return true;
  };
  if (!a.is_store() && advances_by(0, lanes)) return 0;
  int width = WidestAccess(access, lanes / repeats);
  while (width > 1 && !advances_by(1, width)) width /= 2;
  return width;
}

// Where vectors start at the positions at which the access `peel` is aligned.
int Chooser::PeeledWidth(int access, int axis, int lanes, int peel) const {
  if (!Advances(access, axis, 1)) return 1;
  const Expr distance = Bind(facts.accesses()[access].index) - Bind(facts.accesses()[peel].index);
  int width = WidestAccess(access, lanes);
  while (distance.divisor() % width != 0) width /= 2;
  return width;
}

bool Chooser::Advances(int access, int axis, int stride) const {
  const MemoryAccess& a = facts.accesses()[access];
  uint64_t irregular = a.indirect_axes;
  for (const Expr& condition : a.guard) irregular |= condition.axes();
  return !(irregular & AxisBit(axis)) && StrideOf(Bind(a.index), axis) == Expr(stride);
}

bool Chooser::CanUseWindow(int access, int axis, int lanes) const {
  return facts.FitsWindow(access, axis, lanes) &&
         Advances(access, axis, facts.WindowOf(access, axis).stride);
}

// Regains wide loads where vectors are strided or misaligned. A load that is not plain falls back
// to single elements at both ends of each row, so its rows must be long.
void Chooser::UseWindows(Layout& layout) const {
  const int axis = layout.axis, lanes = layout.lanes;
  for (int i = 0; overrides.windows && !overrides.general && i < layout.widths.size(); ++i) {
    const int width = layout.widths[i];
    const int shortest =
        IsPlain(facts.accesses()[i]) ? machine.min_windowed_columns : machine.min_peeled_columns;
    const bool narrow = width == 1 || (width > 1 && 2 * width < lanes);
    if (!narrow || extents[axis] < shortest || !CanUseWindow(i, axis, lanes)) continue;
    layout.widths[i] = lanes;
    layout.windowed.push_back(i);
    const MemoryAccess& leader = facts.accesses()[facts.WindowOf(i, axis).leader];
    const Expr start = Bind(leader.index, axis, Expr::Axis(axis, extents[axis] / lanes) * lanes);
    if (layout.peeled() || alignments_[leader.buffer] < kMaxAccessBytes ||
        start.divisor() % (kMaxAccessBytes / ElementBytes(leader)) != 0) {
      layout.realigned.push_back(i);
    }
  }
}

Layout Chooser::Vectorize(int axis, absl::Span<const int> tiled, int tile_axis) const {
  Layout single = scalar_;
  single.axis = axis;
  Layout layout = single;
  layout.lanes = PreferredLanes(axis);
  if (!tiled.empty()) layout.lanes = FitLanes(tile_axis, layout.lanes);
  layout.lanes = FitLanes(axis, layout.lanes);
  for (int i = 0; i < layout.widths.size(); ++i) {
    layout.widths[i] = Width(i, std::ranges::count(tiled, i) != 0 ? tile_axis : axis, layout.lanes);
  }
  if (tiled.empty()) UseWindows(layout);
  for (int i = 0; i < layout.widths.size(); ++i) {
    if (layout.widths[i] > 1 && facts.accesses()[i].buffer >= 0) return layout;
  }
  return single;
}

Layout Chooser::Peel(Layout layout) const {
  const int axis = layout.axis;
  if (overrides.general || !facts.CanPeel(axis) || extents[axis] < machine.min_peeled_columns)
    return layout;
  const int lanes = PreferredLanes(axis);
  if (layout.lanes == lanes) return layout;
  // Rows are aligned to the largest access. A store comes first, since a load can use a window.
  std::tuple<bool, bool, double> best;
  for (int i = 0; i < layout.widths.size(); ++i) {
    if (!facts.IsDirect(i)) continue;
    const bool wide = PeeledWidth(i, axis, lanes, i) > 1;
    const std::tuple claim(wide, facts.accesses()[i].is_store(), Footprint(i));
    if ((wide || CanUseWindow(i, axis, lanes)) && (!layout.peeled() || claim > best)) {
      layout.peel = i;
      best = claim;
    }
  }
  if (!layout.peeled()) return layout;
  layout.lanes = lanes;
  for (int i = 0; i < layout.widths.size(); ++i) {
    layout.widths[i] = PeeledWidth(i, axis, lanes, layout.peel);
  }
  layout.windowed = layout.realigned = {};
  UseWindows(layout);
  return layout;
}

}  // namespace crossfuse::simt
