#include "crossfuse/program.h"

#include <atomic>

#include "compiler/compiler.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"
#include "jit/make_plan.h"
#include "jit/plan_tuner.h"
#include "jit/precompiled_plans.h"
#include "jit/recent_map.h"
#include "jit/signature.h"
#include "jit/tuner.h"
#include "runtime/executor.h"
#include "runtime/fork_guard.h"
#include "runtime/run_stream.h"

namespace crossfuse {
namespace {

// All that a bound plan depends on: types, sizes, strides and symbols. The last `own` inputs never
// differ in those.
using CallKey = absl::InlinedVector<int64_t, 64>;

CallKey KeyOf(const Arguments& arguments, size_t own) {
  CallKey key = {std::ssize(arguments.inputs), std::ssize(arguments.scalars)};
  for (const Tensor& input : arguments.inputs.subspan(0, arguments.inputs.size() - own)) {
    key.push_back(static_cast<int64_t>(input.dtype) | input.sizes.size() << 8 |
                  input.strides.size() << 32);
    for (int64_t size : input.sizes) key.push_back(size);
    for (int64_t stride : input.strides) key.push_back(stride);
  }
  for (const Literal& scalar : arguments.scalars) key.push_back(static_cast<int64_t>(scalar.dtype));
  for (const std::optional<int64_t>& symbol : arguments.symbols) {
    key.insert(key.end(), {symbol.has_value(), symbol.value_or(0)});
  }
  return key;
}

bool HasOpenChoice(const BoundPlan& bound) {
  for (int i = 0; i < std::ssize(bound.plan().launches); ++i) {
    const std::shared_ptr<DeferredChoice>& choice = bound.launch(i).usual.choice;
    if (choice && !choice->is_made()) return true;
  }
  return false;
}

LaunchOrigin OriginOf(const LaunchNotes& notes) {
  LaunchOrigin origin = {.boundary = notes.boundary};
  for (Value node : notes.nodes) origin.nodes.push_back(node.id);
  return origin;
}

}  // namespace

class Program::Impl {
 public:
  Impl(Graph graph, Device& device, const CompileOptions& options)
      : graph_(std::move(graph)),
        device_(device),
        options_(options),
        autotune_(IsSet("CROSSFUSE_AUTOTUNE") || options.autotune),
        replay_(IsSet("CROSSFUSE_REPLAY") || options.replay),
        classifier_(graph_) {
    if (options.precompiled && !autotune_)
      precompiled_.emplace(graph_, classifier_, device_, options_);
  }

  const Graph& graph() const { return graph_; }
  Device& device() const { return device_; }

  absl::StatusOr<std::vector<Tensor>> Run(const Arguments& arguments, Host& host) {
    // A saved model's weights and state, which no caller can reach or change.
    const size_t own = options_.precompiled ? options_.precompiled->fixed.size() : 0;
    const CallKey key = KeyOf(arguments, own);
    std::shared_ptr<const Ready> ready = bound_plans_.Find(key);
    if (!ready) {
      XF_ASSIGN_OR_RETURN(ready, Prepare(key, arguments, host));
    }
    if (Tracer* tracer = host.tracer(); tracer && tracer->timings()) {
      return RunTimed(*ready, arguments, host, *tracer->timings());
    }
    auto outputs = Execute(*ready->bound, arguments.inputs, arguments.scalars, host, own);
    if (ready->is_tuning && outputs.ok()) Settle(key, *ready, arguments, host);
    return outputs;
  }

 private:
  struct Ready {
    std::shared_ptr<const BoundPlan> bound;
    Refusals choices;
    mutable std::atomic<bool> is_tuning;  // Some launch has its variant chosen by a run.
  };

  absl::StatusOr<std::shared_ptr<const Ready>> Prepare(const CallKey& key,
                                                       const Arguments& arguments, Host& host) {
    const bool borrows = autotune_ && !options_.offload && !device_.host_memory();
    const xf_stream stream = borrows ? host.Stream().value_or(nullptr) : nullptr;
    const Blocking blocking(host);
    const ForkGuard guard;
    const auto bind = [&](const Refusals& choices) { return Bind(arguments, choices); };
    XF_ASSIGN_OR_RETURN(const std::optional<Refusals> choices,
                        autotune_ ? ChoosePlan(graph_, device_, options_, arguments, stream, bind)
                                  : std::optional(Refusals()));
    const auto ready = std::make_shared<Ready>();
    ready->choices = choices.value_or(Refusals());
    XF_ASSIGN_OR_RETURN(ready->bound, bind(ready->choices));
    ready->is_tuning = HasOpenChoice(*ready->bound);
    return choices ? bound_plans_.Add(key, ready) : ready;
  }

  absl::StatusOr<std::vector<Tensor>> RunTimed(const Ready& usual, const Arguments& arguments,
                                               Host& host, std::vector<TimedLaunch>& timings) {
    std::shared_ptr<const BoundPlan> bound;
    {
      const Blocking blocking(host);
      const ForkGuard guard;
      XF_ASSIGN_OR_RETURN(bound, Bind(arguments, usual.choices, &timings));
    }
    return Execute(*bound, arguments.inputs, arguments.scalars, host);
  }

  // Once every variant is chosen, the plan is bound again with just the winners. Its memory then
  // suits their workspaces, and its launches can be replayed.
  void Settle(const CallKey& key, const Ready& tuned, const Arguments& arguments, Host& host) {
    if (HasOpenChoice(*tuned.bound) || !tuned.is_tuning.exchange(false)) return;
    const Blocking blocking(host);
    const ForkGuard guard;
    const auto bound = Bind(arguments, tuned.choices);
    if (!bound.ok() || HasOpenChoice(**bound)) return;
    const auto ready = std::make_shared<Ready>();
    ready->bound = *bound;
    ready->choices = tuned.choices;
    bound_plans_.Add(key, ready);
  }

