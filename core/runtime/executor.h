// Runs the steps of a plan that is bound and loaded.
#pragma once

#include <vector>

#include "crossfuse/host.h"
#include "runtime/bound_plan.h"

namespace crossfuse {

// The inputs must have the layouts for which the plan was bound, and the scalars the plan's types.
// Program::Run says how a run can fail. The caller vouches for the last `trusted` inputs: they are
// on the right device, aligned, and share no memory with another if one of the two is updated.
absl::StatusOr<std::vector<Tensor>> Execute(const BoundPlan& bound, absl::Span<const Tensor> inputs,
                                            absl::Span<const Literal> scalars, Host& host,
                                            size_t trusted = 0);

}  // namespace crossfuse
