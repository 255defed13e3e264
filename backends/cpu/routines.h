// Sections that differ only in their buffers, as an optimizer's do, share their code.
#pragma once

#include <vector>

#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"
#include "schedule.h"

namespace crossfuse::cpu {

struct Routine {
  Kernel kernel;  // One section, with only the buffers that it uses.
  Schedule schedule;
};

struct RoutineCall {
  int routine = 0;
  std::vector<int> buffers;  // For each of the routine's, its number in the whole kernel.
};

struct Routines {
  std::vector<Routine> distinct;
  std::vector<RoutineCall> calls;  // One for each section.
};

Routines FindRoutines(const Kernel& kernel, absl::Span<const Schedule> schedules);

}  // namespace crossfuse::cpu
