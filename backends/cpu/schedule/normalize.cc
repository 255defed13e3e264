#include "schedule/normalize.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/section/moments.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {
namespace {

// With one row, a column stage is its operand and a column store is an element store. Otherwise
// such a store could read an in-place buffer after an element store has changed it.
//
//   v1 = column sum of v0;  column store b1[i1] = v1     becomes     store b1[i1] = v0
void FoldSingleRow(Section& section) {
  if (section.rows() != 1) return;
  for (Instr& instr : section.body) {
    if (instr.kind != Instr::Kind::kResult) continue;
    const Stage& stage = section.stages[instr.ref];
    if (stage.kind != Stage::Kind::kColumn) continue;
    instr = {.kind = Instr::Kind::kOp, .dtype = instr.dtype, .operands = {stage.operands[0]}};
  }
  for (Store& store : section.stores) {
    if (store.scope == Store::Scope::kColumn) store.scope = Store::Scope::kElement;
  }
}

// With one column, a row store becomes an element store for the same reason.
void FoldSingleColumn(Section& section) {
  if (section.columns() != 1) return;
  for (Store& store : section.stores) {
    if (store.scope == Store::Scope::kRow) store.scope = Store::Scope::kElement;
  }
}

// Computes the value in the row's first column, unless an in-place store could change its loads.
std::optional<int32_t> FirstColumn(const Kernel& kernel, SectionRewriter& rewriter, int32_t value) {
  const Section& from = rewriter.from();
  Section& to = rewriter.section();
  const std::vector<Dependence> dependence = AnalyzeDependence(from);
  const auto is_uniform = [&](int32_t i) { return (dependence[i].axes & from.inner_axes()) == 0; };
  for (int32_t i : Slice(from, {value}, is_uniform)) {
    const Instr& instr = from.body[i];
    if (instr.kind == Instr::Kind::kLoad && kernel.buffers[instr.ref].access != Access::kRead) {
      return std::nullopt;
    }
  }
  std::vector<Expr> positions(from.rank(), 0);
  for (int axis = 0; axis < from.parallel; ++axis) positions[axis] = from.axis(axis);
  SectionRewriter first(from, to, positions);
  first.replace = [&](int32_t i) {
    return is_uniform(i) ? std::optional(rewriter.Copy(i)) : std::nullopt;
  };
  const size_t start = to.body.size();
  const int32_t result = first.Copy(value);
  // An empty row has no first column to load or to check.
  for (size_t i = start; i < to.body.size() && from.columns().min() < 1; ++i) {
    if (to.body[i].kind != Instr::Kind::kTest) to.body[i].guard.push_back(from.columns() - 1);
  }
  return result;
}

// Writes moments as f64 sums of the distance from the row's first value, as moments.h shows. That
// needs one sweep, where the distance from the mean needs two.
Section WithoutMoments(const Kernel& kernel, const Section& from) {
  Section to;
  SectionRewriter rewriter(from, to);
  rewriter.replace_stage = [&](const Stage& stage) -> std::optional<SectionRewriter::Results> {
    if (stage.combiner != Combiner::kMoments) return std::nullopt;
    const int32_t x = rewriter.Copy(stage.operands[0]);
    return ExpandMoments(rewriter, x, DType::kF64,
                         FirstColumn(kernel, rewriter, stage.operands[0]));
  };
  rewriter.CopyAll();
  return to;
}

// Gives a section inner axes exactly if it reduces, and at least one axis.
//
//   parallel i0, inner i1, with only element stores     becomes     parallel i0 i1
//   parallel i0, with a row stage                       becomes     parallel i0, inner i1 < 1
void SettleAxes(Section& section) {
  const bool reduces = !section.stages.empty() || std::ranges::any_of(section.stores, [](auto& s) {
    return s.scope != Store::Scope::kElement;
  });
  if (section.rank() == (reduces ? section.parallel : 0)) section.extents.emplace_back(1);
  if (!reduces) section.parallel = section.rank();
}

// Merges the last two parallel axes, so that a step covers several short lines. In a map the other
// accesses become fixed shuffles. In a reduction, the divisions are computed once for each row.
//
//   parallel i0 < s0, i1 < 3                    parallel i0 < 3*s0
//   store b1[i0*3 + i1] = load b0[i0]           store b1[i0] = load b0[i0//3]
void MergeLastRowAxes(Section& section) {
  const int last = section.parallel - 1;
  const Expr length = section.extents[last];
  Section grid{section.extents, last};
  grid.extents.erase(grid.extents.begin() + last);
  grid.extents[last - 1] = grid.extents[last - 1] * length;
  std::vector<Expr> positions;
  for (int axis = 0; axis < section.rank(); ++axis) {
    positions.push_back(grid.axis(axis < last ? axis : axis - 1));
  }
  positions[last - 1] = FloorDiv(positions[last - 1], length);
  positions[last] = Mod(positions[last], length);
  Regrid(section, grid, positions);
}

// The axis must be short, and dense with the one before in the accesses that move the most data.
bool ShouldMergeLastRowAxes(const Section& section) {
  const int last = section.parallel - 1;
  if (last < 1 || section.stores.empty()) return false;
  const bool reduces = section.parallel < section.rank();
  const Expr& length = section.extents[last];
  const auto is_indirect = [](const Instr& instr) {
    return instr.kind == Instr::Kind::kCheckIndex;
  };
  if (!length.is_constant() || length.constant() < 2 ||
      length.constant() >= (reduces ? kShortRowAxis : kShortMapAxis) ||
      std::ranges::any_of(section.body, is_indirect)) {
    return false;
  }
  const auto is_dense = [&](const Expr& index) {
    return StrideOf(index, last) == Expr(1) && StrideOf(index, last - 1) == length;
  };
  // Under a guard, a shuffle becomes a gather.
  const auto gathers = [&](const Instr& instr) {
    return instr.kind == Instr::Kind::kLoad && !instr.guard.empty() && !is_dense(instr.index);
  };
  if (!reduces)
    return is_dense(section.stores[0].index) && std::ranges::none_of(section.body, gathers);
  int dense = 0, others = 0;
  const auto count = [&](const auto& access) {
    const uint64_t axes = access.index.axes();
    others += !access.guard.empty();
    if ((axes & section.inner_axes()) && (axes >> (last - 1) & 3)) {
      ++(is_dense(access.index) ? dense : others);
    }
  };
  std::ranges::for_each(section.body, count);
  std::ranges::for_each(section.stores, count);
  return dense > 0 && others == 0;
}

}  // namespace

Kernel Normalize(Kernel kernel, bool keep_axes) {
  for (Section& section : kernel.sections) {
    FoldSingleRow(section);
    FoldSingleColumn(section);
    if (std::ranges::count(section.stages, Combiner::kMoments, &Stage::combiner) > 0) {
      section = WithoutMoments(kernel, section);
    }
    RemoveDeadCode(section);
    SettleAxes(section);
    if (!keep_axes && ShouldMergeLastRowAxes(section)) MergeLastRowAxes(section);
  }
  return kernel;
}

}  // namespace crossfuse::cpu
