#include "crossfuse/internal/timing.h"

#include "crossfuse/device_api/status.h"
#include "jit/make_plan.h"
#include "jit/signature.h"
#include "jit/tuner.h"
#include "runtime/executor.h"

namespace crossfuse {

absl::StatusOr<std::vector<TimedLaunch>> TimeLaunches(const Graph& graph,
                                                      const Arguments& arguments,
                                                      const Numerics& numerics, Device& device,
                                                      Host& host) {
  XF_ASSIGN_OR_RETURN(const std::vector<int64_t> symbols, BindSymbols(graph, arguments));
  const Specialization call = SignatureClassifier(graph).Classify(symbols, arguments.inputs);
  std::unique_ptr<BoundPlan> bound;
  absl::Status loaded;
  const auto refuse =
      [&](const std::shared_ptr<const Plan>& plan) -> absl::StatusOr<std::vector<int>> {
    XF_ASSIGN_OR_RETURN(bound, BoundPlan::Bind(plan, call.values, arguments.inputs));
    std::vector<int> refused;
    loaded = bound->Load(device, PrepareTimed, &refused);
    return refused;
  };
  XF_ASSIGN_OR_RETURN(const auto made,
                      PlanAround(graph, call, device.capabilities(),
                                 {.numerics = numerics, .library = false}, refuse));
  XF_RETURN_IF_ERROR(loaded);
  XF_RETURN_IF_ERROR(Execute(*bound, arguments.inputs, arguments.scalars, host).status());
  std::vector<TimedLaunch> launches;
  for (int index = 0; index < std::ssize(made->notes); ++index) {
    const BoundLaunch& own = bound->launch(index);
    if (own.empty) continue;
    launches.push_back({own.info, own.launch->kernel()->description, own.symbols,
                        made->notes[index].nodes, SecondsOf(own.usual)});
  }
  return launches;
}

}  // namespace crossfuse
