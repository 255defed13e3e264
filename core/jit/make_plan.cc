#include "jit/make_plan.h"

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/progress.h"
#include "runtime/log.h"

namespace crossfuse {

bool IsSet(const char* variable) {
  const char* text = std::getenv(variable);
  bool set = false;
  if (text && *text && !absl::SimpleAtob(text, &set)) {
    Warn(absl::StrCat(variable, " is '", text, "'; it takes 0 or 1"));
  }
  return set;
}

absl::StatusOr<std::shared_ptr<const CompiledPlan>> MakePlan(const Graph& graph,
                                                             const Specialization& call,
                                                             const Capabilities& device,
                                                             const CompileOptions& options,
                                                             const Refusals& refusals) {
  static const bool kVerify = IsSet("CROSSFUSE_VERIFY");
  PlanOptions plan_options{.device = device,
                           .numerics = options.numerics,
                           .offload = options.offload && !device.host_memory,
                           .donated = options.donated,
                           .refusals = refusals,
                           .verify = kVerify};
  plan_options.device.library_matmul &= options.library;
  if (IsLogged(Topic::kGraph))
    plan_options.dump = [](absl::string_view text) { Log(Topic::kGraph, text); };
  const Progress progress(absl::StrCat("fusing a graph of ", graph.size(), " nodes"));
  XF_ASSIGN_OR_RETURN(CompiledPlan made, Compile(graph, call, plan_options));
  for (const Launch& launch : made.plan.launches) {
    if (!IsLogged(Topic::kKernels) || !launch.kernel()) continue;
    Log(Topic::kKernels, launch.name + "\n" + ToString(launch.kernel()->description));
  }
  return std::make_shared<const CompiledPlan>(std::move(made));
}

absl::StatusOr<std::shared_ptr<const CompiledPlan>> PlanAround(const Graph& graph,
                                                               const Specialization& call,
                                                               const Capabilities& device,
                                                               const CompileOptions& options,
                                                               Refuser refuse) {
  for (Refusals refusals;;) {
    XF_ASSIGN_OR_RETURN(auto made, MakePlan(graph, call, device, options, refusals));
    XF_ASSIGN_OR_RETURN(const std::vector<int> refused, refuse({made, &made->plan}));
    const Refusals before = refusals;
    for (int launch : refused) refusals.Add(made->plan.launches[launch], made->notes[launch]);
    if (refusals == before) return made;
  }
}

}  // namespace crossfuse
