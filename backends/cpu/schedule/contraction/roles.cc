#include "schedule/contraction/roles.h"

#include <algorithm>
#include <bit>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/section/product.h"
#include "schedule/loop_nest.h"

namespace crossfuse::cpu {
namespace {

// The one stride that walks these axes in row-major order.
std::optional<Expr> MergedStride(const Section& section, const Expr& index, const Axes& axes) {
  std::optional<Expr> stride = 0;
  for (size_t i = 0; i < axes.size() && stride; ++i) {
    const std::optional<Expr> inner = StrideOf(index, axes[i]);
    if (i > 0 && (!inner || *stride != *inner * section.extents[axes[i]])) return std::nullopt;
    stride = inner;
  }
  return stride;
}

std::optional<Strides> FindStrides(const Roles& roles, const Expr& index, const Axes& lines,
                                   const Axes& k) {
  const std::optional<Expr> line = MergedStride(*roles.section, index, lines);
  const std::optional<Expr> step = MergedStride(*roles.section, index, k);
  if (!line || !step || index.Contains(VarKind::kValue)) return std::nullopt;
  Strides strides{index - *line * roles.Position(lines) - *step * roles.Position(k), *line, *step};
  for (int axis : roles.batch) {
    strides.batch.push_back(StrideOf(index, axis).value_or(0));
    strides.offset = strides.offset - strides.batch.back() * roles.section->axis(axis);
  }
  return strides.offset.axes() == 0 ? std::optional(strides) : std::nullopt;
}

std::optional<NestedStrides> FindNestedStrides(const Roles& roles, Expr index, const Axes& lines,
                                               const Axes& k) {
  NestedStrides nested;
  for (const auto& [axes, strides] : {std::pair(&lines, &nested.lines), {&k, &nested.steps}}) {
    for (int axis : *axes) {
      strides->push_back(StrideOf(index, axis).value_or(0));
      index = index - strides->back() * roles.section->axis(axis);
    }
  }
  const std::optional<Strides> base = FindStrides(roles, index, {}, {});
  if (!base) return std::nullopt;
  nested.base = *base;
  return nested;
}

std::optional<Strides> FindPanels(const Roles& roles, const Expr& index, const Axes& lines,
                                  const Axes& k) {
  const Expr line = roles.Position(lines), depth = roles.Count(k), count = roles.Count(lines);
  if (!depth.is_constant() || !count.is_constant() || count.constant() % kPanelColumns != 0) {
    return std::nullopt;
  }
  const Expr place = (FloorDiv(line, kPanelColumns) * depth + roles.Position(k)) * kPanelColumns +
                     Mod(line, kPanelColumns);
  std::optional<Strides> strides = FindStrides(roles, index - place, {}, {});
  if (strides) std::tie(strides->line, strides->step) = std::pair(depth, kPanelColumns);
  return strides;
}

void Describe(const Roles& roles, absl::Span<const Dependence> dependence, const Axes& lines,
              const Axes& k, Operand& operand) {
  const Section& section = *roles.section;
  for (int32_t id : Slice(section, {operand.value})) {
    const Instr& instr = section.body[id];
    if (instr.kind != Instr::Kind::kLoad && (dependence[id].axes & section.local_axes())) {
      operand.work += Cost(instr);
    }
  }
  operand.load = MainLoad(section, dependence, operand.value);
  if (!operand.load) return;
  const Expr& index = operand.load->index;
  operand.strides = FindStrides(roles, index, lines, k);
  operand.is_load = operand.load == &section.body[operand.value] && operand.strides &&
                    operand.load->guard.empty();
  if (!operand.strides && operand.load == &section.body[operand.value] &&
      operand.load->guard.empty()) {
    operand.nested = FindNestedStrides(roles, index, lines, k);
    if (operand.load->dtype == DType::kF32) operand.panels = FindPanels(roles, index, lines, k);
  }
  operand.along_k = !k.empty() && StrideOf(index, k.back()) == Expr(1);
  operand.along_lines = !lines.empty() && StrideOf(index, lines.back()) == Expr(1);
  operand.along_some_lines =
      std::ranges::any_of(lines, [&](int axis) { return StrideOf(index, axis) == Expr(1); });
}

// The order in which the summed axes are one run of a load, if there is one.
std::optional<Axes> OrderOfRun(const Section& section, const Instr* load, Axes k, Expr run = 1) {
  if (!load) return std::nullopt;
  for (auto end = k.end(); end != k.begin(); --end) {
    const auto next =
        std::find_if(k.begin(), end, [&](int axis) { return StrideOf(load->index, axis) == run; });
    if (next == end) return std::nullopt;
    run = run * section.extents[*next];
    std::iter_swap(next, end - 1);
  }
  return k;
}

// A sum may take its axes in any order, so the last is one along which vectors can be loaded. For
// two weights in a byte, (group, byte, nibble) becomes (group, nibble, byte). But windows that are
// read in place can be walked in any order, and so take that of the other operand.
Axes OrderSummedAxes(const Section& section, absl::Span<const Dependence> dependence,
                     const Stage& stage) {
  Axes k = ListAxes(stage.axes);
  for (int32_t operand : stage.operands) {
    const Instr& instr = section.body[operand];
    if (instr.kind != Instr::Kind::kLoad || k.size() < 2) continue;
    const std::optional<Axes> run = OrderOfRun(section, &instr, k, kPanelColumns);
    const Axes lines = ListAxes(dependence[operand].axes & section.grid_axes());
    if (run && FindPanels({&section}, instr.index, lines, *run)) return *run;
  }
  for (int side : {0, 1}) {
    const Instr& other = section.body[stage.operands[1 - side]];
    const std::optional<Axes> run =
        OrderOfRun(section, MainLoad(section, dependence, stage.operands[side]), k);
    if (run && other.kind == Instr::Kind::kLoad && other.guard.empty() &&
        !OrderOfRun(section, &other, k) && Classify(other.index, {}) == AccessClass::kStrided) {
      return *run;
    }
  }
  const int last = DenseTermAxis(section, stage);
  if (std::erase(k, last) != 0) k.push_back(last);
  return k;
}

}  // namespace

Expr Roles::Count(const Axes& axes) const {
  Expr count = 1;
  for (int axis : axes) count = count * section->extents[axis];
  return count;
}

Expr Roles::Position(const Axes& axes) const {
  Expr position = 0;
  for (int axis : axes) position = position * section->extents[axis] + section->axis(axis);
  return position;
}

absl::Status CheckIsProduct(const Section& section) {
  bool plain = std::ranges::count(section.stores, Store::Scope::kAxes, &Store::scope) == 0 &&
               (section.local == 0 || HasDot(section)) && DotsAreProducts(section);
  std::optional<DType> type;
  for (const Stage& stage : section.stages) {
    if (!stage.is_dot()) continue;
    plain &= type.value_or(ResultType(section, stage, 0)) == ResultType(section, stage, 0);
    type = ResultType(section, stage, 0);
  }
  return plain ? absl::OkStatus()
               : absl::UnimplementedError(
                     "it has no schedule for local axes but those of plain matrix products of one "
                     "type");
}

const Instr* MainLoad(const Section& section, absl::Span<const Dependence> dependence,
                      int32_t value) {
  const Instr* load = nullptr;
  int most = -1;
  for (int32_t id : Slice(section, {value})) {
    const int count = std::popcount(dependence[id].axes);
    if (section.body[id].kind != Instr::Kind::kLoad || count <= most) continue;
    most = count;
    load = &section.body[id];
  }
  return load;
}

void DescribeOperands(Roles& roles) {
  const std::vector<Dependence> dependence = AnalyzeDependence(*roles.section);
  for (DotRoles& dot : roles.dots) {
    Describe(roles, dependence, roles.m, dot.k, dot.a);
    Describe(roles, dependence, roles.n, dot.k, dot.b);
  }
}

Roles AssignRoles(const Section& section, bool swap) {
  const std::vector<Dependence> dependence = AnalyzeDependence(section);
  const ProductRoles read = ReadProducts(section, swap);
  Roles roles{&section, read.batch, read.m, read.n};
  for (const auto& [stage, a, b] : read.dots) {
    roles.dots.push_back(
        {stage, OrderSummedAxes(section, dependence, section.stages[stage]), {a}, {b}});
  }
  DescribeOperands(roles);
  if (section.stages.size() == 1 && section.stores.size() == 1) {
    const Store& store = section.stores[0];
    if (section.body[store.value].kind == Instr::Kind::kResult && store.guard.empty() &&
        store.mode == Store::Mode::kAssign && store.scope == Store::Scope::kElement) {
      roles.output = FindStrides(roles, store.index, roles.m, roles.n);
    }
    if (roles.output && roles.output->step != 1) roles.output.reset();
  }
  return roles;
}

}  // namespace crossfuse::cpu
