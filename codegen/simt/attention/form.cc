#include "simt/attention/form.h"

#include <algorithm>
#include <utility>

#include "simt/matrix/block_product.h"

namespace crossfuse::simt {
namespace {

using Operand = AttentionForm::Operand;

bool LoadTheSame(const Section& section, const Operand& a, const Operand& b) {
  const Instr &x = section.body[a.value], &y = section.body[b.value];
  if (x.kind != Instr::Kind::kLoad || y.kind != Instr::Kind::kLoad || x.ref != y.ref ||
      !x.guard.empty() || !y.guard.empty() || a.columns.size() != 1 || b.columns.size() != 1 ||
      section.extents[a.columns[0]] != section.extents[b.columns[0]] ||
      x.index.Contains(VarKind::kValue)) {
    return false;
  }
  return x.index == Substitute(y.index, [&](const Expr& variable) {
           return variable == section.axis(b.columns[0]) ? section.axis(a.columns[0]) : variable;
         });
}

}  // namespace

std::optional<AttentionForm> AttentionForm::Read(const SectionFacts& original) {
  const Section& given = original.section();
  if (!HasDot(given) || given.inner_axes() == 0 || !ReadChain(original.kernel(), given).ok())
    return std::nullopt;
  Section masked = given;
  std::optional<Mask> mask = FindMask(masked);
  const bool online_softmax = masked.columns().min() > 0;
  AttentionForm form = {
      SectionFacts(original.kernel(), std::move(masked), online_softmax), {}, std::move(mask)};
  const Section& section = form.facts.section();
  absl::StatusOr<Chain> read = ReadChain(original.kernel(), section);
  if (!read.ok()) return std::nullopt;
  Chain& chain = form.chain = *std::move(read);

  // Grouped heads are neighbours, so that a tile spans few queries and a mask removes more of it.
  uint64_t guarded = 0;
  for (const Expr& condition : form.guard()) guarded |= condition.axes();
  std::ranges::sort(chain.queries, std::greater(), [&](int axis) {
    return std::tuple((guarded & AxisBit(axis)) != 0, section.extents[axis].max(), axis);
  });

  for (const Chain::Dot& dot : chain.scores) {
    // Products of 16-bit floats are exact in f32, so it is the same whether they are widened first.
    int32_t queries = BeforeWidening(section, dot.of_queries),
            keys = BeforeWidening(section, dot.of_keys);
    if (section.body[queries].dtype != section.body[keys].dtype) {
      std::tie(queries, keys) = std::pair(dot.of_queries, dot.of_keys);
    }
    const Axes terms = ListAxes(section.stages[dot.stage].axes);
    form.operands.push_back({queries, chain.queries, terms, /*of_keys=*/false});
    form.operands.push_back({keys, chain.keys, terms});
  }
  for (const Chain::Dot& dot : chain.features.empty() ? std::vector<Chain::Dot>() : chain.sums) {
    Operand values = {dot.of_keys, chain.keys, chain.features, /*of_keys=*/true, /*of_sum=*/true};
    for (int i = 1; i < form.ValuesOf(0); i += 2) {
      if (LoadTheSame(section, form.operands[i], values)) values.same_as = i;
    }
    form.operands.push_back(values);
  }
  return form;
}

bool AttentionForm::HasDiagonal() const {
  const int query = chain.queries.empty() ? -1 : chain.queries[0];
  return chain.keys.size() == 1 && std::ranges::all_of(guard(), [&](const Expr& condition) {
           return StrideOf(condition, chain.keys[0]) && (query < 0 || StrideOf(condition, query)) &&
                  !(condition.axes() & MaskOf(chain.queries) & ~AxisBit(query));
         });
}

std::vector<int32_t> AttentionForm::ScoreValues() const {
  const Section& section = facts.section();
  std::vector<int32_t> values = StoreInputs(section, facts.Stores(Store::Scope::kElement));
  for (int stage : facts.Stages(Stage::Kind::kRow)) {
    values.insert(values.end(), section.stages[stage].operands.begin(),
                  section.stages[stage].operands.end());
  }
  for (const Chain::Dot& dot : chain.sums) values.push_back(dot.of_queries);
  return values;
}

std::vector<int> AttentionForm::FeatureStores() const {
  return chain.features.empty() ? std::vector<int>() : facts.Stores(Store::Scope::kAxes);
}

std::vector<int> AttentionForm::RowStores() const {
  std::vector<int> stores = facts.Stores(Store::Scope::kRow);
  if (!chain.features.empty()) return stores;
  for (int store : facts.Stores(Store::Scope::kAxes)) stores.push_back(store);
  return stores;
}

std::vector<VectorUse> AttentionForm::Uses(const Attention& schedule) const {
  std::vector<VectorUse> uses = {
      {ScoreValues(), facts.Stores(Store::Scope::kElement), Last(chain.keys), schedule.lanes},
      {{}, FeatureStores(), Last(chain.features), schedule.feature_lanes}};
  for (int i = 0; i < operands.size(); ++i) {
    const Operand& operand = operands[i];
    uses.push_back({{operand.value},
                    {},
                    Last(schedule.IsTransposed(i) ? operand.lines : operand.columns),
                    schedule.operand_lanes[i]});
  }
  return uses;
}

AttentionForm::Units AttentionForm::FindUnits(absl::Span<const MatrixUnit> units) const {
  const auto find = [&](bool of_sums) -> const MatrixUnit* {
    const MatrixUnit* unit = nullptr;
    for (const Operand& operand : operands) {
      if (operand.of_sum != of_sums) continue;
      const DType dtype = facts.section().body[operand.value].dtype;
      const MatrixUnit* own = FindUnit(units, dtype, dtype, facts.kernel().numerics);
      if (own == nullptr || (unit != nullptr && own != unit)) return nullptr;
      unit = own;
    }
    return unit;
  };
  // Where there is only one product, the other's tile is laid out to suit it.
  const Units found = {find(chain.scores.empty()), find(CountSums() > 0)};
  // A thread rescales its sums by the scores that it has itself.
  const bool mixed = (found.scores == nullptr) != (found.sums == nullptr);
  return mixed && !HasRowsOfFmas(*found.either()) ? Units() : found;
}

AttentionMemory::AttentionMemory(const AttentionForm& form, const Attention& schedule,
                                 absl::Span<const MatrixUnit> units) {
  const auto [scores_unit, sums_unit] = form.FindUnits(units);
  const auto place = [&](Tile& tile) { tile.start = std::exchange(bytes, bytes + tile.bytes()); };
  for (int i = 0; i < form.operands.size(); ++i) {
    const Operand& operand = form.operands[i];
    const MatrixUnit* unit = operand.of_sum ? sums_unit : scores_unit;
    const unsigned columns = operand.of_sum ? schedule.features : schedule.depths[i / 2];
    operands.push_back({unit != nullptr ? unit->a_type : form.chain.dtype,
                        {operand.of_keys ? schedule.keys : schedule.queries,
                         static_cast<int>(std::bit_ceil(columns))}});
    if (!operand.of_keys) place(operands.back());
  }
  const int first_stage = bytes;
  for (int i = 0; i < operands.size(); ++i) {
    const int same = form.operands[i].same_as;
    if (same >= 0 && schedule.slices == 1 && operands[same].dtype == operands[i].dtype &&
        operands[same].size == operands[i].size &&
        schedule.IsTransposed(same) == schedule.IsTransposed(i)) {
      operands[i].start = operands[same].start;
    } else if (form.operands[i].of_keys) {
      place(operands[i]);
    }
  }
  stage_bytes = bytes - first_stage;
  bytes += (schedule.stages - 1) * stage_bytes;

  // A unit's sums may lie just as its next operand must.
  bool stay = scores_unit != nullptr && sums_unit != nullptr &&
              scores_unit->sums.threads == sums_unit->a.threads;
  int end = 0;
  for (int i = 0; i < form.CountSums(); ++i) {
    if (!stay)
      place(weights.emplace_back(
          Tile{operands[form.ValuesOf(i)].dtype, {schedule.queries, schedule.keys}}));
    sums.push_back(
        {form.chain.dtype, {schedule.queries * schedule.key_warps, schedule.chunk()}, end});
    end += sums.back().bytes();
  }
  bytes = std::max(bytes, end);
}

}  // namespace crossfuse::simt
