// Lists the plans and the variants that serve all of a graph's sizes. A plugin chooses a variant by
// a size's order of magnitude, so a ladder of sizes meets most of those that any call would ask
// for.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "jit/make_plan.h"
#include "jit/precompiled_plans.h"

namespace crossfuse {
namespace {

constexpr int64_t kLadder[] = {1, 2, 0, 3, 5, 8, 13, 24, 32, 50, 100, 200, 400, 800, 1600, 3200};
constexpr size_t kMostSignatures = 8;  // Other calls take the general plan.

using Sample = std::vector<int64_t>;

// The example comes first. Each symbol then climbs, with the others as in the example, or least.
std::vector<Sample> SampleSizes(const Graph& graph, absl::Span<const int64_t> example) {
  const std::vector<SymbolInfo>& symbols = graph.symbols();
  Sample least;
  for (const SymbolInfo& symbol : symbols) least.push_back(std::max<int64_t>(symbol.expr.min(), 1));
  std::vector<Sample> samples = {{example.begin(), example.end()}};
  for (int64_t size : kLadder) {
    for (size_t i = 0; i < symbols.size(); ++i) {
      for (Sample sample : {samples[0], least}) {
        sample[i] = std::clamp(size, symbols[i].expr.min(), symbols[i].expr.max());
        if (std::ranges::count(samples, sample) == 0) samples.push_back(sample);
      }
    }
  }
  return samples;
}

// The samples that one plan serves. It is made for the first.
struct Group {
  Sample sizes;
  bool general = false;
  std::vector<std::pair<Specialization, std::vector<Tensor>>> calls;
};

absl::StatusOr<std::vector<Group>> GroupSamples(const Graph& graph, absl::Span<const Tensor> fixed,
                                                absl::Span<const int64_t> example,
                                                bool with_general) {
  const SignatureClassifier classifier(graph);
  std::vector<Literal> scalars;
  for (Value scalar : graph.scalars()) scalars.push_back({graph.dtype(scalar)});
  std::vector<Group> groups;
  for (const Sample& sizes : SampleSizes(graph, example)) {
    std::vector<Tensor> inputs = InputsAt(graph, sizes, fixed);
    const std::vector<std::optional<int64_t>> symbols(sizes.begin(), sizes.end());
    const absl::Status allowed = BindSymbols(graph, {inputs, scalars, symbols}).status();
    // The example of a size that depends on data is a guess, which the graph may not allow.
    if (sizes.empty()) XF_RETURN_IF_ERROR(allowed);
    if (!allowed.ok()) continue;
    Specialization call = classifier.Classify(sizes, inputs);
    auto group = std::ranges::find(groups, call.signature,
                                   [](const Group& g) { return g.calls[0].first.signature; });
    if (group == groups.end() && groups.size() == kMostSignatures) continue;
    if (group == groups.end()) group = groups.insert(group, {sizes});
    group->calls.emplace_back(std::move(call), std::move(inputs));
  }
  if (groups.empty() || !with_general || classifier.CountSignatures() == groups.size())
    return groups;
  const std::vector<Tensor> inputs = groups[0].calls[0].second;
  if (auto call = classifier.Generalize(groups[0].sizes, inputs)) {
    groups.push_back({groups[0].sizes, true, {{*std::move(call), inputs}}});
  }
  return groups;
}

class Planner {
 public:
  Planner(const Graph& graph, size_t arguments, const Plugin& plugin, const std::string& target,
          const std::set<std::string>& refused)
      : graph_(graph), arguments_(arguments), plugin_(plugin), target_(target), refused_(refused) {}

  absl::StatusOr<PrecompiledPlan> Run(const Group& group, bool library) {
    PrecompiledPlan saved{group.sizes, group.general, library};
    const auto& [first, layouts] = group.calls[0];
    std::set<std::string> refused;
    const auto refuse = [&](const std::shared_ptr<const Plan>& plan) {
      return FindRefused(plan, group, refused);
    };
    XF_ASSIGN_OR_RETURN(
        const std::shared_ptr<const CompiledPlan> made,
        PlanAround(graph_, first, CapabilitiesFor(saved, plugin_, target_), {}, refuse));
    saved.refused.assign(refused.begin(), refused.end());
    absl::flat_hash_set<std::tuple<std::string, std::string, Alignments, bool>> listed;
    for (const auto& [call, inputs] : group.calls) {
      const auto bound = BoundPlan::Bind({made, &made->plan}, call.values, inputs);
      if (&call == &first) XF_RETURN_IF_ERROR(bound.status());
      for (int i = 0; bound.ok() && i < std::ssize(made->notes); ++i) {
        const BoundLaunch& launch = (*bound)->launch(i);
        for (bool general : {false, true}) {
          if (!CanSelect(launch, general)) continue;
          const absl::StatusOr<std::string> variant = Select(launch, general);
          if (absl::IsUnimplemented(variant.status())) continue;
          XF_RETURN_IF_ERROR(variant.status());
          const std::string& description = launch.launch->kernel()->bytes;
          const Alignments alignments = AlignmentsOf(launch, general);
          if (!listed.emplace(description, *variant, alignments, general).second) continue;
          saved.variants.push_back({description,
                                    *variant,
                                    launch.symbols,
                                    {alignments.begin(), alignments.end()},
                                    general});
        }
      }
    }
    return saved;
  }

