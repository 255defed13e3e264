#include "tile/products.h"

#include <algorithm>
#include <utility>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/section/product.h"
#include "tile/library.h"

namespace crossfuse::tile {
namespace {

using Axes = std::vector<int>;

Axes Join(std::initializer_list<Axes> parts) {
  Axes all;
  for (const Axes& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

const MatrixUnit* FindUnit(const Section& section, const Stage& dot, const MachineModel& machine) {
  for (const MatrixUnit& unit : machine.matrix.units) {
    const auto suits = [&](int32_t id) { return section.body[id].dtype == unit.operands; };
    if (std::ranges::all_of(dot.operands, suits)) return &unit;
  }
  return nullptr;
}

// How far an index moves along the last of these axes. With none it does not move.
std::optional<Expr> LastStride(const Expr& index, const Axes& axes) {
  return axes.empty() ? Expr(0) : StrideOf(index, axes.back());
}

// The last of these axes that an index walks as one.
Axes RunOf(const Section& section, const Expr& index, const Axes& axes) {
  std::optional<Expr> next = LastStride(index, axes);
  auto first = axes.end();
  for (; next && first != axes.begin() && StrideOf(index, first[-1]) == next; --first) {
    next = *next * section.extents[first[-1]];
  }
  return {first, axes.end()};
}

// Whether an access is to a matrix with dense lines, in pieces that are worth a tile.
bool IsMatrix(const Section& section, const Expr& index, const Axes& lines, const Axes& lanes) {
  const auto is_long = [&](const Axes& axes) {
    const Axes run = RunOf(section, index, axes);
    return run == axes || CountPositions(section, MaskOf(run)).max() >= MachineModel::kShortestSide;
  };
  return !index.Contains(VarKind::kValue) && LastStride(index, lanes) == Expr(1) &&
         is_long(lines) && is_long(lanes);
}

bool NeedsStage(const Section& section, absl::Span<const int32_t> values, bool or_dot) {
  return std::ranges::any_of(Slice(section, values), [&](int32_t id) {
    const Instr& instr = section.body[id];
    return instr.kind == Instr::Kind::kResult && (or_dot || !section.stages[instr.ref].is_dot());
  });
}

}  // namespace

absl::Status CheckProducts(const Section& section, const Context& context) {
  for (int i = 0; i < std::ssize(section.stages); ++i) {
    const Stage& dot = section.stages[i];
    if (!dot.is_dot()) continue;
    if (dot.kind != Stage::Kind::kDot || !dot.guard.empty() ||
        NeedsStage(section, dot.operands, /*or_dot=*/true)) {
      return absl::UnimplementedError(
          "a matrix core takes no dot that has a guard or needs a stage");
    }
    if (FindUnit(section, dot, context.machine) == nullptr) {
      return absl::UnimplementedError(
          absl::StrCat("no matrix unit multiplies ", Name(section.body[dot.operands[0]].dtype),
                       " by ", Name(section.body[dot.operands[1]].dtype)));
    }
    const MatrixProduct product(section, i, context);
    for (const int side : {0, 1}) {
      if (!product.operand(side).packed || !product.operand(1 - side).lines.empty()) continue;
      return absl::UnimplementedError("an operand would be packed, and then used only once");
    }
  }
  // Each of these becomes a map of its own.
  for (const Store& store : section.stores) {
    std::vector<int32_t> inputs;
    ForEachInput(store, [&](int32_t id) { inputs.push_back(id); });
    if (store.scope == Store::Scope::kAxes &&
        (context.buffers[store.buffer].access != Access::kWrite ||
         NeedsStage(section, inputs, /*or_dot=*/false))) {
      return absl::UnimplementedError(
          "a store along its own axes is in place or needs a reduction");
    }
  }
  return absl::OkStatus();
}

MatrixProduct::MatrixProduct(const Section& section, int stage, const Context& context)
    : section_(section), unit_(FindUnit(section, section.stages[stage], context.machine)) {
  const Stage& dot = section.stages[stage];
  const std::vector<Dependence> dependence = AnalyzeDependence(section);
  const uint64_t of_a = dependence[dot.operands[0]].axes & ~dot.axes;
  const uint64_t of_b = dependence[dot.operands[1]].axes & ~dot.axes;
  batch_ = ListAxes(of_a & of_b);
  terms_ = ListAxes(dot.axes);
  std::erase_if(terms_, [&](int axis) { return section.extents[axis] == 1; });
  operands_[0] = {dot.operands[0], ListAxes(of_a & ~of_b)};
  operands_[1] = {dot.operands[1], ListAxes(of_b & ~of_a)};

  // The sums are dense along b's lines, so those should be what the stores are dense along.
  const auto density = [&](const Operand& operand) {
    const auto is_dense = [&](const Store& store) {
      return LastStride(store.index, operand.lines) == Expr(1);
    };
    return std::pair(std::ranges::count_if(section.stores, is_dense), MaskOf(operand.lines));
  };
  if (density(operands_[0]) > density(operands_[1])) std::swap(operands_[0], operands_[1]);
  for (Operand& operand : operands_) {
    if (!IsReadInPlace(operand)) operand.packed = ChoosePacking(operand);
  }
  for (int32_t id = 0; id < std::ssize(section.body) && section.stages.size() == 1; ++id) {
    const Instr& instr = section.body[id];
    if (instr.kind != Instr::Kind::kResult || section.stores.size() != 1 ||
        ScopeAxes(section, section.stores[0]) != (of_a | of_b)) {
      continue;
    }
    direct_store_ = FindDirectStore(id, context);
  }
}

bool MatrixProduct::IsReadInPlace(const Operand& operand) const {
  const Instr& load = section_.body[operand.value];
  return load.kind == Instr::Kind::kLoad && load.guard.empty() &&
         (IsMatrix(section_, load.index, operand.lines, terms_) ||
          IsMatrix(section_, load.index, terms_, operand.lines));
}

// The copy is dense along the side that its loads are, so that packing transposes nothing.
Axes MatrixProduct::ChoosePacking(const Operand& operand) const {
  const auto is_dense = [&](const Axes& side) {
    return !side.empty() && section_.extents[side.back()].max() >= kShortestVector &&
           std::ranges::any_of(Slice(section_, {operand.value}), [&](int32_t id) {
             const Instr& instr = section_.body[id];
             return instr.kind == Instr::Kind::kLoad && LastStride(instr.index, side) == Expr(1);
           });
  };
  return is_dense(operand.lines) && !is_dense(terms_) ? Join({batch_, terms_, operand.lines})
                                                      : Join({batch_, operand.lines, terms_});
}

const Store* MatrixProduct::FindDirectStore(int32_t result, const Context& context) const {
  const Store& store = section_.stores[0];
  const Instr& value = section_.body[store.value];
  const bool is_result =
      store.value == result ||
      (value.kind == Instr::Kind::kOp && value.op == Op::kCast && value.operands[0] == result);
  const bool fits = is_result && store.guard.empty() &&
                    context.buffers[store.buffer].access == Access::kWrite &&
                    context.dialect.library().parameters.contains(
                        StoreSumsFunction(section_.body[result].dtype, value.dtype)) &&
                    IsMatrix(section_, store.index, operands_[0].lines, operands_[1].lines);
  return fits ? &store : nullptr;
}

Axes MatrixProduct::SumAxes() const {
  return Join({batch_, operands_[0].lines, operands_[1].lines});
}

// The last axes of a role that are one in every matrix. A matrix in the workspace has all as one.
Axes MatrixProduct::Run(const Axes& axes) const {
  Axes run = axes;
  for (const Operand& operand : operands_) {
    if (!operand.packed) run = RunOf(section_, section_.body[operand.value].index, run);
  }
  return direct_store_ ? RunOf(section_, direct_store_->index, run) : run;
}

MatrixNest MatrixProduct::Nest() const {
  const uint64_t rows = MaskOf(Run(operands_[0].lines)), columns = MaskOf(Run(operands_[1].lines));
  const uint64_t terms = MaskOf(Run(terms_));
  MatrixNest nest{.unit = *unit_,
                  .grid = {.extents = section_.extents},
                  .matrix_axes = MaskOf(SumAxes()) & ~rows & ~columns,
                  .term_axes = MaskOf(terms_) & ~terms,
                  .rows = CountPositions(section_, rows),
                  .columns = CountPositions(section_, columns),
                  .terms = CountPositions(section_, terms)};
  for (const int side : {0, 1}) {
    const Instr& load = section_.body[operands_[side].value];
    if (!operands_[side].packed) Place(nest, side, load.ref, load.dtype, load.index);
  }
  return nest;
}

void MatrixProduct::Place(MatrixNest& nest, int matrix, int buffer, DType dtype,
                          const Expr& index) const {
  const Axes& rows = matrix == 1 ? terms_ : operands_[0].lines;
  const Axes& columns = matrix == 0 ? terms_ : operands_[1].lines;
  nest.matrices[matrix] = {
      buffer, dtype, index, {LastStride(index, rows).value(), LastStride(index, columns).value()}};
}

Expr PositionAlong(const Section& section, const Axes& axes) {
  Expr position = 0;
  for (const int axis : axes) position = position * section.extents[axis] + section.axis(axis);
  return position;
}

uint64_t MaskOf(const Axes& axes) {
  uint64_t mask = 0;
  for (const int axis : axes) mask |= AxisBit(axis);
  return mask;
}

SectionRewriter MapOver(const Section& from, Section& to, const Axes& axes) {
  std::vector<Expr> positions(from.rank(), 0);
  for (const int axis : axes) {
    to.extents.push_back(from.extents[axis]);
    positions[axis] = to.axis(to.parallel++);
  }
  return SectionRewriter(from, to, std::move(positions));
}

}  // namespace crossfuse::tile
