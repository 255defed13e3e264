// Takes a chain apart into products and pieces, which a task runs on its tiles:
//
//   scores      tile0[key, query] = k q           a product for each dot
//   sweeps      tile0 = exp(tile0 - max)          sweeps.h
//   sums        tile1[feature, query] = v tile0   a product for each dot
//   epilogue    y = tile1 / sum
//
// A softmax_dot meets its keys a segment at a time. Each segment gives a maximum, a sum of weights
// and a weighted sum, and merging those in order gives what the whole row would.
#pragma once

#include "schedule/attention/schedule.h"
#include "schedule/contraction/decompose.h"

namespace crossfuse::cpu {

void DecomposeChain(const MachineModel& machine, const Kernel& kernel, int section,
                    const AttentionSchedule& schedule, Decomposition& out);

}  // namespace crossfuse::cpu