 private:
  bool CanSelect(const BoundLaunch& launch, bool general) const {
    return launch.launch->kernel() && !launch.empty &&
           (!general || (plugin_.has_general_variants() && HasNoEmptyAxis(launch)));
  }

  // A general variant takes the caller's tensors wherever they lie.
  Alignments AlignmentsOf(const BoundLaunch& launch, bool general) const {
    Alignments alignments = launch.usual.alignments;
    for (size_t i = 0; i < alignments.size() && general; ++i) {
      if (std::cmp_greater_equal(launch.launch->buffers[i], arguments_)) continue;
      alignments[i] = ByteSize(launch.launch->kernel()->description.buffers[i].dtype);
    }
    return alignments;
  }

  absl::StatusOr<std::string> Select(const BoundLaunch& launch, bool general) {
    const std::string& description = launch.launch->kernel()->bytes;
    const Alignments alignments = AlignmentsOf(launch, general);
    const auto [answer, fresh] =
        answers_.try_emplace({description, launch.symbols, alignments, general});
    if (!fresh) return answer->second;
    const auto select = general ? &Plugin::SelectGeneral : &Plugin::Select;
    return answer->second = (plugin_.*select)(target_, description, launch.symbols, alignments);
  }

  absl::StatusOr<std::vector<int>> FindRefused(const std::shared_ptr<const Plan>& plan,
                                               const Group& group, std::set<std::string>& refused) {
    const auto& [call, inputs] = group.calls[0];
    XF_ASSIGN_OR_RETURN(const auto bound, BoundPlan::Bind(plan, call.values, inputs));
    std::vector<int> numbers;
    for (int i = 0; i < std::ssize(plan->launches); ++i) {
      const BoundLaunch& launch = bound->launch(i);
      if (!CanSelect(launch, /*general=*/false)) continue;
      const std::string& description = launch.launch->kernel()->bytes;
      if (refused_.contains(description) ||
          absl::IsUnimplemented(Select(launch, CanSelect(launch, /*general=*/true)).status())) {
        refused.insert(description);
      }
    }
    // A run knows only the descriptions, so all launches that have one share its fate.
    for (int i = 0; i < std::ssize(plan->launches); ++i) {
      const GeneratedKernel* kernel = plan->launches[i].kernel();
      if (kernel && refused.contains(kernel->bytes)) numbers.push_back(i);
    }
    return numbers;
  }

  const Graph& graph_;
  const size_t arguments_;
  const Plugin& plugin_;
  const std::string& target_;
  const std::set<std::string>& refused_;
  absl::flat_hash_map<std::tuple<std::string, std::vector<int64_t>, Alignments, bool>,
                      absl::StatusOr<std::string>>
      answers_;
};

}  // namespace

absl::StatusOr<std::vector<PrecompiledPlan>> PlanAhead(
    const Graph& graph, absl::Span<const Tensor> fixed, absl::Span<const int64_t> example,
    const Plugin& plugin, const std::string& target, const std::set<std::string>& refused) {
  XF_ASSIGN_OR_RETURN(const std::vector<Group> groups,
                      GroupSamples(graph, fixed, example, plugin.has_general_variants()));
  Planner planner(graph, graph.inputs().size() - fixed.size(), plugin, target, refused);
  std::vector<PrecompiledPlan> plans;
  // A device takes the first plan that serves, so those with the library come first.
  for (bool library : {true, false}) {
    if (library && !plugin.has_library()) continue;
    for (const Group& group : groups) {
      XF_ASSIGN_OR_RETURN(plans.emplace_back(), planner.Run(group, library));
    }
  }
  return plans;
}

}  // namespace crossfuse
