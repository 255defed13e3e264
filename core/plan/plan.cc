#include "plan/plan.h"

#include "crossfuse/device_api/match.h"

namespace crossfuse {

bool Launch::Writes(int buffer) const {
  return kernel() ? kernel()->description.buffers[buffer].access != Access::kRead : buffer == 2;
}

void ForEachSlot(const Plan& plan, const Step& step, absl::FunctionRef<void(int, bool)> visit) {
  auto derive = [&](int slot, int from, bool defines) {
    visit(from, false);
    visit(slot, defines);
  };
  Match(
      step, [&](step::Allocate s) { visit(s.slot, true); },
      [&](step::Reuse s) { derive(s.slot, s.input, true); },
      [&](step::View s) { derive(s.slot, s.base, true); },
      [&](step::Upload s) { derive(s.slot, s.source, true); },
      [&](step::Download s) { derive(s.slot, s.source, false); },
      [&](step::Launch s) {
        for (int slot : plan.launches[s.index].buffers) visit(slot, false);
      },
      [&](step::Call s) {
        for (int slot : plan.calls[s.index].operands) visit(slot, false);
        for (int slot : plan.calls[s.index].results) {
          if (slot >= 0) visit(slot, true);
        }
      },
      [](step::Free) {});
}

}  // namespace crossfuse
