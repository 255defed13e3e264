// Decides how each phase's grid is cut into tiles, as expressions of the run-time sizes, and writes
// that down for the runtime. A map over [s0, s1] with tiles of 8192 elements gets two steps:
//
//   widen the tile along i1 to 8192          then     widen it along i0 to 8192 // (its size along
//   i1)
#pragma once

#include <string>

#include "schedule/loop_nest.h"
#include "schedule/variant.h"

namespace crossfuse::cpu {

// The bytes of a launch table, whose contractions `table` has already. There is a nest for each
// routine that the calls name.
std::string MakeLaunchTable(const MachineModel& machine, const Kernel& kernel, LaunchTable table,
                            absl::Span<const LoopNest> nests, absl::Span<const RoutineCall> calls);

}  // namespace crossfuse::cpu
