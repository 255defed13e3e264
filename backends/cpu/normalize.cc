#include "normalize.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "crossfuse/device_api/analysis.h"

namespace crossfuse::cpu {
namespace {

// Without this, a column store could read an in-place buffer after an element store changed it.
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

// The same hazard, for a row store.
void FoldSingleColumn(Section& section) {
  if (section.columns() != 1) return;
  for (Store& store : section.stores) {
    if (store.scope == Store::Scope::kRow) store.scope = Store::Scope::kElement;
  }
}

// Turns moments into the f64 sums of d and d * d, where d is the distance from one of the row's own
// values. That removes the cancellation, costs no division per element, and lets partial results
// be added.
class MomentsExpander {
 public:
  MomentsExpander(const Kernel& kernel, const Section& source)
      : kernel_(kernel), source_(source), moments_(source.stages.size()) {}

  Section Run() && {
    result_.extents = source_.extents;
    result_.parallel = source_.parallel;
    result_.stages = source_.stages;
    for (Stage& stage : result_.stages) {
      if (stage.combiner == Combiner::kMoments) stage.combiner = Combiner::kSum;
    }
    for (const Instr& instr : source_.body) {
      if (instr.kind == Instr::Kind::kResult &&
          source_.stages[instr.ref].combiner == Combiner::kMoments) {
        if (!moments_[instr.ref]) moments_[instr.ref] = Expand(instr.ref);
        ids_.push_back((*moments_[instr.ref])[instr.result]);
      } else {
        ids_.push_back(Append(Renumber(instr, ids_, /*first_column=*/false)));
      }
    }
    for (size_t i = 0; i < source_.stages.size(); ++i) {
      for (int32_t& operand : result_.stages[i].operands) operand = ids_[operand];
    }
    for (Store store : source_.stores) {
      store.value = ids_[store.value];
      store.index = Renumber(store.index, ids_, false);
      for (Expr& term : store.guard) term = Renumber(term, ids_, false);
      result_.stores.push_back(std::move(store));
    }
    return std::move(result_);
  }

 private:
  Expr Renumber(const Expr& e, const std::vector<int32_t>& ids, bool first_column) const {
    return Substitute(e, [&](const Expr& variable) -> Expr {
      const Var var = variable.var();
      if (var.kind == VarKind::kValue) return Expr::Value(ids[var.index], variable.limit());
      if (first_column && var.kind == VarKind::kAxis && var.index >= source_.parallel) return 0;
      return variable;
    });
  }

  Instr Renumber(Instr instr, const std::vector<int32_t>& ids, bool first_column) const {
    for (int32_t& operand : instr.operands) operand = ids[operand];
    instr.index = Renumber(instr.index, ids, first_column);
    for (Expr& term : instr.guard) term = Renumber(term, ids, first_column);
    return instr;
  }

  int32_t Append(Instr instr) {
    result_.body.push_back(std::move(instr));
    return static_cast<int32_t>(result_.body.size()) - 1;
  }

  int32_t Apply(Op op, std::vector<int32_t> operands, DType dtype = DType::kF64) {
    return Append(
        {.kind = Instr::Kind::kOp, .dtype = dtype, .op = op, .operands = std::move(operands)});
  }

  int32_t Sum(int32_t value) {
    result_.stages.push_back({.operands = {value}});
    return Append({.kind = Instr::Kind::kResult,
                   .dtype = DType::kF64,
                   .ref = static_cast<int32_t>(result_.stages.size()) - 1});
  }

  // The value in the row's first column, unless an in-place store could change what it reads.
  std::optional<int32_t> FirstColumn(int32_t value) {
    const std::vector<Dependence> dependence = AnalyzeDependence(source_);
    const std::vector<int32_t> slice = Slice(source_, {value}, [&](int32_t i) {
      return (dependence[i].axes & source_.inner_axes()) == 0;
    });
    for (int32_t i : slice) {
      const Instr& instr = source_.body[i];
      if (instr.kind == Instr::Kind::kLoad && kernel_.buffers[instr.ref].access != Access::kRead) {
        return std::nullopt;
      }
    }
    std::vector<int32_t> ids = ids_;
    for (int32_t i : slice) {
      Instr copy = Renumber(source_.body[i], ids, /*first_column=*/true);
      if (copy.kind != Instr::Kind::kTest && source_.columns().min() < 1) {
        copy.guard.push_back(source_.columns() - 1);
      }
      ids[i] = Append(std::move(copy));
    }
    return ids[value];
  }

