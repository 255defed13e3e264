// Takes a section with a sort apart into two pieces, between which the runtime sorts some rows:
//
//   keys        t0[row, column] = key(x[row, column] / temperature)
//   the sort    t1[row, rank] = the column that has that rank
//   epilogue    y[row, rank] = x[row, t1[row, rank]] / temperature
#pragma once

#include "schedule/contraction/decompose.h"

namespace crossfuse::cpu {

void DecomposeSort(const MachineModel& machine, const Kernel& kernel, int section,
                   Decomposition& out);

}  // namespace crossfuse::cpu
