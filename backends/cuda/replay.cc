#include "replay.h"

#include "executable.h"

namespace crossfuse::cuda {
namespace {

constexpr int kFirstWithDependentLaunch = 90;

// A launch of a recording, and where its device kernels begin among all.
struct Member {
  const CudaExecutable* executable;
  size_t first_kernel;
};

class LaunchList final : public plugin::Recording {
 public:
  LaunchList(PrimaryContext& context, const simt::FaultWords& faults)
      : context_(context), faults_(faults) {}

  absl::Status Append(const CudaExecutable& executable, const xf_launch_args& args) {
    members_.push_back({&executable, kernels_.size()});
    std::vector<uint64_t>& values = values_.emplace_back(executable.parameter_count());
    std::vector<void*>& pointers = pointers_.emplace_back();
    for (uint64_t& value : values) pointers.push_back(&value);
    XF_RETURN_IF_ERROR(executable.ForEachKernel(args, [&](CUDA_KERNEL_NODE_PARAMS kernel) {
      kernel.kernelParams = pointers.data();
      kernels_.push_back({kernel, executable.chained(), static_cast<int>(members_.size() - 1)});
      return CUDA_SUCCESS;
    }));
    return Update(static_cast<int>(members_.size() - 1), args);
  }

  absl::Status Update(int position, const xf_launch_args& args) override {
    std::vector<uint64_t>& values = values_.at(position);
    return members_[position].executable->ForEachKernel(args, [&](const auto& kernel) {
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = *static_cast<const uint64_t*>(kernel.kernelParams[i]);
      }
      return CUDA_SUCCESS;
    });
  }

  absl::Status Launch(xf_stream stream, int32_t& failed) override {
    const ScopedContext scope(context_);
    XF_RETURN_IF_ERROR(scope.status());
    for (const Entry& entry : kernels_) {
      const CUresult result = Start(context_.driver(), entry.kernel, entry.chained, stream);
      if (result == CUDA_SUCCESS) continue;
      failed = entry.position;
      return context_.driver().Error(result, "launching a kernel");
    }
    return faults_.Take();
  }

 private:
  struct Entry {
    CUDA_KERNEL_NODE_PARAMS kernel;
    bool chained;
    int position;
  };

  PrimaryContext& context_;
  const simt::FaultWords& faults_;
  std::vector<Entry> kernels_;
  std::vector<Member> members_;
  std::vector<std::vector<uint64_t>> values_;  // Each member's, which its kernels share.
  std::vector<std::vector<void*>> pointers_;   // To those.
};

// It is built node by node, and not by capturing a stream, so that each launch's nodes are known
// and no other thread's calls are restricted meanwhile.
class Graph final : public plugin::Recording {
 public:
  Graph(PrimaryContext& context, const simt::FaultWords& faults)
      : context_(context), driver_(context.driver()), faults_(faults) {}

  // A graph that is still running is freed when it ends.
  ~Graph() override {
    const RelaxedContext scope(context_);
    if (instance_) driver_.destroy_instance(instance_);
    if (graph_) driver_.destroy_graph(graph_);
  }

  absl::Status Build(absl::Span<const plugin::RecordedLaunch> launches) {
    const RelaxedContext scope(context_);
    XF_RETURN_IF_ERROR(scope.status());
    XF_RETURN_IF_ERROR(driver_.Check(driver_.create_graph(&graph_, 0), "creating a graph"));
    for (const auto& [given, args] : launches) {
      const auto* executable = static_cast<const CudaExecutable*>(given);
      members_.push_back({executable, nodes_.size()});
      XF_RETURN_IF_ERROR(executable->ForEachKernel(args, [&](const CUDA_KERNEL_NODE_PARAMS& node) {
        return Append(node, executable->chained());
      }));
    }
    return driver_.Check(driver_.instantiate(&instance_, graph_, 0), "instantiating a graph");
  }

  absl::Status Update(int position, const xf_launch_args& args) override {
    const RelaxedContext scope(context_);
    XF_RETURN_IF_ERROR(scope.status());
    size_t next = members_.at(position).first_kernel;
    return members_[position].executable->ForEachKernel(
        args, [&](const CUDA_KERNEL_NODE_PARAMS& node) {
          return driver_.update_node(instance_, nodes_.at(next++), &node);
        });
  }

  absl::Status Launch(xf_stream stream, int32_t&) override {
    XF_RETURN_IF_ERROR(context_.Call<ScopedContext>("launching a graph", driver_.launch_graph,
                                                    instance_, static_cast<CUstream>(stream)));
    return faults_.Take();
  }

 private:
  CUresult Append(const CUDA_KERNEL_NODE_PARAMS& parameters, bool starts_early) {
    CUgraphNode previous = nodes_.empty() ? nullptr : nodes_.back();
    const bool waits = previous && !starts_early;
    CUgraphNode& node = nodes_.emplace_back();
    const CUresult result =
        driver_.add_node(&node, graph_, waits ? &previous : nullptr, waits ? 1 : 0, &parameters);
    if (result != CUDA_SUCCESS || !previous || waits) return result;
    const CUgraphEdgeData edge = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                  .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    return driver_.add_edges(graph_, &previous, &node, &edge, 1);
  }

  PrimaryContext& context_;
  const Driver& driver_;
  const simt::FaultWords& faults_;
  CUgraph graph_ = nullptr;  // An update names a node of this, so it outlives instantiation.
  CUgraphExec instance_ = nullptr;
  std::vector<CUgraphNode> nodes_;
  std::vector<Member> members_;
};

}  // namespace

std::string CudaRecorder::Variant(absl::string_view variant) {
  const Driver& driver = context_.driver();
  const bool chains = target_.architecture >= kFirstWithDependentLaunch && driver.add_edges;
  return absl::StrCat(chains ? simt::kChained : "", variant);
}

absl::StatusOr<std::unique_ptr<plugin::Recording>> CudaRecorder::Record(
    xf_replay_mode mode, absl::Span<const plugin::RecordedLaunch> launches) {
  for (const plugin::RecordedLaunch& launch : launches) {
    if (dynamic_cast<const CudaExecutable*>(launch.executable)) continue;
    return absl::UnimplementedError("a library's call cannot be recorded");
  }
  if (mode == XF_REPLAY_LAUNCHES) {
    auto list = std::make_unique<LaunchList>(context_, faults_);
    for (const auto& [executable, args] : launches) {
      XF_RETURN_IF_ERROR(list->Append(*static_cast<const CudaExecutable*>(executable), args));
    }
    return list;
  }
  if (mode != XF_REPLAY_GRAPH) return absl::UnimplementedError("it knows no such mode of replay");
  auto recording = std::make_unique<Graph>(context_, faults_);
  XF_RETURN_IF_ERROR(recording->Build(launches));
  return recording;
}

}  // namespace crossfuse::cuda
