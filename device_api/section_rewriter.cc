#include "crossfuse/internal/section_rewriter.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"

namespace crossfuse {
namespace {

uint64_t MapAxes(uint64_t axes, const std::vector<Expr>& positions) {
  uint64_t mapped = 0;
  for (int axis : ListAxes(axes)) mapped |= positions[axis].axes();
  return mapped;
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
  for (Stage& stage : section.stages) std::ranges::for_each(stage.guard, apply);
}

void Regrid(Section& section, const Section& grid, const std::vector<Expr>& positions) {
  RewriteExprs(section, [&](const Expr& e) {
    return Substitute(e, [&](const Expr& variable) {
      return variable.var().kind == VarKind::kAxis ? positions[variable.var().index] : variable;
    });
  });
  for (Stage& stage : section.stages) stage.axes = MapAxes(stage.axes, positions);
  for (Store& store : section.stores) store.axes = MapAxes(store.axes, positions);
  section.extents = grid.extents;
  section.parallel = grid.parallel;
  section.local = grid.local;
}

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
  for (const Stage& stage : section.stages) std::ranges::for_each(stage.guard, note);
  return exprs;
}

std::vector<int> MergeAxes(Section& section, absl::FunctionRef<bool(int axis)> may_join) {
  const std::vector<Expr> exprs = IndexExprs(section);
  // Bit i is set where some set of axes has only one of axis i and the axis before it.
  uint64_t borders = 1;
  const auto add_borders = [&](uint64_t axes) { borders |= axes ^ (axes << 1); };
  add_borders(section.parallel_axes());
  add_borders(section.local_axes());
  for (const Stage& stage : section.stages) add_borders(stage.axes);
  for (const Store& store : section.stores) add_borders(store.axes);
  auto continues = [&](int axis) {
    return !(borders & AxisBit(axis)) && may_join(axis) &&
           std::ranges::all_of(exprs, [&](const Expr& e) {
             const std::optional<Expr> outer = StrideOf(e, axis - 1), inner = StrideOf(e, axis);
             return outer && inner && *outer == *inner * section.extents[axis];
           });
  };
  Section grid;
  std::vector<int> numbers, last_of_run;
  for (int axis = 0; axis < section.rank(); ++axis) {
    if (!continues(axis)) {
      grid.extents.emplace_back(1);
      grid.local += (section.local_axes() & AxisBit(axis)) != 0;
      last_of_run.emplace_back();
    }
    grid.extents.back() = grid.extents.back() * section.extents[axis];
    last_of_run.back() = axis;
    numbers.push_back(grid.rank() - 1);
    if (axis < section.parallel) grid.parallel = grid.rank();
  }
  if (grid.rank() == section.rank()) return numbers;
  // Every index is linear in a run, so its last axis can carry the whole position.
  std::vector<Expr> positions(section.rank(), 0);
  for (int i = 0; i < grid.rank(); ++i) positions[last_of_run[i]] = grid.axis(i);
  Regrid(section, grid, positions);
  return numbers;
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
  if (std::ranges::count(number, kDead) + std::ranges::count(stage_number, kDead) == 0) return;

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

SectionRewriter::SectionRewriter(const Section& from, Section& to, std::vector<Expr> positions)
    : SectionBuilder(to),
      from_(from),
      positions_(std::move(positions)),
      copies_(from.body.size(), -1),
      stage_copies_(from.stages.size()) {}

SectionRewriter::SectionRewriter(const Section& from, Section& to) : SectionRewriter(from, to, {}) {
  to.extents = from.extents;
  to.parallel = from.parallel;
  to.local = from.local;
  for (int i = 0; i < from.rank(); ++i) positions_.push_back(from.axis(i));
}

int32_t SectionRewriter::Copy(int32_t id) {
  if (copies_[id] >= 0) return copies_[id];
  if (const std::optional<int32_t> other = replace ? replace(id) : std::nullopt) {
    return copies_[id] = *other;
  }
  Instr instr = from_.body[id];
  if (instr.kind == Instr::Kind::kResult) return copies_[id] = CopyResult(instr);
  for (int32_t& operand : instr.operands) operand = Copy(operand);
  instr.index = Map(instr.index);
  instr.guard = Map(instr.guard);
  return copies_[id] = Add(std::move(instr));
}

int32_t SectionRewriter::CopyResult(const Instr& instr) {
  StageCopy& copy = stage_copies_[instr.ref];
  Stage stage = from_.stages[instr.ref];
  if (copy.stage < 0 && !copy.results && replace_stage) copy.results = replace_stage(stage);
  if (copy.results) return (*copy.results)[instr.result];
  if (copy.stage < 0) {
    for (int32_t& operand : stage.operands) operand = Copy(operand);
    stage.axes = MapAxes(stage.axes, positions_);
    stage.guard = Map(stage.guard);
    copy.stage = static_cast<int>(section_.stages.size());
    section_.stages.push_back(std::move(stage));
  }
  Instr result = instr;
  result.ref = copy.stage;
  result.index = Map(instr.index);
  return Add(std::move(result));
}

Expr SectionRewriter::Map(const Expr& e) {
  if (e.is_constant()) return e;
  return Substitute(e, [&](const Expr& variable) {
    const auto [kind, index] = variable.var();
    if (kind == VarKind::kAxis) return positions_[index];
    return kind == VarKind::kValue ? Expr::Value(Copy(index), variable.limit()) : variable;
  });
}

Guard SectionRewriter::Map(const Guard& guard) {
  Guard mapped;
  for (const Expr& condition : guard) mapped.push_back(Map(condition));
  return mapped;
}

Store& SectionRewriter::Copy(const Store& store) {
  Store copy = store;
  copy.value = Copy(store.value);
  copy.index = Map(store.index);
  copy.guard = Map(store.guard);
  copy.axes = MapAxes(store.axes, positions_);
  return section_.stores.emplace_back(std::move(copy));
}

void SectionRewriter::CopyAll() {
  for (int32_t id = 0; id < std::ssize(from_.body); ++id) Copy(id);
  for (const Store& store : from_.stores) Copy(store);
}

}  // namespace crossfuse
