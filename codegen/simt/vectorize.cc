#include "simt/vectorize.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <tuple>

namespace crossfuse::simt {

Vectorizer::Vectorizer(const SectionFacts& facts, absl::Span<const int64_t> symbols,
                       absl::Span<const int32_t> alignments)
    : facts_(facts), symbols_(symbols), alignments_(alignments) {
  for (const Expr& extent : facts.section().extents) extents_.push_back(Evaluate(extent, symbols));
}

double Vectorizer::Footprint(int site) const {
  const Site& s = facts_.sites()[site];
  double bytes = s.element_bytes;
  for (int axis = 0; axis < extents_.size(); ++axis) {
    if (s.axes & AxisBit(axis)) bytes *= static_cast<double>(extents_[axis]);
  }
  return bytes;
}

int64_t Vectorizer::Step(int site, int axis) const {
  const auto at = [&](int64_t position) {
    return Evaluate(facts_.sites()[site].index, [&](Var var) -> int64_t {
      if (var.kind == VarKind::kSymbol) return symbols_[var.index];
      return var == Var{VarKind::kAxis, axis} ? position : 0;
    });
  };
  return std::abs(at(1) - at(0));
}

int Vectorizer::DensestAxis(int site, uint64_t axes) const {
  int best = -1;
  int64_t shortest = kNoUpperBound;
  for (int axis = 0; axis < extents_.size(); ++axis) {
    if (!(axes & AxisBit(axis)) || extents_[axis] == 1) continue;
    const int64_t step = Step(site, axis);
    if (step == 0 || step > shortest) continue;
    shortest = step;
    best = axis;
  }
  return best;
}

int Vectorizer::BestAxis(uint64_t axes, bool stores_only) const {
  std::vector<double> bytes(extents_.size());
  for (int site = 0; site < facts_.sites().size(); ++site) {
    if (stores_only && facts_.sites()[site].store < 0) continue;
    if (const int axis = DensestAxis(site, axes); axis >= 0) bytes[axis] += Footprint(site);
  }
  int best = -1;
  for (int axis = 0; axis < extents_.size(); ++axis) {
    if ((axes & AxisBit(axis)) && (best < 0 || bytes[axis] >= bytes[best])) best = axis;
  }
  return best;
}

int Vectorizer::PreferredLanes(int axis) const {
  std::array<double, 9> bytes_by_size = {};
  for (int site = 0; site < facts_.sites().size(); ++site) {
    if (Step(site, axis) != 1) continue;
    bytes_by_size[facts_.sites()[site].element_bytes] += Footprint(site);
  }
  const int size =
      static_cast<int>(std::ranges::max_element(bytes_by_size) - bytes_by_size.begin());
  return size == 0 ? 1 : kMaxAccessBytes / size;
}

Expr Vectorizer::Bind(const Expr& e, int axis, const Expr& position) const {
  return Substitute(e, [&](const Expr& variable) -> Expr {
    const Var var = variable.var();
    if (var.kind == VarKind::kSymbol) return symbols_[var.index];
    if (var.kind == VarKind::kValue) {
      return Expr::Value(var.index, std::max<int64_t>(Evaluate(variable.limit(), symbols_), 1));
    }
    if (var.index == axis) return position;
    // Idle threads lie past the end of an axis, and still load what does not depend on it. So an
    // extent that happens to be 1 must not make the axis vanish from a proof of alignment.
    const bool fixed = facts_.section().extents[var.index].is_constant();
    return Expr::Axis(var.index, std::max<int64_t>(extents_[var.index], fixed ? 1 : 2));
  });
}

int Vectorizer::WidestAccess(const Site& site, int lanes) const {
  if (site.buffer < 0) return lanes;
  if (site.store >= 0 && facts_.section().stores[site.store].mode == Store::Mode::kCombine)
    return 1;
  const int bytes = std::min<int>(kMaxAccessBytes, alignments_[site.buffer]);
  return std::clamp(bytes / site.element_bytes, 1, lanes);
}

bool Vectorizer::GuardIsUniform(const Site& site, int axis, int width) const {
  const Expr first = Expr::Axis(axis, extents_[axis] / width) * width;
  return std::ranges::all_of(site.guard, [&](const Expr& condition) {
    // Two values have one sign if they have one quotient.
    const auto quotient = [&](int lane) {
      return FloorDiv(Bind(condition, axis, first + lane), width);
    };
    const Expr of_first = quotient(0);
    for (int lane = 1; lane < width; ++lane) {
      if (quotient(lane) != of_first) return false;
    }
    return true;
  });
}

int Vectorizer::Width(int site, int axis, int lanes) const {
  const Site& s = facts_.sites()[site];
  if (lanes == 1 || (s.indirect_axes & AxisBit(axis))) return 1;
  const auto advances_by = [&](int step, int width) {
    const Expr first = Expr::Axis(axis, extents_[axis] / width) * width;
    const Expr start = Bind(s.index, axis, first);
    if (step != 0 && start.divisor() % width != 0) return false;
    for (int lane = 1; lane < width; ++lane) {
      if (Bind(s.index, axis, first + lane) != start + step * lane) return false;
    }
    return GuardIsUniform(s, axis, width);
  };
  if (s.store < 0 && advances_by(0, lanes)) return 0;
  for (int width = WidestAccess(s, lanes); width > 1; width /= 2) {
    if (advances_by(1, width)) return width;
  }
  return 1;
}

bool Vectorizer::Advances(const Site& site, int axis, int stride) const {
  uint64_t irregular = site.indirect_axes;
  for (const Expr& condition : site.guard) irregular |= condition.axes();
  return !(irregular & AxisBit(axis)) && StrideOf(Bind(site.index), axis) == Expr(stride);
}

bool Vectorizer::CanUseWindow(int site, int axis, int lanes) const {
  return facts_.FitsWindow(site, axis, lanes) &&
         Advances(facts_.sites()[site], axis, facts_.WindowOf(site, axis).stride);
}

bool Vectorizer::WindowIsAligned(int site, int axis, int lanes) const {
  const Site& leader = facts_.sites()[facts_.WindowOf(site, axis).leader];
  const Expr start = Bind(leader.index, axis, Expr::Axis(axis, extents_[axis] / lanes) * lanes);
  return alignments_[leader.buffer] >= kMaxAccessBytes &&
         start.divisor() % (kMaxAccessBytes / leader.element_bytes) == 0;
}

int Vectorizer::PeelSite(int axis, int lanes) const {
  // A store comes first, since only a load has another way to be wide.
  int best = -1;
  std::tuple<bool, bool, double> best_claim;
  for (int site = 0; site < facts_.sites().size(); ++site) {
    const Site& s = facts_.sites()[site];
    if (s.buffer < 0 || s.indirect) continue;
    const bool wide = PeeledWidth(site, axis, lanes, site) > 1;
    const bool realigns = CanUseWindow(site, axis, lanes);
    const std::tuple claim(wide, !realigns && s.store >= 0, Footprint(site));
    if ((wide || realigns) && (best < 0 || claim > best_claim)) {
      best = site;
      best_claim = claim;
    }
  }
  return best;
}

int Vectorizer::PeeledWidth(int site, int axis, int lanes, int peel_site) const {
  const Site& s = facts_.sites()[site];
  if (!Advances(s, axis, 1)) return 1;
  const int64_t divisor = (Bind(s.index) - Bind(facts_.sites()[peel_site].index)).divisor();
  int width = WidestAccess(s, lanes);
  while (divisor % width != 0) width /= 2;
  return width;
}

}  // namespace crossfuse::simt
