// Runs the compiler with a program's options.
#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "compiler/compiler.h"
#include "crossfuse/program.h"

namespace crossfuse {

// Whether that variable of the environment is 1.
bool IsSet(const char* variable);

absl::StatusOr<std::shared_ptr<const CompiledPlan>> MakePlan(const Graph& graph,
                                                             const Specialization& call,
                                                             const Capabilities& device,
                                                             const CompileOptions& options,
                                                             const Refusals& refusals);

// Gives the numbers of the plan's launches that a device would refuse.
using Refuser =
    absl::FunctionRef<absl::StatusOr<std::vector<int>>(const std::shared_ptr<const Plan>&)>;

// Plans again around refused launches, until none is left that can be taken further apart.
absl::StatusOr<std::shared_ptr<const CompiledPlan>> PlanAround(const Graph& graph,
                                                               const Specialization& call,
                                                               const Capabilities& device,
                                                               const CompileOptions& options,
                                                               Refuser refuse);

}  // namespace crossfuse
