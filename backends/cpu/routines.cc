#include "routines.h"

#include <algorithm>
#include <string>
#include <utility>

namespace crossfuse::cpu {

Routines FindRoutines(const Kernel& kernel, absl::Span<const Schedule> schedules) {
  Routines routines;
  std::vector<std::pair<std::string, Schedule>> keys;
  for (size_t i = 0; i < schedules.size(); ++i) {
    Kernel own{kernel.symbols, {}, kernel.scalars, {kernel.sections[i]}, kernel.numerics};
    RoutineCall& call = routines.calls.emplace_back();
    const auto renumber = [&](int32_t& buffer) {
      const int32_t number = std::ranges::find(call.buffers, buffer) - call.buffers.begin();
      if (number == std::ssize(call.buffers)) {
        call.buffers.push_back(buffer);
        own.buffers.push_back(kernel.buffers[buffer]);
      }
      buffer = number;
    };
    for (Instr& instr : own.sections[0].body) {
      if (instr.kind == Instr::Kind::kLoad) renumber(instr.ref);
    }
    for (Store& store : own.sections[0].stores) renumber(store.buffer);
    std::pair key(Serialize(own), schedules[i]);
    call.routine = std::ranges::find(keys, key) - keys.begin();
    if (call.routine < std::ssize(keys)) continue;
    keys.push_back(std::move(key));
    routines.distinct.push_back({std::move(own), schedules[i]});
  }
  return routines;
}

}  // namespace crossfuse::cpu
