#include "compiler/section_passes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/device_api/analysis.h"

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

// Moves the section to a new grid, on which old axis i has the value positions[i].
void Regrid(Section& section, const Section& grid, const std::vector<Expr>& positions) {
  RewriteExprs(section, [&](const Expr& e) {
    return Substitute(e, [&](const Expr& variable) {
      return variable.var().kind == VarKind::kAxis ? positions[variable.var().index] : variable;
    });
  });
  section.extents = grid.extents;
  section.parallel = grid.parallel;
}

bool SplitOneAxis(Section& section) {
  int axis = -1;
  Expr high, low;
  for (const Expr& e : IndexExprs(section)) {
    Walk(e, [&](const Expr& part) {
      const bool divides = part.kind() == Expr::Kind::kFloorDiv || part.kind() == Expr::Kind::kMod;
      if (axis >= 0 || !divides || part.rhs().min() < 1) return;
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

struct Walked {
  double weight;
  std::vector<int64_t> steps;  // How far the first step along each axis moves.
};

std::vector<Walked> MeasureAccesses(const Section& section, absl::Span<const Buffer> buffers,
                                    absl::Span<const int64_t> hints) {
  std::vector<Walked> accesses;
  auto measure = [&](const Expr& index, int buffer, double weight) {
    auto at = [&](int moved) {
      return Evaluate(index, [&](Var var) -> int64_t {
        if (var.kind == VarKind::kSymbol) return hints[var.index];
        return var.kind == VarKind::kAxis && var.index == moved;
      });
    };
    Walked& access = accesses.emplace_back(Walked{weight * ByteSize(buffers[buffer].dtype)});
    const int64_t origin = at(-1);
    for (int axis = 0; axis < section.rank(); ++axis) {
      access.steps.push_back(std::abs(at(axis) - origin));
      if (index.axes() >> axis & 1) access.weight *= Evaluate(section.extents[axis], hints);
    }
  };
  for (const Instr& instr : section.body) {
    if (instr.kind == Instr::Kind::kLoad) measure(instr.index, instr.ref, 1);
  }
  // A scattered write costs more than a scattered read, since it has to fetch the line as well.
  for (const Store& store : section.stores) measure(store.index, store.buffer, 2.5);
  return accesses;
}

void SortAxes(Section& section, absl::Span<const Buffer> buffers, absl::Span<const int64_t> hints) {
  const std::vector<Walked> accesses = MeasureAccesses(section, buffers, hints);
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

void RewriteExprs(Section& section, absl::FunctionRef<Expr(const Expr&)> rewrite) {
  absl::flat_hash_map<Expr, Expr> done;
  auto apply = [&](Expr& e) {
    if (e.is_constant()) return;
    const auto [it, fresh] = done.try_emplace(e);
    if (fresh) it->second = rewrite(e);
    e = it->second;
  };
  auto apply_to_access = [&](auto& access) {
    apply(access.index);
    std::ranges::for_each(access.guard, apply);
    std::erase_if(access.guard, [](const Expr& condition) { return condition.min() >= 0; });
  };
  std::ranges::for_each(section.body, apply_to_access);
  std::ranges::for_each(section.stores, apply_to_access);
}

void RemoveDeadCode(Section& section) {
  constexpr int32_t kDead = -1, kLive = 0;
  std::vector<int32_t> number(section.body.size(), kDead),
      stage_number(section.stages.size(), kDead);
  auto keep = [&](int32_t id) { number[id] = kLive; };
  for (const Store& store : section.stores) ForEachInput(store, keep);
  for (int32_t id = std::ssize(section.body) - 1; id >= 0; --id) {
    const Instr& instr = section.body[id];
    if (number[id] == kDead) continue;
    ForEachInput(instr, keep);
    if (instr.kind != Instr::Kind::kResult) continue;
    stage_number[instr.ref] = kLive;
    std::ranges::for_each(section.stages[instr.ref].operands, keep);
  }
  if (std::ranges::count(number, kDead) == 0) return;

  auto compact = [&](auto& items, std::vector<int32_t>& numbers) {
    auto old = std::move(items);
    items.clear();
    for (size_t i = 0; i < old.size(); ++i) {
      if (numbers[i] == kDead) continue;
      numbers[i] = std::ssize(items);
      items.push_back(std::move(old[i]));
      for (int32_t& operand : items.back().operands) operand = number[operand];
    }
  };
  compact(section.body, number);
  compact(section.stages, stage_number);
  for (Instr& instr : section.body) {
    if (instr.kind == Instr::Kind::kResult) instr.ref = stage_number[instr.ref];
  }
  for (Store& store : section.stores) store.value = number[store.value];
  RewriteExprs(section, [&](const Expr& e) {
    if (!e.Contains(VarKind::kValue)) return e;
    return Substitute(e, [&](const Expr& variable) {
      const auto [kind, index] = variable.var();
      return kind == VarKind::kValue ? Expr::Value(number[index], variable.limit()) : variable;
    });
  });
}

void ArrangeAxes(Section& section, absl::Span<const Buffer> buffers,
                 absl::Span<const int64_t> hints) {
  while (section.rank() < kMaxAxes && SplitOneAxis(section)) continue;
  SortAxes(section, buffers, hints);
  MergeAxes(section);
}

}  // namespace crossfuse
