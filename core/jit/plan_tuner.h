// Autotuning between plans: whether each product goes to the device's library or is generated.
//
// Products of the same types and sizes form a class. Whole plans are timed, so a product is judged
// with all that fuses with it, and with its weights as cold as they will be:
//
//   the rule's plan       library(a, w1)  relu  library(h, w2)
//   class 1 generated     dot_relu(a, w1)       library(h, w2)      faster, so it is kept
//   class 2 generated     dot_relu(a, w1)       dot(h, w2)          slower
#pragma once

#include <memory>

#include "compiler/compiler.h"
#include "crossfuse/program.h"
#include "runtime/bound_plan.h"

namespace crossfuse {

// Makes a plan for the call's arguments, and loads it.
using PlanBinder =
    absl::FunctionRef<absl::StatusOr<std::shared_ptr<const BoundPlan>>(const Refusals&)>;

// What to plan with. Nothing if that needs timing and the host's stream is being captured. The
// plans run on copies of the inputs that they update, and the host must be within a Blocking.
absl::StatusOr<std::optional<Refusals>> ChoosePlan(const Graph& graph, Device& device,
                                                   const CompileOptions& options,
                                                   const Arguments& arguments, xf_stream stream,
                                                   PlanBinder bind);

}  // namespace crossfuse