  // Plans again around each launch that the device refuses, until none is left or one cannot be
  // taken further apart.
  absl::StatusOr<std::shared_ptr<const BoundPlan>> Bind(
      const Arguments& arguments, const Refusals& choices,
      std::vector<TimedLaunch>* timings = nullptr) {
    XF_ASSIGN_OR_RETURN(const std::vector<int64_t> symbols, BindSymbols(graph_, arguments));
    if (precompiled_ && !timings) {
      auto bound = precompiled_->Bind(symbols, arguments.inputs, replay_);
      if (!bound.ok() || *bound) return bound;
    }
    const Specialization call = classifier_.Classify(symbols, arguments.inputs);
    Preparer prepare = autotune_ ? PrepareTuned : PrepareLaunches;
    if (timings) prepare = WithStopwatches(std::move(prepare), *timings);
    for (Refusals refusals = choices;;) {
      std::shared_ptr<const CompiledPlan> made = plans_.Find({call.signature, refusals});
      if (!made) {
        XF_ASSIGN_OR_RETURN(made,
                            MakePlan(graph_, call, device_.capabilities(), options_, refusals));
        plans_.Add({call.signature, refusals}, made);
      }
      XF_ASSIGN_OR_RETURN(std::shared_ptr<BoundPlan> bound,
                          BoundPlan::Bind({made, &made->plan}, call.values, arguments.inputs));
      for (int i = 0; i < std::ssize(made->notes); ++i)
        bound->SetOrigin(i, OriginOf(made->notes[i]));
      std::vector<int> refused;
      const absl::Status status = bound->Load(device_, prepare, &refused, replay_ && !timings);
      if (status.ok()) return bound;
      const Refusals before = refusals;
      for (int launch : refused) refusals.Add(made->plan.launches[launch], made->notes[launch]);
      if (!absl::IsUnimplemented(status) || refusals == before) return status;
    }
  }

  const Graph graph_;
  Device& device_;
  const CompileOptions options_;
  const bool autotune_, replay_;
  const SignatureClassifier classifier_;
  std::optional<PrecompiledPlans> precompiled_;
  RecentMap<std::pair<Signature, Refusals>, CompiledPlan> plans_{32};
  RecentMap<CallKey, Ready> bound_plans_{256};
};

Program::Program(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Program::~Program() = default;

absl::StatusOr<std::unique_ptr<Program>> Program::Create(Graph graph, Device* device,
                                                         const CompileOptions& options) {
  XF_RETURN_IF_ERROR(graph.status());
  if (!device) return Invalid("a program needs a device");
  for (int input : options.donated) {
    if (input < 0 || input >= std::ssize(graph.inputs())) {
      return Invalid("input ", input, " is donated, but the graph has no such input");
    }
  }
  return std::unique_ptr<Program>(
      new Program(std::make_unique<Impl>(std::move(graph), *device, options)));
}

const Graph& Program::graph() const { return impl_->graph(); }
Device* Program::device() const { return &impl_->device(); }

absl::StatusOr<std::vector<Tensor>> Program::Run(const Arguments& arguments, Host* host) const {
  Host standalone;
  absl::StatusOr<std::vector<Tensor>> outputs = impl_->Run(arguments, host ? *host : standalone);
  if (!outputs.ok()) outputs = device()->faults().Explain(outputs.status());
  return outputs;
}

absl::StatusOr<std::vector<PlannedLaunch>> PlanLaunches(const Graph& graph,
                                                        const Arguments& arguments,
                                                        const CompileOptions& options,
                                                        const Plugin* plugin,
                                                        const std::string& target) {
  XF_ASSIGN_OR_RETURN(const std::vector<int64_t> symbols, BindSymbols(graph, arguments));
  const Specialization call = SignatureClassifier(graph).Classify(symbols, arguments.inputs);
  const Capabilities device = plugin ? plugin->capabilities(target) : Capabilities();
  std::unique_ptr<BoundPlan> bound;
  const auto refuse =
      [&](const std::shared_ptr<const Plan>& plan) -> absl::StatusOr<std::vector<int>> {
    XF_ASSIGN_OR_RETURN(bound, BoundPlan::Bind(plan, call.values, arguments.inputs));
    std::vector<int> refused;
    for (int index = 0; plugin && !target.empty() && index < std::ssize(plan->launches); ++index) {
      const BoundLaunch& own = bound->launch(index);
      if (own.empty) continue;
      const std::string& bytes = own.launch->kernel()->bytes;
      const auto variant = plugin->Select(target, bytes, own.symbols, own.usual.alignments);
      if (absl::IsUnimplemented(variant.status())) refused.push_back(index);
    }
    return refused;
  };
  XF_ASSIGN_OR_RETURN(const auto made, PlanAround(graph, call, device, {options.numerics}, refuse));
  std::vector<PlannedLaunch> launches;
  for (int index = 0; index < std::ssize(made->notes); ++index) {
    const BoundLaunch& own = bound->launch(index);
    if (own.empty) continue;
    launches.push_back({own.info,
                        own.launch->kernel()->description,
                        own.symbols,
                        {own.usual.alignments.begin(), own.usual.alignments.end()},
                        made->notes[index].nodes,
                        made->notes[index].boundary});
  }
  return launches;
}

}  // namespace crossfuse
