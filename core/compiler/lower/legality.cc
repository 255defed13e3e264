#include "compiler/lower/legality.h"

#include <algorithm>

#include "crossfuse/device_api/analysis.h"

namespace crossfuse {

using Kind = Instr::Kind;

absl::Status CheckInPlace(const Dag& dag, const Lowered& lowered) {
  const Section& section = lowered.section;
  for (const Store& store : section.stores) {
    if (lowered.buffers[store.buffer].access != Access::kReadWrite) continue;
    if (!dag[lowered.owners[store.buffer]].is<ir::Input>()) {
      return absl::FailedPreconditionError("one reads the memory that the other writes");
    }
    auto reads_it = [&](int32_t id) {
      return section.body[id].kind == Kind::kLoad && section.body[id].ref == store.buffer;
    };
    bool safe = store.guard.empty();  // Otherwise it is a scatter, whose positions may repeat.
    for (int32_t id = 0; id < std::ssize(section.body); ++id) {
      safe &= !reads_it(id) || section.body[id].index == store.index;
    }
    if (store.scope != Store::Scope::kElement) {
      std::vector<int32_t> others;
      for (const Stage& stage : section.stages) {
        others.insert(others.end(), stage.operands.begin(), stage.operands.end());
      }
      for (const Store& other : section.stores) {
        if (other.scope != store.scope) others.push_back(other.value);
      }
      safe &= std::ranges::none_of(Slice(section, others), reads_it);
    }
    if (!safe)
      return absl::FailedPreconditionError("an input would be overwritten before it is read");
  }
  return absl::OkStatus();
}

absl::Status CheckChain(const Lowered& lowered) {
  const Section& section = lowered.section;
  const std::vector<Dependence> dependence = AnalyzeDependence(section);
  const uint64_t inner = section.inner_axes();
  const auto needs_sums = [&](int32_t value) {
    return std::ranges::any_of(Slice(section, {value}), [&](int32_t id) {
      const Instr& instr = section.body[id];
      return instr.kind == Kind::kResult && (section.stages[instr.ref].axes & inner);
    });
  };
  int softmaxes = 0, over_keys = 0;
  bool fits = true;
  for (const Stage& stage : section.stages) {
    softmaxes += stage.kind == Stage::Kind::kSoftmaxDot;
    if (stage.is_dot() && !(stage.axes & inner)) {
      fits &= !(dependence[stage.operands[0]].axes & inner) ||
              !(dependence[stage.operands[1]].axes & inner);
    } else {
      ++over_keys;
      fits &= (stage.is_dot() || stage.kind == Stage::Kind::kRow) &&
              std::ranges::none_of(stage.operands, needs_sums);
    }
  }
  for (const Store& store : section.stores) {
    fits &= lowered.buffers[store.buffer].access == Access::kWrite &&
            store.scope != Store::Scope::kColumn &&
            (store.scope != Store::Scope::kElement || !needs_sums(store.value));
  }
  if (fits && (softmaxes == 0 || over_keys == 1)) return absl::OkStatus();
  return absl::FailedPreconditionError("it does not fit between the products of attention");
}

}  // namespace crossfuse
