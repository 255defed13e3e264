// Compiles a model's kernels ahead of time.
#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <thread>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/model_file.h"
#include "model/packing.h"
#include "runtime/fork_guard.h"
#include "runtime/thread_pool.h"

namespace crossfuse {
namespace {

using Request = std::pair<std::string, std::string>;  // A description and a variant.
using Artifacts = std::map<Request, absl::StatusOr<CompiledKernel>>;

absl::StatusOr<std::vector<SavedPlan>> ListPlans(const ModelContents& model, const Plugin& plugin,
                                                 const std::string& target,
                                                 const std::set<std::string>& refused) {
  const int64_t panel = plugin.capabilities().contraction_panel;
  std::vector<SavedPlan> all;
  for (uint32_t number = 0; number < model.entries.size(); ++number) {
    const SavedEntry& entry = model.entries[number];
    std::vector<Tensor> fixed;
    for (uint32_t tensor : entry.tensors) fixed.push_back(LayoutFor(model.tensors[tensor], panel));
    absl::StatusOr<std::vector<PrecompiledPlan>> plans =
        PlanAhead(GraphFor(model, entry, panel), fixed, entry.example, plugin, target, refused);
    XF_RETURN_IF_ERROR(WithContext(plans.status(), entry.name));
    for (PrecompiledPlan& plan : *plans) all.push_back({number, std::move(plan)});
  }
  return all;
}

void InParallel(size_t count, absl::FunctionRef<void(size_t)> work) {
  const ForkGuard guard;
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads(std::min<size_t>(AvailableCores(), count));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const ForkGuard helper(ForkGuard::Helper{});
      for (size_t i = next++; i < count; i = next++) work(i);
    });
  }
}

void CompileMissing(absl::Span<const SavedPlan> plans, const Plugin& plugin,
                    const std::string& target, Artifacts& artifacts) {
  std::vector<Artifacts::iterator> missing;
  for (const SavedPlan& saved : plans) {
    for (const PrecompiledVariant& x : saved.plan.variants) {
      const auto [place, fresh] = artifacts.try_emplace({x.description, x.variant});
      if (fresh) missing.push_back(place);
    }
  }
  InParallel(missing.size(), [&](size_t i) {
    const auto& [description, variant] = missing[i]->first;
    missing[i]->second = plugin.Compile(target, description, variant, /*with_source=*/false);
  });
}

// Drops the variants that the plugin would not compile, and lists the kernels that have none left.
void DropRefused(PrecompiledPlan& plan, const Artifacts& artifacts, bool has_general,
                 std::set<std::string>& refused) {
  std::set<std::string> lost;
  std::erase_if(plan.variants, [&](const PrecompiledVariant& x) {
    const bool drop = absl::IsUnimplemented(artifacts.at({x.description, x.variant}).status());
    if (drop && x.general == has_general) lost.insert(x.description);
    return drop;
  });
  for (const PrecompiledVariant& x : plan.variants) {
    if (x.general == has_general) lost.erase(x.description);
  }
  refused.merge(lost);
}

}  // namespace

absl::Status AddTarget(ModelContents& model, const Plugin& plugin, const std::string& target) {
  XF_RETURN_IF_ERROR(Verify(model));
  if (const int64_t panel = plugin.capabilities().contraction_panel; panel > 0) {
    XF_RETURN_IF_ERROR(PackWeights(model, panel));
  }
  const auto artifacts = std::make_shared<Artifacts>();
  SavedTarget added{.plugin = std::string(plugin.name()), .target = target, .owner = artifacts};
  XF_ASSIGN_OR_RETURN(added.compiler, IdentifyCompiler(plugin));
  std::set<std::string> refused;
  for (size_t known = SIZE_MAX; std::exchange(known, refused.size()) != refused.size();) {
    XF_ASSIGN_OR_RETURN(added.plans, ListPlans(model, plugin, target, refused));
    CompileMissing(added.plans, plugin, target, *artifacts);
    for (SavedPlan& saved : added.plans) {
      DropRefused(saved.plan, *artifacts, plugin.has_general_variants(), refused);
    }
  }
  std::set<Request> used;
  for (const SavedPlan& saved : added.plans) {
    for (const PrecompiledVariant& x : saved.plan.variants) used.emplace(x.description, x.variant);
  }
  for (const Request& request : used) {
    const absl::StatusOr<CompiledKernel>& kernel = artifacts->at(request);
    XF_RETURN_IF_ERROR(kernel.status());
    added.kernels.push_back(
        {request.first, request.second, kernel->artifact, Checksum(kernel->artifact)});
  }
  std::erase_if(model.targets, [&](const SavedTarget& old) {
    return old.plugin == added.plugin && old.target == added.target;
  });
  model.targets.push_back(std::move(added));
  return absl::OkStatus();
}

}  // namespace crossfuse
