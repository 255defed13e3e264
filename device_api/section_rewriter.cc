#include "crossfuse/internal/section_rewriter.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/device_api/analysis.h"

namespace crossfuse {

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

void Regrid(Section& section, const Section& grid, const std::vector<Expr>& positions) {
  RewriteExprs(section, [&](const Expr& e) {
    return Substitute(e, [&](const Expr& variable) {
      return variable.var().kind == VarKind::kAxis ? positions[variable.var().index] : variable;
    });
  });
  section.extents = grid.extents;
  section.parallel = grid.parallel;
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
    copy.stage = static_cast<int>(section_.stages.size());
    section_.stages.push_back(std::move(stage));
  }
  return Result(copy.stage, instr.result);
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
  return section_.stores.emplace_back(std::move(copy));
}

void SectionRewriter::CopyAll() {
  for (int32_t id = 0; id < std::ssize(from_.body); ++id) Copy(id);
  for (const Store& store : from_.stores) Copy(store);
}

}  // namespace crossfuse