  std::array<int32_t, 2> Expand(int32_t stage) {
    const int32_t operand = source_.stages[stage].operands[0];
    const DType dtype = source_.body[operand].dtype;
    const int32_t x = Apply(Op::kCast, {ids_[operand]});
    const int32_t count = Apply(
        Op::kCast,
        {Append({.kind = Instr::Kind::kIndex, .dtype = DType::kI64, .index = source_.columns()})});
    const std::optional<int32_t> first = FirstColumn(operand);
    const int32_t origin = first ? Apply(Op::kCast, {*first}) : Apply(Op::kDiv, {Sum(x), count});
    const int32_t distance = Apply(Op::kSub, {x, origin});
    const int32_t square = Apply(Op::kMul, {distance, distance});
    const int32_t sum = Sum(distance);
    const int32_t squares = Sum(square);
    const int32_t shift = Apply(Op::kDiv, {sum, count});
    const int32_t zero =
        Append({.dtype = DType::kF64, .literal = Literal::FromDouble(DType::kF64, 0)});
    int32_t m2 = Apply(Op::kMax, {Apply(Op::kSub, {squares, Apply(Op::kMul, {sum, shift})}), zero});
    m2 = Apply(Op::kSelect, {Apply(Op::kEq, {count, zero}, DType::kBool), zero, m2});
    return {Apply(Op::kCast, {Apply(Op::kAdd, {origin, shift})}, dtype),
            Apply(Op::kCast, {m2}, dtype)};
  }

  const Kernel& kernel_;
  const Section& source_;
  Section result_;
  std::vector<int32_t> ids_;  // Where each of the source's instructions went.
  std::vector<std::optional<std::array<int32_t, 2>>> moments_;
};

void SettleAxes(Section& section) {
  const bool reduces =
      std::any_of(section.body.begin(), section.body.end(),
                  [](const Instr& instr) { return instr.kind == Instr::Kind::kResult; }) ||
      std::any_of(section.stores.begin(), section.stores.end(),
                  [](const Store& store) { return store.scope != Store::Scope::kElement; });
  if (section.rank() == (reduces ? section.parallel : 0)) section.extents.emplace_back(1);
  if (!reduces) {
    section.parallel = section.rank();
    section.stages.clear();
  }
}

// Makes one axis of the last two parallel ones.
void MergeLastRowAxes(Section& section) {
  const int last = --section.parallel;
  const Expr length = section.extents[last];
  section.extents.erase(section.extents.begin() + last);
  section.extents[last - 1] = section.extents[last - 1] * length;
  const Expr merged = section.axis(last - 1);
  const auto rewrite = [&](Expr& e) {
    e = Substitute(e, [&](const Expr& variable) {
      const Var var = variable.var();
      if (var.kind != VarKind::kAxis || var.index < last - 1) return variable;
      if (var.index > last) return section.axis(var.index - 1);
      return var.index == last ? Mod(merged, length) : FloorDiv(merged, length);
    });
  };
  for (Instr& instr : section.body) {
    rewrite(instr.index);
    std::for_each(instr.guard.begin(), instr.guard.end(), rewrite);
  }
  for (Store& store : section.stores) {
    rewrite(store.index);
    std::for_each(store.guard.begin(), store.guard.end(), rewrite);
  }
}

// Whether a step should cover several short lines. In a map its accesses become fixed shuffles. In
// a reduction across rows, what divides the merged axis is computed once for each row.
bool MergesLastRowAxes(const Section& section) {
  const int last = section.parallel - 1;
  if (last < 1 || section.stores.empty()) return false;
  const bool reduces = section.parallel < section.rank();
  const Expr& length = section.extents[last];
  const auto is_indirect = [](const Instr& instr) {
    return instr.kind == Instr::Kind::kCheckIndex;
  };
  if (!length.is_constant() || length.constant() < 2 || length.constant() >= (reduces ? 64 : 8) ||
      std::ranges::any_of(section.body, is_indirect)) {
    return false;
  }
  const auto is_dense = [&](const Expr& index) {
    return StrideOf(index, last) == Expr(1) && StrideOf(index, last - 1) == length;
  };
  if (!reduces) return is_dense(section.stores[0].index);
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

Kernel Normalize(Kernel kernel) {
  for (Section& section : kernel.sections) {
    FoldSingleRow(section);
    FoldSingleColumn(section);
    if (std::any_of(section.stages.begin(), section.stages.end(),
                    [](const Stage& stage) { return stage.combiner == Combiner::kMoments; })) {
      section = MomentsExpander(kernel, section).Run();
    }
    SettleAxes(section);
    if (MergesLastRowAxes(section)) MergeLastRowAxes(section);
  }
  return kernel;
}

}  // namespace crossfuse::cpu
