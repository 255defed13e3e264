#include "compiler/lower/arrange_axes.h"

#include <algorithm>
#include <numeric>

#include "crossfuse/internal/accesses.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/section_rewriter.h"

namespace crossfuse {
namespace {

// The distinct expressions that hold an axis, in order of appearance.
std::vector<Expr> IndexExprs(const Section& section) {
  std::vector<Expr> exprs;
  auto note = [&](const Expr& e) {
    if (e.axes() != 0 && std::ranges::find(exprs, e) == exprs.end()) exprs.push_back(e);
  };
  auto note_access = [&](const auto& access) {
    note(access.index);
    std::ranges::for_each(access.guard, note);
  };
  std::ranges::for_each(section.body, note_access);
  std::ranges::for_each(section.stores, note_access);
  return exprs;
}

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
               .parallel = section.parallel + (axis < section.parallel)};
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
  for (int i = 1; i < (scans ? section.parallel : section.rank()); ++i) {
    int place = i;
    for (int j = i - 1; j >= (i < section.parallel ? 0 : section.parallel); --j) {
      const double preference = vote(order[i], order[j]);
      if (preference < 0) break;
      if (preference > 0) place = j;
    }
    std::rotate(order.begin() + place, order.begin() + i, order.begin() + i + 1);
  }
  if (std::ranges::is_sorted(order)) return;
  Section grid{.parallel = section.parallel};
  for (int axis : order) grid.extents.push_back(section.extents[axis]);
  std::vector<Expr> positions(order.size());
  for (int i = 0; i < grid.rank(); ++i) positions[order[i]] = grid.axis(i);
  Regrid(section, grid, positions);
}

void MergeAxes(Section& section) {
  const std::vector<Expr> exprs = IndexExprs(section);
  auto continues = [&](int axis) {
    return axis > 0 && axis != section.parallel && std::ranges::all_of(exprs, [&](const Expr& e) {
             const std::optional<Expr> outer = StrideOf(e, axis - 1), inner = StrideOf(e, axis);
             return outer && inner && *outer == *inner * section.extents[axis];
           });
  };
  Section grid;
  std::vector<int> last_of_run;
  for (int axis = 0; axis < section.rank(); ++axis) {
    if (!continues(axis)) {
      grid.extents.emplace_back(1);
      last_of_run.emplace_back();
    }
    grid.extents.back() = grid.extents.back() * section.extents[axis];
    last_of_run.back() = axis;
    if (axis < section.parallel) grid.parallel = grid.rank();
  }
  if (grid.rank() == section.rank()) return;
  // Every index is linear in a run, so its last axis can carry the whole position.
  std::vector<Expr> positions(section.rank(), 0);
  for (int i = 0; i < grid.rank(); ++i) positions[last_of_run[i]] = grid.axis(i);
  Regrid(section, grid, positions);
}

}  // namespace

void ArrangeAxes(Section& section, absl::Span<const int64_t> hints) {
  while (section.rank() < kMaxAxes && SplitOneAxis(section)) continue;
  if (section.rank() > 1) SortAxes(section, hints);
  MergeAxes(section);
}

}  // namespace crossfuse
