#include "run/general.h"

#include <algorithm>
#include <map>

#include "crossfuse/conformance/arguments.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/internal/precompiled.h"

namespace crossfuse::conformance {
namespace {

// Leaves each kernel the one general variant whose sizes come first by `order`.
template <typename Order>
std::vector<PrecompiledPlan> KeepOne(std::vector<PrecompiledPlan> plans, Order order) {
  for (PrecompiledPlan& plan : plans) {
    std::map<std::pair<std::string, std::vector<int32_t>>, PrecompiledVariant> kept;
    for (const PrecompiledVariant& x : std::exchange(plan.variants, {})) {
      if (!x.general) continue;
      PrecompiledVariant& best = kept.try_emplace({x.description, x.alignments}, x).first->second;
      if (order(x.symbols, best.symbols)) best = x;
    }
    for (auto& [key, x] : kept) plan.variants.push_back(std::move(x));
  }
  return plans;
}

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Program>>> GeneralPrograms(const Case& c,
                                                                      Device& device) {
  XF_ASSIGN_OR_RETURN(const CaseArguments arguments, LayOutArguments(c, c.rounds.back()));
  XF_ASSIGN_OR_RETURN(const std::vector<int64_t> example, BindSymbols(c.graph, arguments.View()));
  std::vector<std::unique_ptr<Program>> programs;
  auto plans = PlanAhead(c.graph, {}, example, device.plugin(), device.target(), {});
  if (absl::IsInvalidArgument(plans.status())) return programs;  // It needs other strides.
  XF_RETURN_IF_ERROR(plans.status());
  std::vector<std::vector<PrecompiledPlan>> sets = {KeepOne(*plans, std::less()),
                                                    KeepOne(*plans, std::greater())};
  std::erase_if(*plans, [](const PrecompiledPlan& plan) { return !plan.general; });
  if (!plans->empty()) sets.push_back(KeepOne(*plans, std::less()));
  for (std::vector<PrecompiledPlan>& set : sets) {
    const CompileOptions options{.numerics = {.deterministic = c.deterministic},
                                 .precompiled = std::make_shared<Precompiled>(
                                     Precompiled{device.target(), {}, std::move(set)})};
    XF_ASSIGN_OR_RETURN(programs.emplace_back(), Program::Create(c.graph, &device, options));
  }
  return programs;
}

}  // namespace crossfuse::conformance
