#include "crossfuse/program.h"

#include <algorithm>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "compiler/plan.h"
#include "compiler/specialize.h"
#include "crossfuse/device_api/status.h"
#include "runtime/bound_plan.h"
#include "runtime/executor.h"
#include "runtime/overlap.h"

namespace crossfuse {
namespace {

// All that a bound plan depends on: types, sizes, strides and symbols.
using CallKey = absl::InlinedVector<int64_t, 64>;

CallKey KeyOf(const Arguments& arguments) {
  CallKey key = {std::ssize(arguments.inputs), std::ssize(arguments.scalars)};
  for (const Tensor& input : arguments.inputs) {
    key.push_back(static_cast<int64_t>(input.dtype) | input.sizes.size() << 8 |
                  input.strides.size() << 32);
    key.insert(key.end(), input.sizes.begin(), input.sizes.end());
    key.insert(key.end(), input.strides.begin(), input.strides.end());
  }
  for (const Literal& scalar : arguments.scalars) key.push_back(static_cast<int64_t>(scalar.dtype));
  for (const std::optional<int64_t>& symbol : arguments.symbols) {
    key.insert(key.end(), {symbol.has_value(), symbol.value_or(0)});
  }
  return key;
}

// Keeps what was used lately: when the newer half is full, the older half is forgotten.
template <typename Key, typename Item>
class RecentMap {
 public:
  explicit RecentMap(size_t half) : half_(half) {}

  std::shared_ptr<const Item> Find(const Key& key) {
    const std::lock_guard lock(mutex_);
    if (const auto it = newer_.find(key); it != newer_.end()) return it->second;
    const auto it = older_.find(key);
    return it == older_.end() ? nullptr : Keep(key, it->second);
  }

  std::shared_ptr<const Item> Add(const Key& key, std::shared_ptr<const Item> item) {
    const std::lock_guard lock(mutex_);
    return Keep(key, std::move(item));
  }

 private:
  std::shared_ptr<const Item> Keep(const Key& key, std::shared_ptr<const Item> item) {
    if (newer_.size() >= half_) older_ = std::exchange(newer_, {});
    return newer_[key] = std::move(item);
  }

  const size_t half_;
  std::mutex mutex_;
  absl::flat_hash_map<Key, std::shared_ptr<const Item>> newer_, older_;
};

}  // namespace

class Program::Impl {
 public:
  Impl(Graph graph, Device& device, const CompileOptions& options)
      : graph_(std::move(graph)),
        device_(device),
        numerics_(options.numerics),
        offload_(options.offload && !device.host_memory()),
        specializer_(graph_),
        updated_(graph_.inputs().size()) {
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
      XF_ASSIGN_OR_RETURN(bound, Bind(arguments));
      bound_plans_.Add(key, bound);
    }
    XF_RETURN_IF_ERROR(CheckAddresses(arguments.inputs));
    if (!graph_.updates().empty()) XF_RETURN_IF_ERROR(CheckOverlap(arguments.inputs));
    return Execute(*bound, arguments, device_, offload_, host);
  }

 private:
  absl::StatusOr<std::shared_ptr<const BoundPlan>> Bind(const Arguments& arguments) {
    XF_ASSIGN_OR_RETURN(const std::vector<int64_t> symbols, BindSymbols(graph_, arguments));
    const Specialization call = specializer_.Classify(symbols, arguments.inputs);
    // A plugin that does not support a fused kernel may still support its ops one by one.
    for (bool fuse : {true, false}) {
      std::shared_ptr<const Plan> plan = plans_.Find({call.signature, fuse});
      if (!plan) {
        XF_ASSIGN_OR_RETURN(Plan made, MakePlan(specializer_.Apply(call),
                                                {device_.max_arguments(), fuse}, numerics_));
        plan = plans_.Add({call.signature, fuse}, std::make_shared<Plan>(std::move(made)));
      }
      XF_ASSIGN_OR_RETURN(std::shared_ptr<BoundPlan> bound,
                          BoundPlan::Bind(plan, symbols, call.values, arguments.inputs));
      const absl::Status status = bound->Compile(device_);
      if (status.ok()) return bound;
      if (!fuse || !absl::IsUnimplemented(status)) return status;
    }
    return absl::InternalError("no plan was made");
  }

  absl::Status CheckAddresses(absl::Span<const Tensor> inputs) const {
    const bool on_host = offload_ || device_.host_memory();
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

  // Sweeps the inputs in order of address, so that only those whose spans meet are compared.
  absl::Status CheckOverlap(absl::Span<const Tensor> inputs) const {
    absl::InlinedVector<std::pair<uintptr_t, int>, 16> starts;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      starts.emplace_back(reinterpret_cast<uintptr_t>(inputs[i].base) + inputs[i].offset, i);
    }
    std::sort(starts.begin(), starts.end());
    for (auto first = starts.begin(); first != starts.end(); ++first) {
      const int a = first->second;
      const uintptr_t end = first->first + inputs[a].span_bytes();
      for (auto second = first + 1; second != starts.end() && second->first < end; ++second) {
        const int b = second->second;
        if ((updated_[a] || updated_[b]) && MayOverlap(inputs[a], inputs[b])) {
          return absl::FailedPreconditionError(
              absl::StrCat("input ", updated_[a] ? a : b,
                           " is updated, and shares memory with input ", updated_[a] ? b : a));
        }
      }
    }
    return absl::OkStatus();
  }

  const Graph graph_;
  Device& device_;
  const Numerics numerics_;
  const bool offload_;
  const Specializer specializer_;
  std::vector<bool> updated_;
  RecentMap<std::pair<Signature, bool>, Plan> plans_{32};
  RecentMap<CallKey, BoundPlan> bound_plans_{256};
};

Program::Program(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Program::~Program() = default;

absl::StatusOr<std::unique_ptr<Program>> Program::Create(Graph graph, Device* device,
                                                         const CompileOptions& options) {
  XF_RETURN_IF_ERROR(graph.status());
  if (!device) return Invalid("a program needs a device");
  return std::unique_ptr<Program>(
      new Program(std::make_unique<Impl>(std::move(graph), *device, options)));
}

const Graph& Program::graph() const { return impl_->graph(); }
Device* Program::device() const { return &impl_->device(); }

absl::StatusOr<std::vector<Tensor>> Program::Run(const Arguments& arguments, Host* host) const {
  Host standalone;
  return impl_->Run(arguments, host ? *host : standalone);
}

absl::StatusOr<std::vector<PlannedLaunch>> PlanLaunches(const Graph& graph,
                                                        const Arguments& arguments,
                                                        const CompileOptions& options) {
  XF_ASSIGN_OR_RETURN(std::vector<int64_t> symbols, BindSymbols(graph, arguments));
  const Specializer specializer(graph);
  const Specialization call = specializer.Classify(symbols, arguments.inputs);
  XF_ASSIGN_OR_RETURN(Plan made, MakePlan(specializer.Apply(call), {}, options.numerics));
  XF_ASSIGN_OR_RETURN(const std::unique_ptr<BoundPlan> bound,
                      BoundPlan::Bind(std::make_shared<Plan>(std::move(made)), std::move(symbols),
                                      call.values, arguments.inputs));
  const Plan& plan = bound->plan();
  std::vector<PlannedLaunch> launches;
  for (int index = 0; index < std::ssize(plan.launches); ++index) {
    const auto& [values, idle, usual] = bound->launch(index);
    if (idle) continue;
    PlannedLaunch launch{usual.info,
                         plan.launches[index].kernel,
                         values,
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
