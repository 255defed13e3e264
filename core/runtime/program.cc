#include "crossfuse/program.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "compiler/matmul.h"
#include "compiler/plan.h"
#include "compiler/specialize.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/overlap.h"
#include "crossfuse/internal/planning.h"
#include "runtime/bound_plan.h"
#include "runtime/executor.h"
#include "runtime/fork_guard.h"
#include "runtime/log.h"
#include "runtime/recent_map.h"

namespace crossfuse {
namespace {

// All that a bound plan depends on: types, sizes, strides and symbols.
using CallKey = absl::InlinedVector<int64_t, 64>;

CallKey KeyOf(const Arguments& arguments) {
  CallKey key = {std::ssize(arguments.inputs), std::ssize(arguments.scalars)};
  for (const Tensor& input : arguments.inputs) {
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

// The ways to plan a graph. Each is tried if the plugin does not support the one before.
enum class Strategy { kLibrary, kFused, kUnfused };

bool AutotuneIsForced() {
  const char* text = std::getenv("CROSSFUSE_AUTOTUNE");
  bool forced = false;
  if (text && *text && !absl::SimpleAtob(text, &forced)) {
    Warn(absl::StrCat("CROSSFUSE_AUTOTUNE is '", text, "'; it takes 0 or 1"));
  }
  return forced;
}

}  // namespace

class Program::Impl {
 public:
  Impl(Graph graph, Device& device, const CompileOptions& options)
      : graph_(std::move(graph)),
        device_(device),
        options_(options),
        specializer_(graph_),
        updated_(graph_.inputs().size()) {
    options_.offload &= !device.host_memory();
    if (options_.offload) options_.donated.clear();
    options_.autotune |= AutotuneIsForced();
    for (int id = 0; id < graph_.size(); ++id) {
      has_matmul_ |= graph_.node(id).kind == NodeKind::kMatmul;
    }
    for (const InputUpdate& update : graph_.updates())
      updated_[graph_.node(update.input).ref] = true;
  }

  const Graph& graph() const { return graph_; }
  Device& device() const { return device_; }

  absl::StatusOr<std::vector<Tensor>> Run(const Arguments& arguments, Host& host) {
    const CallKey key = KeyOf(arguments);
    std::shared_ptr<const BoundPlan> bound = bound_plans_.Find(key);
    if (!bound) {
      const Blocking blocking(host);
      const ForkGuard guard;
      XF_ASSIGN_OR_RETURN(bound, Bind(arguments));
      bound_plans_.Add(key, bound);
    }
    XF_RETURN_IF_ERROR(CheckAddresses(arguments.inputs));
    if (!graph_.updates().empty()) XF_RETURN_IF_ERROR(CheckOverlap(arguments.inputs));
    return Execute(*bound, arguments, device_, options_.offload, host);
  }

 private:
  absl::StatusOr<std::shared_ptr<const BoundPlan>> Bind(const Arguments& arguments) {
    XF_ASSIGN_OR_RETURN(const std::vector<int64_t> symbols, BindSymbols(graph_, arguments));
    const Specialization call = specializer_.Classify(symbols, arguments.inputs);
    absl::Status status;
    for (Strategy strategy : {Strategy::kLibrary, Strategy::kFused, Strategy::kUnfused}) {
      if (strategy == Strategy::kLibrary && !has_matmul_) continue;
      std::shared_ptr<const Plan> plan = plans_.Find({call.signature, strategy});
      if (!plan) {
        XF_ASSIGN_OR_RETURN(
            Plan made,
            MakePlan(LowerMatmuls(specializer_.Apply(call), strategy == Strategy::kLibrary),
                     {device_.max_arguments(), strategy != Strategy::kUnfused}, options_.numerics,
                     options_.donated));
        plan = plans_.Add({call.signature, strategy}, std::make_shared<Plan>(std::move(made)));
      }
      XF_ASSIGN_OR_RETURN(std::shared_ptr<BoundPlan> bound,
                          BoundPlan::Bind(plan, symbols, call.values, arguments.inputs));
      status = bound->Compile(device_, options_);
      if (status.ok()) status = bound->DescribeChecks(graph_, device_);
      if (status.ok()) return bound;
      if (!absl::IsUnimplemented(status)) break;
    }
    return status;
  }

  absl::Status CheckAddresses(absl::Span<const Tensor> inputs) const {
    const bool on_host = options_.offload || device_.host_memory();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensor& input = inputs[i];
      if (on_host ? input.device && !input.device->host_memory() : input.device != &device_) {
        return Invalid("input ", i, " is on ", input.device ? input.device->id() : "the host",
                       ", and the program takes its inputs on ",
                       on_host ? "the host" : device_.id());
      }
      if (!input.base && input.numel() > 0) return Invalid("input ", i, " has no memory");
      // On the host, weights that are mapped from a file may start at any byte.
      if (!on_host && AlignmentOf(input) < ByteSize(input.dtype)) {
        return Invalid("input ", i, " is not aligned to the size of its elements");
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckOverlap(absl::Span<const Tensor> inputs) const {
    const std::optional<Overlap> overlap = FindOverlap(inputs, updated_);
    if (!overlap) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        "input ", overlap->written, " is updated, and shares memory with input ", overlap->other));
  }

  const Graph graph_;
  Device& device_;
  CompileOptions options_;
  bool has_matmul_ = false;
  const Specializer specializer_;
  std::vector<bool> updated_;
  RecentMap<std::pair<Signature, Strategy>, Plan> plans_{32};
  RecentMap<CallKey, BoundPlan> bound_plans_{256};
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
                                                        const CompileOptions& options) {
  XF_ASSIGN_OR_RETURN(std::vector<int64_t> symbols, BindSymbols(graph, arguments));
  const Specializer specializer(graph);
  const Specialization call = specializer.Classify(symbols, arguments.inputs);
  XF_ASSIGN_OR_RETURN(
      Plan made,
      MakePlan(LowerMatmuls(specializer.Apply(call), /*use_library=*/false), {}, options.numerics));
  XF_ASSIGN_OR_RETURN(const std::unique_ptr<BoundPlan> bound,
                      BoundPlan::Bind(std::make_shared<Plan>(std::move(made)), std::move(symbols),
                                      call.values, arguments.inputs));
  const Plan& plan = bound->plan();
  std::vector<PlannedLaunch> launches;
  for (int index = 0; index < std::ssize(plan.launches); ++index) {
    const BoundLaunch& own = bound->launch(index);
    if (own.idle) continue;
    const PreparedLaunch& usual = own.usual;
    PlannedLaunch launch{usual.info,
                         plan.launches[index].kernel,
                         own.symbols,
                         {usual.alignments.begin(), usual.alignments.end()}};
    for (const Group& group : plan.launches[index].groups) {
      for (int id : group.lowered.computed) launch.nodes.push_back({plan.dag[id].origin});
      if (launch.boundary.empty()) launch.boundary = group.boundary;
    }
    std::ranges::sort(launch.nodes, {}, &Value::id);
    launch.nodes.erase(std::unique(launch.nodes.begin(), launch.nodes.end()), launch.nodes.end());
    launches.push_back(std::move(launch));
  }
  return launches;
}

}  // namespace crossfuse
