// Runs the steps of a plan that is bound and loaded.
#pragma once

#include <vector>

#include "crossfuse/host.h"
#include "runtime/bound_plan.h"

namespace crossfuse {

// The inputs must have the layouts for which the plan was bound, and the scalars the plan's types.
// Program::Run says how a run can fail.
absl::StatusOr<std::vector<Tensor>> Execute(const BoundPlan& bound, absl::Span<const Tensor> inputs,
                                            absl::Span<const Literal> scalars, Host& host);

}  // namespace crossfuse
