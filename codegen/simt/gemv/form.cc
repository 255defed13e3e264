#include "simt/gemv/form.h"

#include <algorithm>
#include <utility>

#include "crossfuse/internal/section_rewriter.h"
#include "simt/matrix/block_product.h"

namespace crossfuse::simt {
namespace {

// The core gives the nibbles of a byte an axis of their own. Joined to that of the bytes, they
// become the lanes of one vector:
//
//   local i1 < 64, i2 < 2:  w[i1], x[2 i1 + i2]   =>   local i1 < 128:  w[i1 // 2], x[i1]
Section JoinPackedAxis(Section section) {
  constexpr int kMostPacked = 8;
  const int last = section.rank() - 1;
  if (section.local < 2) return section;
  const Expr packed = section.extents[last];
  const auto is_packed = [&](const Instr& instr) {
    return instr.kind == Instr::Kind::kLoad && IsInteger(instr.dtype) &&
           instr.index.axes() >> (last - 1) == 1;
  };
  if (!packed.is_constant() || packed.constant() > kMostPacked ||
      !std::has_single_bit<uint64_t>(packed.constant()) ||
      std::ranges::none_of(section.body, is_packed)) {
    return section;
  }
  Section grid = {
      .extents = section.extents, .parallel = section.parallel, .local = section.local - 1};
  grid.extents.pop_back();
  grid.extents.back() = grid.extents.back() * packed;
  std::vector<Expr> positions;
  for (int axis = 0; axis < last; ++axis) positions.push_back(grid.axis(axis));
  positions.push_back(Mod(positions.back(), packed));
  positions[last - 1] = FloorDiv(positions[last - 1], packed);
  Regrid(section, grid, positions);
  return section;
}

std::vector<int> StagesUnder(const Section& section, absl::Span<const int32_t> values) {
  std::vector<int> stages;
  for (int32_t id : Slice(section, values)) {
    if (section.body[id].kind == Instr::Kind::kResult) stages.push_back(section.body[id].ref);
  }
  return stages;
}

}  // namespace

std::optional<GemvForm> GemvForm::Read(const SectionFacts& original, bool swap) {
  const Section& given = original.section();
  const auto is_plain = [&](const Stage& stage) {
    return stage.kind == Stage::Kind::kDot && stage.axes == given.local_axes() &&
           stage.guard.empty() &&
           ResultType(given, stage, 0) == ResultType(given, given.stages[0], 0);
  };
  if (given.stages.empty() || given.local == 0 || given.inner_axes() != 0 ||
      !std::ranges::all_of(given.stages, is_plain) ||
      original.Stores(Store::Scope::kElement).size() != given.stores.size()) {
    return std::nullopt;
  }
  GemvForm form = {SectionFacts(original.kernel(), JoinPackedAxis(given))};
  const Section& section = form.facts.section();
  const auto axes = [&](int32_t id) {
    return form.facts.dependence(id).axes & section.grid_axes();
  };
  std::vector<bool> feeds(section.stages.size());
  for (int i = 0; i < section.stages.size(); ++i) {
    for (int stage : StagesUnder(section, section.stages[i].operands)) {
      if (stage >= i) return std::nullopt;
      feeds[stage] = true;
    }
  }
  uint64_t tokens = 0, rows = 0;
  for (int i = 0; i < section.stages.size(); ++i) {
    Dot dot = {i, section.stages[i].operands[0], section.stages[i].operands[1]};
    if (feeds[i]) {
      form.statistics.push_back(dot);
      continue;
    }
    const bool first = form.products.empty();
    if (first ? swap : (axes(dot.input) & rows) || (axes(dot.weight) & tokens)) {
      std::swap(dot.input, dot.weight);
    }
    if (first) {
      tokens = axes(dot.input) & ~axes(dot.weight);
      rows = axes(dot.weight) & ~axes(dot.input);
    }
    if ((axes(dot.input) & rows) || (axes(dot.weight) & tokens) ||
        !StagesUnder(section, {dot.weight}).empty()) {
      return std::nullopt;
    }
    form.products.push_back(dot);
  }
  for (const Dot& dot : form.statistics) {
    if ((axes(dot.input) | axes(dot.weight)) & rows) return std::nullopt;
  }
  form.batch = ListAxes(section.grid_axes() & ~tokens & ~rows);
  form.tokens = ListAxes(tokens);
  form.rows = ListAxes(rows);
  form.terms = ListAxes(section.local_axes());
  form.dtype = ResultType(section, section.stages[0], 0);
  return form;
}

std::vector<VectorUse> GemvForm::Uses(const Gemv& schedule) const {
  VectorUse inputs = {.axis = Last(terms), .lanes = schedule.run};
  VectorUse weights =
      schedule.across ? VectorUse{.axis = Last(rows), .lanes = schedule.rows} : inputs;
  for (const Dot& dot : statistics)
    inputs.values.insert(inputs.values.end(), {dot.input, dot.weight});
  for (const Dot& dot : products) {
    inputs.values.push_back(dot.input);
    weights.values.push_back(dot.weight);
  }
  return {weights, inputs};
}

// A unit of 32 bits or more would gain nothing where memory is the bound.
const MatrixUnit* GemvForm::FindUnit(absl::Span<const MatrixUnit> units) const {
  const MatrixUnit* unit = nullptr;
  for (const Dot& dot : products) {
    const std::vector<Instr>& body = facts.section().body;
    const MatrixUnit* own =
        simt::FindUnit(units, body[dot.weight].dtype, body[dot.input].dtype, {});
    if (own == nullptr || ByteSize(own->a_type) >= 4 || (unit != nullptr && own != unit))
      return nullptr;
    unit = own;
  }
  return unit != nullptr && CanReorderTerms(*unit) ? unit : nullptr;
}

int ShortestRun(const MatrixUnit& unit) {
  return std::max(OwnTerms(unit), kMaxAccessBytes / ByteSize(unit.a_type));
}

}  // namespace crossfuse::simt
