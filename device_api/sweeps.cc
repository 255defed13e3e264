#include "crossfuse/internal/sweeps.h"

#include <algorithm>

namespace crossfuse {

std::vector<Sweep> AssignSweeps(const Section& section, absl::Span<const Buffer> buffers,
                                absl::Span<const Dependence> dependence, SweepOptions options) {
  std::vector<Sweep> sweeps;
  // The first sweep that can have these values, or one so many later. It is added if it is new.
  const auto earliest = [&](absl::Span<const int32_t> values, int later = 0) -> Sweep& {
    int number = 0;
    for (int32_t value : values) number = std::max(number, dependence[value].sweep);
    sweeps.resize(std::max<size_t>(sweeps.size(), number + later + 1));
    return sweeps[number + later];
  };
  std::vector<int> scans, late_stores;
  for (int i = 0; i < std::ssize(section.stages); ++i) {
    const Stage& stage = section.stages[i];
    switch (stage.kind) {
      case Stage::Kind::kRow: earliest(stage.operands).row_stages.push_back(i); break;
      case Stage::Kind::kColumn:
        if (options.column_stages) earliest(stage.operands).column_stages.push_back(i);
        break;
      case Stage::Kind::kScan:
        if (options.split_rows) earliest(stage.operands).scan_totals.push_back(i);
        earliest(stage.operands, options.split_rows ? 1 : 0);
        scans.push_back(i);
        break;
      case Stage::Kind::kDot:
      case Stage::Kind::kSoftmaxDot:
      case Stage::Kind::kSort: break;
    }
  }
  for (int i = 0; i < std::ssize(section.stores); ++i) {
    if (section.stores[i].scope != Store::Scope::kElement) continue;
    const std::vector<int32_t> inputs = StoreInputs(section, {i});
    const bool waits =
        options.stores_last || buffers[section.stores[i].buffer].access == Access::kReadWrite ||
        std::ranges::any_of(inputs, [&](int32_t input) { return dependence[input].after_scan; });
    Sweep& first = earliest(inputs);
    (waits ? late_stores : first.stores).push_back(i);
  }
  if (!sweeps.empty()) {
    sweeps.back().scans = scans;
    std::ranges::copy(late_stores, std::back_inserter(sweeps.back().stores));
  }
  return sweeps;
}

std::vector<int32_t> StoreInputs(const Section& section, absl::Span<const int> stores) {
  std::vector<int32_t> inputs;
  for (int i : stores) ForEachInput(section.stores[i], [&](int32_t id) { inputs.push_back(id); });
  return inputs;
}

std::vector<int32_t> SweepInputs(const Section& section, const Sweep& sweep) {
  std::vector<int32_t> inputs = StoreInputs(section, sweep.stores);
  for (const std::vector<int>* stages :
       {&sweep.row_stages, &sweep.scan_totals, &sweep.scans, &sweep.column_stages}) {
    for (int i : *stages) std::ranges::copy(section.stages[i].operands, std::back_inserter(inputs));
  }
  return inputs;
}

std::vector<int> CountSweepsUsing(const Section& section, absl::Span<const Sweep> sweeps) {
  std::vector<int> counts(section.body.size());
  for (const Sweep& sweep : sweeps) {
    for (int32_t id : Slice(section, SweepInputs(section, sweep))) ++counts[id];
  }
  return counts;
}

}  // namespace crossfuse
