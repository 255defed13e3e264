#include "schedule/schedule.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#include "schedule/machine_model.h"

namespace crossfuse::cpu {

Schedule::Kind KindFor(const Section& section, int axis) {
  if (section.parallel == section.rank()) return Schedule::Kind::kMap;
  return axis < section.parallel ? Schedule::Kind::kAcross : Schedule::Kind::kAlong;
}

bool IsLegal(const Kernel& kernel, const Section& section, const Schedule& s) {
  std::vector<int> axes(section.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(s.order, axes) || s.kind != KindFor(section, s.axis()) ||
      (s.packs() && !std::ranges::is_permutation(s.pack_order, axes)) || s.tail_lanes == 0 ||
      s.lanes < s.tail_lanes || s.lanes % s.tail_lanes != 0) {
    return false;
  }
  const bool map = s.kind == Schedule::Kind::kMap, along = s.kind == Schedule::Kind::kAlong;
  const bool across = s.kind == Schedule::Kind::kAcross;
  const bool scans = std::ranges::count(section.stages, Stage::Kind::kScan, &Stage::kind) > 0;
  const bool columns = std::ranges::count(section.stores, Store::Scope::kColumn, &Store::scope) > 0;
  const bool scatters = std::ranges::any_of(section.stores, [](const Store& store) {
    return store.scope == Store::Scope::kElement && IsScatter(store);
  });
  const auto is_strided = [&](const Instr& instr) { return !!StrideOf(instr.index, s.axis()); };

  // A scan meets its row in order, and a column stage adds whole steps of one row.
  if (!map && !std::is_sorted(s.order.begin(), s.order.end() - 1)) return false;
  if ((along && scans && (s.axis() != section.rank() - 1 || s.paired)) || (across && columns)) {
    return false;
  }
  // Folding and transposing halve the lanes again and again.
  if (!std::has_single_bit<unsigned>(s.lanes) && (!map || s.packs())) return false;
  if (s.paired && (s.packs() || s.lanes % (2 * s.tail_lanes) != 0)) return false;
  if (s.split && (map || scans || scatters || s.packs() || s.keep)) return false;
  if (s.keep && !along) return false;
  if (s.piece && (s.split || s.stream || s.peel)) return false;
  if (s.packs() && (across || (map ? scatters : s.pack_order.back() >= section.parallel))) {
    return false;
  }
  // Fixed shuffles, packed tiles and partial columns need steps that start in the same places.
  return !s.peel || (!across && !s.packs() && !columns && LeadingStore(kernel, section, s.axis()) &&
                     std::ranges::all_of(section.body, is_strided));
}

bool IsScatter(const Store& store) {
  return store.index.Contains(VarKind::kValue) || store.mode == Store::Mode::kCombine;
}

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

bool CanStream(const Kernel& kernel, const Store& store, int axis) {
  return kernel.buffers[store.buffer].access == Access::kWrite && !IsScatter(store) &&
         store.scope == Store::Scope::kElement && store.guard.empty() &&
         StrideOf(store.index, axis) == Expr(1);
}

const Store* LeadingStore(const Kernel& kernel, const Section& section, int axis) {
  for (const Store& store : section.stores) {
    if (CanStream(kernel, store, axis)) return &store;
  }
  return nullptr;
}

bool PrefersPackOrder(const Schedule& schedule, const Expr& index) {
  if (!schedule.packs() || index.Contains(VarKind::kValue)) return false;
  // The innermost loop in which the two orders differ decides.
  const auto [main, pack] =
      std::mismatch(schedule.order.rbegin(), schedule.order.rend(), schedule.pack_order.rbegin());
  if (main == schedule.order.rend() || !(index.axes() >> *main & 1)) return false;
  const std::optional<Expr> near = StrideOf(index, *pack);
  const std::optional<Expr> far = StrideOf(index, *main);
  if (!near || !near->is_constant() || near->constant() <= 0) return false;
  return !far || !far->is_constant() ||
         std::abs(far->constant()) > std::max<int64_t>(near->constant(), kLongestShuffledStride);
}

}  // namespace crossfuse::cpu
