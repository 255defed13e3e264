#include "jit/precompiled_plans.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/device_api/status.h"
#include "jit/make_plan.h"

namespace crossfuse {
namespace {

bool AreInRange(const Graph& graph, absl::Span<const int64_t> sizes,
                absl::Span<const Tensor> inputs) {
  const auto holds = [](const SymbolInfo& symbol, int64_t size) {
    return symbol.expr.min() <= size && size <= symbol.expr.max();
  };
  return std::ranges::equal(graph.symbols(), sizes, holds) &&
         std::ranges::all_of(inputs, [](const Tensor& x) { return x.CheckLayout().ok(); });
}

double Distance(absl::Span<const int64_t> a, absl::Span<const int64_t> b) {
  const auto magnitude = [](int64_t x) { return std::log2(1 + std::abs(static_cast<double>(x))); };
  double distance = 0;
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    distance += std::abs(magnitude(a[i]) - magnitude(b[i]));
  }
  return distance;
}

// The variant that the plugin would select, if that is among the plan's. Otherwise it is the
// general one that was selected for the nearest sizes, if there is any.
std::optional<std::string> Choose(const PrecompiledPlan& plan, const Plugin& plugin,
                                  const std::string& target, const std::string& description,
                                  const LaunchRequest& request) {
  const std::vector<int64_t>& symbols = request.launch->symbols;
  std::vector<const PrecompiledVariant*> own;
  for (const PrecompiledVariant& saved : plan.variants) {
    if (saved.description != description) continue;
    if (!saved.general && saved.symbols == symbols &&
        std::ranges::equal(saved.alignments, request.alignments)) {
      return saved.variant;
    }
    own.push_back(&saved);
  }
  absl::StatusOr<std::string> best =
      plugin.Select(target, description, symbols, request.alignments);
  if (best.ok() && std::ranges::count(own, *best, &PrecompiledVariant::variant) > 0) {
    return *std::move(best);
  }
  std::erase_if(own, [&](const PrecompiledVariant* saved) {
    return !saved->general ||
           !std::ranges::equal(saved->alignments, request.alignments, std::less_equal());
  });
  if (own.empty() || !HasNoEmptyAxis(*request.launch)) return std::nullopt;
  const auto distance = [&](const PrecompiledVariant* x) { return Distance(x->symbols, symbols); };
  return std::ranges::min(own, {}, distance)->variant;
}

std::vector<absl::StatusOr<PreparedLaunch>> Prepare(const PrecompiledPlan& plan,
                                                    const std::string& target, Device& device,
                                                    absl::Span<const LaunchRequest> requests) {
  // A model's layers ask the same questions.
  using Question = std::tuple<absl::string_view, std::vector<int64_t>, Alignments>;
  absl::flat_hash_map<Question, std::optional<std::string>> answers;
  std::vector<LaunchRequest> chosen(requests.begin(), requests.end());
  for (LaunchRequest& request : chosen) {
    const GeneratedKernel* kernel = request.launch->launch->kernel();
    if (!kernel) continue;
    const auto [answer, fresh] =
        answers.try_emplace({kernel->bytes, request.launch->symbols, request.alignments});
    if (fresh) answer->second = Choose(plan, device.plugin(), target, kernel->bytes, request);
    request.variant = answer->second;
  }
  return PrepareLaunches(device, chosen);
}

}  // namespace

std::vector<Tensor> InputsAt(const Graph& graph, absl::Span<const int64_t> sizes,
                             absl::Span<const Tensor> fixed) {
  std::vector<Tensor> inputs;
  for (size_t i = 0; i + fixed.size() < graph.inputs().size(); ++i) {
    const Node& node = graph.node(graph.inputs()[i]);
    Tensor& input = inputs.emplace_back(Tensor{.dtype = node.dtype});
    for (const Expr& size : node.shape) input.sizes.push_back(Evaluate(size, sizes));
    for (const Expr& stride : RowMajorStrides(node.shape)) {
      input.strides.push_back(Evaluate(stride, sizes));
    }
  }
  for (const Tensor& x : fixed) inputs.push_back({x.dtype, x.sizes, x.strides});
  return inputs;
}

