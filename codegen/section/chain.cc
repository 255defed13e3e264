#include "crossfuse/section/chain.h"

#include <algorithm>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"

namespace crossfuse {
namespace {

// A sum has a value for each feature, though they may all be equal. A log-sum-exp has only one.
enum Need { kNeedsScores = 1, kNeedsRowStage = 2, kNeedsSums = 4, kNeedsFeatures = 8 };

// For each instruction, the kinds of stages whose results it needs.
std::vector<int> FindNeeds(const Section& section) {
  std::vector<int> needs;
  for (const Instr& instr : section.body) {
    int own = 0;
    ForEachInput(instr, [&](int32_t input) { own |= needs[input]; });
    if (instr.kind == Instr::Kind::kResult) {
      const Stage& stage = section.stages[instr.ref];
      own = !stage.is_dot()                        ? kNeedsRowStage
            : !(stage.axes & section.inner_axes()) ? kNeedsScores
            : instr.result == 0                    ? kNeedsSums | kNeedsFeatures
                                                   : kNeedsSums;
    }
    needs.push_back(own);
  }
  return needs;
}

}  // namespace

bool IsChain(const Section& section) {
  return std::ranges::any_of(section.stages, [&](const Stage& stage) {
    return stage.is_dot() && (stage.axes & section.inner_axes());
  });
}

absl::StatusOr<Chain> ReadChain(const Kernel& kernel, const Section& section) {
  const std::vector<Dependence> dependence = AnalyzeDependence(section);
  const std::vector<int> needs = FindNeeds(section);
  const uint64_t inner = section.inner_axes(), local = section.local_axes();
  const auto axes = [&](int32_t id) { return dependence[id].axes; };
  Chain chain;
  bool fits = true;
  uint64_t features = 0, batch = 0;
  for (const Store& store : section.stores) features |= store.axes & local;
  for (const Store& store : section.stores) {
    const bool element = store.scope == Store::Scope::kElement;
    chain.stores_elements |= element;
    int own = needs[store.value];
    if (store.axes & local) own &= ~kNeedsFeatures;
    fits &=
        !store.index.Contains(VarKind::kValue) && store.mode == Store::Mode::kAssign &&
        kernel.buffers[store.buffer].access == Access::kWrite &&
        store.scope != Store::Scope::kColumn &&
        !(own & (element ? kNeedsSums : kNeedsScores | kNeedsFeatures)) &&
        (store.scope != Store::Scope::kAxes || store.axes == (section.parallel_axes() | features));
  }
  for (int i = 0; i < std::ssize(section.stages); ++i) {
    const Stage& stage = section.stages[i];
    if (!stage.is_dot()) {
      chain.whole_rows = true;
      fits &= stage.kind == Stage::Kind::kRow && !(needs[stage.operands[0]] & kNeedsSums);
      continue;
    }
    const bool sums = stage.axes & inner, softmax = stage.kind == Stage::Kind::kSoftmaxDot;
    Chain::Dot dot{i, stage.operands[0], stage.operands[1]};
    if (!softmax && (sums ? needs[dot.of_keys] != 0 : (axes(dot.of_queries) & inner) != 0)) {
      std::swap(dot.of_queries, dot.of_keys);
    }
    if (chain.scores.empty() && chain.sums.empty()) chain.dtype = ResultType(section, stage, 0);
    (sums ? chain.sums : chain.scores).push_back(dot);
    chain.softmax |= softmax;
    batch |= axes(dot.of_keys) & section.parallel_axes();
    fits &= IsFloat(chain.dtype) && chain.dtype == ResultType(section, stage, 0) &&
            needs[dot.of_keys] == 0 && (softmax ? sums : stage.guard.empty());
    if (sums) {
      // Where nothing but the log-sum-exp is stored, the values do not matter.
      fits &= stage.axes == inner && !(needs[dot.of_queries] & kNeedsSums) &&
              !(axes(dot.of_queries) & local) &&
              (features == 0 ? softmax : !(axes(dot.of_keys) & local & ~features));
      for (const Expr& condition : stage.guard) fits &= !(condition.axes() & local);
    } else {
      fits &= needs[dot.of_queries] == 0 && !(axes(dot.of_queries) & inner) &&
              !((axes(dot.of_queries) | axes(dot.of_keys)) & local & ~stage.axes);
    }
  }
  if (!fits || (chain.softmax && (chain.whole_rows || chain.sums.size() > 1))) {
    return absl::UnimplementedError("it has no schedule for this chain of dots");
  }
  chain.batch = ListAxes(batch);
  chain.queries = ListAxes(section.parallel_axes() & ~batch);
  // Lanes run along the last, which had better not be the few heads of a group.
  std::ranges::sort(chain.queries, {},
                    [&](int axis) { return std::pair(section.extents[axis].max(), axis); });
  chain.keys = ListAxes(inner);
  chain.features = ListAxes(features);
  // A range of several axes is several boxes, and a row stage cannot carry on from one to the next.
  chain.whole_rows |= chain.softmax && chain.keys.size() > 1;
  return chain;
}

}  // namespace crossfuse
