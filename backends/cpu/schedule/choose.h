// Chooses schedules by listing the legal ones and estimating the time of each.
#pragma once

#include <vector>

#include "schedule/contraction/decompose.h"
#include "schedule/machine_model.h"
#include "schedule/schedule.h"

namespace crossfuse::cpu {

// The best schedule for a normalized section at these sizes. With `alternatives`, others follow it
// that could be faster where the estimates are wrong.
std::vector<Schedule> RankSchedules(const MachineModel& machine, const Part& part,
                                    absl::Span<const int64_t> symbols, bool alternatives);

}  // namespace crossfuse::cpu
