#include "crossfuse/section/product.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"

namespace crossfuse {

bool DotsAreProducts(const Section& section) {
  const std::vector<Dependence> dependence = AnalyzeDependence(section);
  return std::ranges::all_of(section.stages, [&](const Stage& stage) {
    if (!stage.is_dot()) return true;
    return stage.kind == Stage::Kind::kDot && stage.guard.empty() &&
           !(stage.axes & section.grid_axes()) &&
           std::ranges::all_of(Slice(section, stage.operands), [&](int32_t id) {
             return section.body[id].kind != Instr::Kind::kResult &&
                    !(dependence[id].axes & section.local_axes() & ~stage.axes);
           });
  });
}

ProductRoles ReadProducts(const Section& section, bool swap) {
  const std::vector<Dependence> dependence = AnalyzeDependence(section);
  ProductRoles roles;
  uint64_t of_a = 0, of_b = 0;
  for (int i = 0; i < std::ssize(section.stages); ++i) {
    const Stage& stage = section.stages[i];
    if (!stage.is_dot()) continue;
    int32_t a = stage.operands[swap], b = stage.operands[!swap];
    // A later dot takes its operands in the order that agrees with those before it.
    const auto shared = [&](int32_t first, int32_t second) {
      return std::popcount((of_a | dependence[first].axes) & (of_b | dependence[second].axes));
    };
    if (shared(b, a) < shared(a, b)) std::swap(a, b);
    of_a |= dependence[a].axes;
    of_b |= dependence[b].axes;
    roles.dots.push_back({i, a, b});
  }
  roles.batch = ListAxes(section.grid_axes() & ~(of_a ^ of_b));
  roles.m = ListAxes(section.grid_axes() & of_a & ~of_b);
  roles.n = ListAxes(section.grid_axes() & of_b & ~of_a);
  return roles;
}

int DenseTermAxis(const Section& section, const Stage& dot) {
  const std::vector<int32_t> slice = Slice(section, dot.operands);
  int last = -1;
  for (int axis : ListAxes(dot.axes)) {
    const auto is_dense = [&](int32_t id) {
      const Instr& instr = section.body[id];
      return instr.kind == Instr::Kind::kLoad && StrideOf(instr.index, axis) == Expr(1);
    };
    if (section.extents[axis].max() >= kShortestVector && std::ranges::any_of(slice, is_dense)) {
      last = axis;
    }
  }
  return last;
}

}  // namespace crossfuse
