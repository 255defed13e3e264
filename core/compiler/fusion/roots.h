// The values that fusion starts from.
//
// A root is a value that would be stored if nothing were fused. Every other node is computed
// inside each root that uses it, which needs no search: it is used at one index of one root, or it
// costs less to compute again than to store. One kernel for each root is always a valid plan.
//
//   %1 = exp %0                       a root, since it is used at two indices and is not cheap
//   %2 = reduce sum %1 dims [1]       a root, as every stage is
//   %3 = div %1 (broadcast %2)        computed inside %4
//   %4 = materialize %3               a root, since it must be stored
#pragma once

#include <vector>

#include "compiler/compiler.h"
#include "compiler/fusion/chains.h"
#include "compiler/fusion/norms.h"
#include "compiler/ir/dag.h"

namespace crossfuse {

// Whether it is a root whatever its users are. None of them then loads what it is computed from.
bool IsAlwaysRoot(const Dag& dag, const DagNode& node);

std::vector<bool> ChooseRoots(const Dag& dag, const PlanOptions& options,
                              const std::vector<ChainPart>& chains,
                              const std::vector<NormPart>& norms);

}  // namespace crossfuse