Capabilities CapabilitiesFor(const PrecompiledPlan& plan, const Plugin& plugin,
                             const std::string& target) {
  Capabilities can = plugin.capabilities(target);
  can.library_matmul = plan.library;
  return can;
}

bool HasNoEmptyAxis(const BoundLaunch& launch) {
  const auto is_empty = [&](const Expr& extent) {
    return !extent.is_constant() && Evaluate(extent, launch.symbols) == 0;
  };
  return std::ranges::none_of(launch.launch->kernel()->description.sections, [&](const Section& s) {
    return std::ranges::any_of(s.extents, is_empty);
  });
}

PrecompiledPlans::PrecompiledPlans(const Graph& graph, const SignatureClassifier& classifier,
                                   Device& device, const CompileOptions& options)
    : graph_(graph), classifier_(classifier), device_(device), options_(options) {
  const Capabilities& can = device.capabilities();
  for (const PrecompiledPlan& plan : options.precompiled->plans) {
    if (plan.library && !(can.library_matmul && options.library)) continue;
    if (plan.sizes.size() != graph.symbols().size()) continue;
    const std::vector<Tensor> inputs = InputsAt(graph, plan.sizes, options.precompiled->fixed);
    // The sizes may come from a file.
    if (!AreInRange(graph, plan.sizes, inputs)) continue;
    std::optional<Specialization> call = plan.general ? classifier.Generalize(plan.sizes, inputs)
                                                      : classifier.Classify(plan.sizes, inputs);
    if (call) entries_.push_back({&plan, *std::move(call)});
  }
}

absl::StatusOr<std::shared_ptr<const CompiledPlan>> PrecompiledPlans::Make(
    const Entry& entry) const {
  if (const std::lock_guard lock(mutex_); entry.made) return entry.made;
  const auto refuse = [&](const std::shared_ptr<const Plan>& plan) {
    std::vector<int> refused;
    for (int i = 0; i < std::ssize(plan->launches); ++i) {
      const GeneratedKernel* kernel = plan->launches[i].kernel();
      if (kernel && std::ranges::count(entry.saved->refused, kernel->bytes) > 0) {
        refused.push_back(i);
      }
    }
    return refused;
  };
  XF_ASSIGN_OR_RETURN(
      std::shared_ptr<const CompiledPlan> made,
      PlanAround(graph_, entry.made_for,
                 CapabilitiesFor(*entry.saved, device_.plugin(), options_.precompiled->target),
                 options_, refuse));
  const std::lock_guard lock(mutex_);
  return entry.made = std::move(made);
}

absl::StatusOr<std::shared_ptr<const BoundPlan>> PrecompiledPlans::Bind(
    absl::Span<const int64_t> symbols, absl::Span<const Tensor> inputs, bool replay) const {
  const std::optional<Specialization> calls[] = {classifier_.Classify(symbols, inputs),
                                                 classifier_.Generalize(symbols, inputs)};
  for (const Entry& entry : entries_) {
    const std::optional<Specialization>& call = calls[entry.saved->general];
    if (!call || call->signature != entry.made_for.signature) continue;
    XF_ASSIGN_OR_RETURN(const std::shared_ptr<const CompiledPlan> made, Make(entry));
    XF_ASSIGN_OR_RETURN(std::shared_ptr<BoundPlan> bound,
                        BoundPlan::Bind({made, &made->plan}, call->values, inputs));
    const auto prepare = [all = options_.precompiled, saved = entry.saved](
                             Device& device, absl::Span<const LaunchRequest> requests) {
      return Prepare(*saved, all->target, device, requests);
    };
    const absl::Status status = bound->Load(device_, prepare, nullptr, replay);
    if (status.ok()) return bound;
    if (!absl::IsUnimplemented(status)) return status;
  }
  return nullptr;
}

}  // namespace crossfuse
