#include "crossfuse/device_api/analysis.h"

#include <algorithm>
#include <bit>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/grid.h"

namespace crossfuse {
namespace {

void ForEachValue(const Expr& e, absl::FunctionRef<void(int32_t)> visit) {
  if (!e.Contains(VarKind::kValue)) return;
  Walk(e, [&](const Expr& part) {
    if (part.kind() == Expr::Kind::kVar && part.var().kind == VarKind::kValue) {
      visit(part.var().index);
    }
  });
}

bool IsStrided(const Expr& e) {
  for (uint64_t axes = e.axes(); axes != 0; axes &= axes - 1) {
    if (!StrideOf(e, std::countr_zero(axes))) return false;
  }
  return true;
}

absl::Status CheckSort(const Section& section) {
  const auto is_ranked = [&](const Store& store) {
    return ScopeAxes(section, store) == (section.parallel_axes() | section.local_axes()) &&
           store.mode == Store::Mode::kAssign && !store.index.Contains(VarKind::kValue);
  };
  if (section.stages.size() > 1 || !std::ranges::all_of(section.stores, is_ranked)) {
    return Invalid(
        "a sort has no other stage beside it, and its stores run along its ranks and do not "
        "scatter");
  }
  const Expr first = FirstRank(section);
  if (std::ranges::count(section.body, Instr::Kind::kResult, &Instr::kind) > 1 ||
      first.axes() != 0 || first.Contains(VarKind::kValue)) {
    return Invalid("a sort has one result, whose ranks count along the local axes");
  }
  return absl::OkStatus();
}

}  // namespace

void ForEachInput(const Instr& instr, absl::FunctionRef<void(int32_t)> visit) {
  for (int32_t operand : instr.operands) visit(operand);
  ForEachValue(instr.index, visit);
  for (const Expr& condition : instr.guard) ForEachValue(condition, visit);
}

void ForEachInput(const Store& store, absl::FunctionRef<void(int32_t)> visit) {
  visit(store.value);
  ForEachValue(store.index, visit);
  for (const Expr& condition : store.guard) ForEachValue(condition, visit);
}

std::optional<DType> DotType(DType a, DType b) {
  if (IsFloat(a) && a == b) return ComputeType(a);
  const auto is_byte = [](DType dtype) { return IsInteger(dtype) && ByteSize(dtype) == 1; };
  return is_byte(a) && is_byte(b) ? std::optional(DType::kI32) : std::nullopt;
}

DType ResultType(const Section& section, const Stage& stage, int result) {
  const DType first = section.body[stage.operands.front()].dtype;
  const DType last = section.body[stage.operands.back()].dtype;
  if (stage.kind == Stage::Kind::kDot) return DotType(first, last).value();
  if (stage.kind == Stage::Kind::kSort) return DType::kI64;
  return result == 0 || stage.is_dot() ? first : last;
}

bool HasDot(const Section& section) { return std::ranges::any_of(section.stages, &Stage::is_dot); }

bool HasSort(const Section& section) {
  return std::ranges::count(section.stages, Stage::Kind::kSort, &Stage::kind) > 0;
}

Expr FirstRank(const Section& section) {
  const auto result = std::ranges::find(section.body, Instr::Kind::kResult, &Instr::kind);
  if (result == section.body.end()) return 0;
  return result->index - LinearPosition(section, section.local_axes());
}

std::vector<Dependence> AnalyzeDependence(const Section& section) {
  std::vector<Dependence> all;
  all.reserve(section.body.size());
  for (const Instr& instr : section.body) {
    Dependence own{.axes = instr.index.axes()};
    for (const Expr& condition : instr.guard) own.axes |= condition.axes();
    auto include = [&](int32_t input) {
      own.axes |= all[input].axes;
      own.sweep = std::max(own.sweep, all[input].sweep);
      own.after_column_stage |= all[input].after_column_stage;
      own.after_scan |= all[input].after_scan;
    };
    ForEachInput(instr, include);
    if (instr.kind == Instr::Kind::kResult) {
      const Stage& stage = section.stages[instr.ref];
      for (int32_t operand : stage.operands) include(operand);
      switch (stage.kind) {
        case Stage::Kind::kRow:
          own.axes = section.parallel_axes();
          ++own.sweep;
          break;
        case Stage::Kind::kColumn:
          own.axes = section.inner_axes();
          own.after_column_stage = true;
          break;
        case Stage::Kind::kScan:
          own.axes = section.parallel_axes() | section.inner_axes();
          own.after_scan = true;
          break;
        case Stage::Kind::kSort:
          own.axes = section.parallel_axes() | section.local_axes();
          ++own.sweep;
          break;
        case Stage::Kind::kDot:
        case Stage::Kind::kSoftmaxDot:
          if (instr.result == 1) own.axes = all[stage.operands[0]].axes;
          for (const Expr& condition : stage.guard) own.axes |= condition.axes();
          own.axes &= ~stage.axes;
          own.sweep += (stage.axes & section.inner_axes()) != 0;
          break;
      }
    }
    all.push_back(own);
  }
  return all;
}

absl::Status CheckScopes(const Section& section, absl::Span<const Dependence> dependence) {
  if (HasSort(section)) XF_RETURN_IF_ERROR(CheckSort(section));
  for (const Stage& stage : section.stages) {
    for (int32_t operand : stage.operands) {
      if (dependence[operand].after_column_stage || dependence[operand].after_scan) {
        return Invalid("v", operand, " comes from a scan or column stage and feeds a stage");
      }
      if (!stage.is_dot() && (dependence[operand].axes & section.local_axes())) {
        return Invalid("v", operand, " varies along a local axis, and its stage is no dot");
      }
    }
  }
  for (size_t i = 0; i < section.stores.size(); ++i) {
    const Store& store = section.stores[i];
    Dependence all{.axes = store.index.axes()};
    for (const Expr& condition : store.guard) all.axes |= condition.axes();
    ForEachInput(store, [&](int32_t input) {
      all.axes |= dependence[input].axes;
      all.after_column_stage |= dependence[input].after_column_stage;
      all.after_scan |= dependence[input].after_scan;
    });
    const bool element = store.scope == Store::Scope::kElement;
    const bool column = store.scope == Store::Scope::kColumn;
    const bool line = column || store.scope == Store::Scope::kRow;
    if ((all.axes & ~ScopeAxes(section, store)) || (line && section.inner_axes() == 0) ||
        (!element && all.after_scan)) {
      return Invalid("store ", i, ": it varies along an axis outside its scope");
    }
    if (!column && all.after_column_stage) {
      return Invalid("store ", i, ": only a column store may use a column stage");
    }
  }
  return absl::OkStatus();
}

uint64_t AxesOf(const Expr& index, absl::Span<const Dependence> dependence) {
  uint64_t axes = index.axes();
  ForEachValue(index, [&](int32_t value) { axes |= dependence[value].axes; });
  return axes;
}

std::vector<int32_t> Slice(const Section& section, absl::Span<const int32_t> roots,
                           absl::FunctionRef<bool(int32_t)> known) {
  std::vector<bool> wanted(section.body.size());
  for (int32_t root : roots) wanted[root] = true;
  std::vector<int32_t> slice;
  for (int32_t id = static_cast<int32_t>(wanted.size()) - 1; id >= 0; --id) {
    if (!wanted[id] || known(id)) continue;
    slice.push_back(id);
    ForEachInput(section.body[id], [&](int32_t input) { wanted[input] = true; });
  }
  std::reverse(slice.begin(), slice.end());
  return slice;
}

std::vector<int32_t> Slice(const Section& section, absl::Span<const int32_t> roots) {
  return Slice(section, roots, [](int32_t) { return false; });
}

int BaseCost(const Instr& instr) {
  switch (instr.kind) {
    case Instr::Kind::kConstant:
    case Instr::Kind::kScalar:
    case Instr::Kind::kResult: return 0;
    case Instr::Kind::kOp: return Info(instr.op).cost;
    default: return 1;
  }
}

AccessClass Classify(const Expr& index, const Guard& guard) {
  bool indirect = index.Contains(VarKind::kValue), strided = IsStrided(index);
  for (const Expr& condition : guard) {
    indirect |= condition.Contains(VarKind::kValue);
    strided &= std::popcount(condition.axes()) <= 1 && IsStrided(condition);
  }
  if (indirect) return AccessClass::kIndirect;
  if (!strided) return AccessClass::kGeneral;
  return guard.empty() ? AccessClass::kStrided : AccessClass::kStridedInBox;
}

bool IsCheck(const Instr& instr) {
  return instr.kind == Instr::Kind::kCheckIndex ||
         (instr.kind == Instr::Kind::kOp && CanFault(instr.op, instr.dtype));
}

int32_t CountChecks(const Section& section) {
  return static_cast<int32_t>(std::ranges::count_if(section.body, IsCheck));
}

void NumberChecks(Section& section, int32_t first) {
  for (Instr& instr : section.body) {
    if (IsCheck(instr)) instr.tag = first++;
  }
}

bool CanFault(const Section& section) { return CountChecks(section) > 0; }

int64_t MagnitudeBound(const Section& section, absl::Span<const int64_t> symbols) {
  int64_t bound = 0;
  auto include = [&](const Expr& e) { bound = std::max(bound, MagnitudeBound(e, symbols)); };
  for (const Expr& extent : section.extents) include(extent);
  include(section.rows());
  include(section.columns());
  include(Product(section.extents));
  for (const Instr& instr : section.body) {
    include(instr.index);
    for (const Expr& condition : instr.guard) include(condition);
  }
  for (const Stage& stage : section.stages) std::ranges::for_each(stage.guard, include);
  for (const Store& store : section.stores) {
    include(store.index);
    for (const Expr& condition : store.guard) include(condition);
  }
  return bound;
}

}  // namespace crossfuse
