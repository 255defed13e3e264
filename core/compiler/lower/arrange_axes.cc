#include "compiler/lower/arrange_axes.h"

#include <algorithm>
#include <numeric>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/accesses.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/section_rewriter.h"

namespace crossfuse {
namespace {

bool SplitOneAxis(Section& section) {
  int axis = -1;
  Expr high, low;
  for (const Expr& e : IndexExprs(section)) {
    Walk(e, [&](const Expr& part) {
      if (axis >= 0 || !part.is_division() || part.rhs().min() < 1) return;
      const Expr& dividend = part.lhs();
      for (int candidate = 0; candidate < section.rank() && axis < 0; ++candidate) {
        // In (j + i*4) // 12, it is i that runs over the boundaries, every 3 steps.
        const std::optional<Expr> stride = StrideOf(dividend, candidate);
        if (!stride || stride->min() < 1) continue;
        const Expr rest = dividend - *stride * section.axis(candidate);
        const std::optional<Expr> period = DivideExactly(part.rhs(), *stride);
        if (!period || *period == 1 || period->min() < 1 || !IsNonNegative(rest) ||
            !IsNonNegative(*stride - 1 - rest)) {
          continue;
        }
        const std::optional<Expr> count = DivideExactly(section.extents[candidate], *period);
        if (!count || *count == 1 || count->min() < 0) continue;
        axis = candidate;
        high = *count;
        low = *period;
      }
    });
  }
  if (axis < 0) return false;
  Section grid{.extents = section.extents,
               .parallel = section.parallel + (axis < section.parallel),
               .local = section.local + ((section.local_axes() & AxisBit(axis)) != 0)};
  grid.extents[axis] = low;
  grid.extents.insert(grid.extents.begin() + axis, high);
  std::vector<Expr> positions;
  for (int i = 0; i < section.rank(); ++i) positions.push_back(grid.axis(i + (i >= axis)));
  positions[axis] = positions[axis] + grid.axis(axis) * low;
  Regrid(section, grid, positions);
  return true;
}

void SortAxes(Section& section, absl::Span<const int64_t> hints) {
  struct Traversal {
    double weight;
    std::vector<int64_t> steps;  // How far the first step along each axis moves.
  };
  std::vector<Traversal> accesses;
  for (const MemoryAccess& access : ListAccesses(section, AnalyzeDependence(section))) {
    // A scattered write costs more than a scattered read, since it has to fetch the line as well.
    const double bytes =
        ByteSize(access.dtype) * CountPositions(section, access.index.axes(), hints);
    Traversal& own = accesses.emplace_back(Traversal{bytes * (access.is_store() ? 2.5 : 1)});
    for (int axis = 0; axis < section.rank(); ++axis) own.steps.push_back(access.Step(axis, hints));
  }
  // Positive if the accesses that walk both would rather have `a` outside `b`.
  auto vote = [&](int a, int b) {
    double sum = 0;
    for (const auto& [weight, steps] : accesses) {
      if (steps[a] && steps[b] && steps[a] != steps[b])
        sum += steps[a] > steps[b] ? weight : -weight;
    }
    return sum;
  };
  const bool scans = std::ranges::count(section.stages, Stage::Kind::kScan, &Stage::kind) > 0;
  std::vector<int> order(section.rank());
  std::iota(order.begin(), order.end(), 0);
  const int first_local = section.rank() - section.local;
  for (int i = 1; i < section.rank(); ++i) {
    if (scans && (section.inner_axes() & AxisBit(i))) continue;
    if (HasSort(section) && i >= section.parallel) continue;
    const int first = i < section.parallel ? 0 : i < first_local ? section.parallel : first_local;
    int place = i;
    for (int j = i - 1; j >= first; --j) {
      const double preference = vote(order[i], order[j]);
      if (preference < 0) break;
      if (preference > 0) place = j;
    }
    std::rotate(order.begin() + place, order.begin() + i, order.begin() + i + 1);
  }
  if (std::ranges::is_sorted(order)) return;
  Section grid{.parallel = section.parallel, .local = section.local};
  for (int axis : order) grid.extents.push_back(section.extents[axis]);
  std::vector<Expr> positions(order.size());
  for (int i = 0; i < grid.rank(); ++i) positions[order[i]] = grid.axis(i);
  Regrid(section, grid, positions);
}

}  // namespace

void ArrangeAxes(Section& section, absl::Span<const int64_t> hints) {
  while (section.rank() < kMaxAxes && SplitOneAxis(section)) continue;
  if (section.rank() > 1) SortAxes(section, hints);
  MergeAxes(section, [](int) { return true; });
}

}  // namespace crossfuse
