#include "compiler/schedule/schedule.h"
#include "crossfuse/device_api/match.h"

namespace crossfuse {

void Offload(Plan& plan) {
  // For each visible slot: its copy on the device, whether that is newer than the host's, whether
  // the slot began with no contents, and the slot whose memory it is a view of.
  struct State {
    int copy = -1;
    bool stale = false, blank = false;
    int base = -1;
  };
  std::vector<State> states(plan.slots.size());
  const auto on_device = [&](int slot, bool written) {
    State& state = states[slot];
    state.stale |= written;
    if (state.copy >= 0) return state.copy;
    state.copy = static_cast<int>(plan.slots.size());
    plan.slots.push_back({plan.slots[slot].layout});
    plan.steps.push_back(state.blank ? Step(step::Allocate{state.copy})
                                     : step::Upload{state.copy, slot});
    return state.copy;
  };
  const auto owner = [&](int slot) { return states[slot].base >= 0 ? states[slot].base : slot; };
  const auto to_host = [&](int slot) {
    if (std::exchange(states[slot].stale, false))
      plan.steps.push_back(step::Download{slot, states[slot].copy});
  };
  for (const Step& step : std::exchange(plan.steps, {})) {
    Match(
        step, [&](step::Allocate s) { states[s.slot].blank = true; },
        [&](step::View s) { states[s.slot].base = s.base; },
        [&](step::Launch s) {
          Launch& launch = plan.launches[s.index];
          for (int i = 0; i < std::ssize(launch.buffers); ++i) {
            int& slot = launch.buffers[i];
            if (plan.slots[slot].visible) slot = on_device(slot, launch.Writes(i));
          }
        },
        [&](step::Call s) {
          for (int slot : plan.calls[s.index].operands) to_host(owner(slot));
        },
        [](auto) {});
    plan.steps.push_back(step);
  }
  // The inputs go last, so that a failure before then leaves them as they were.
  for (int slot : plan.outputs) {
    if (owner(slot) >= plan.inputs) to_host(owner(slot));
  }
  for (int input = 0; input < plan.inputs; ++input) to_host(input);
  plan.offloaded = true;
}

}  // namespace crossfuse
