#include "compiler/schedule/schedule.h"

namespace crossfuse {

std::vector<int> LastUses(const Plan& plan) {
  const int end = static_cast<int>(plan.steps.size());
  std::vector<int> last(plan.slots.size());
  for (int i = 0; i < end; ++i) {
    ForEachSlot(plan, plan.steps[i], [&](int slot, bool) { last[slot] = i; });
  }
  for (int slot : plan.outputs) last[slot] = end;
  for (int input = 0; input < plan.inputs; ++input) {
    if (plan.updated[input]) last[input] = end;
  }
  return last;
}

void InsertFrees(Plan& plan) {
  const std::vector<int> last = LastUses(plan);
  const int end = static_cast<int>(plan.steps.size());
  std::vector<std::vector<int>> frees(end);
  for (int slot = 0; slot < std::ssize(last); ++slot) {
    // The caller lets go of its inputs when the run ends, so the last step need not free them.
    if (last[slot] + (slot < plan.inputs) < end) frees[last[slot]].push_back(slot);
  }
  const std::vector<Step> old = std::exchange(plan.steps, {});
  for (int i = 0; i < end; ++i) {
    plan.steps.push_back(old[i]);
    for (int slot : frees[i]) plan.steps.push_back(step::Free{slot});
  }
}

}  // namespace crossfuse
