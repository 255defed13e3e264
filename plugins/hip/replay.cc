#include "replay.h"

#include <utility>

namespace crossfuse::hip {
namespace {

// Each update of a node takes memory for its arguments, which only the instance's end gives back.
// So a graph is built anew after so many updates for each of its launches.
constexpr size_t kMostUpdates = 64;

class LaunchList : public plugin::Recording {
 public:
  LaunchList(const Context& context, absl::Span<const plugin::RecordedLaunch> launches)
      : context_(context), calls_(launches.size()) {
    for (size_t i = 0; i < launches.size(); ++i) {
      executables_.push_back(static_cast<const HipExecutable*>(launches[i].executable));
      executables_[i]->Bind(launches[i].args, calls_[i]);
    }
  }

  absl::Status Update(int position, const xf_launch_args& args) override {
    executables_.at(position)->Bind(args, calls_[position]);
    return absl::OkStatus();
  }

  absl::Status Launch(xf_stream stream, int32_t& failed) override {
    const ScopedDevice scope(context_.hip, context_.index);
    XF_RETURN_IF_ERROR(scope.status());
    for (size_t i = 0; i < calls_.size(); ++i) {
      for (const hipKernelNodeParams& kernel : calls_[i].kernels()) {
        const hipError_t result = Start(context_.hip, kernel, stream);
        if (result == hipSuccess) continue;
        failed = static_cast<int32_t>(i);
        return context_.hip.Error(result, "launching a kernel");
      }
    }
    return context_.faults.Take();
  }

 protected:
  const Context& context_;
  std::vector<const HipExecutable*> executables_;
  std::vector<Calls> calls_;
};

// It is built node by node, and not by capturing a stream, so that each launch's nodes are known
// and no other thread's calls are restricted meanwhile.
class Graph final : public LaunchList {
 public:
  using LaunchList::LaunchList;
  ~Graph() override { Destroy(); }

  absl::Status Build() {
    Destroy();
    const Driver& hip = context_.hip;
    const ScopedDevice scope(hip, context_.index, /*relax_capture=*/true);
    XF_RETURN_IF_ERROR(scope.status());
    XF_RETURN_IF_ERROR(hip.Check(hip.hipGraphCreate(&graph_, 0), "creating a graph"));
    hipGraphNode_t previous = nullptr;
    for (const Calls& calls : calls_) {
      std::vector<hipGraphNode_t>& nodes = nodes_.emplace_back();
      for (const hipKernelNodeParams& kernel : calls.kernels()) {
        XF_RETURN_IF_ERROR(hip.Check(
            hip.hipGraphAddKernelNode(&nodes.emplace_back(), graph_, previous ? &previous : nullptr,
                                      previous ? 1 : 0, &kernel),
            "adding a kernel to a graph"));
        previous = nodes.back();
      }
    }
    return hip.Check(hip.hipGraphInstantiate(&instance_, graph_, nullptr, nullptr, 0),
                     "instantiating a graph");
  }

  absl::Status Update(int position, const xf_launch_args& args) override {
    XF_RETURN_IF_ERROR(LaunchList::Update(position, args));
    if (++updates_ > kMostUpdates * calls_.size()) return Build();
    const Driver& hip = context_.hip;
    const ScopedDevice scope(hip, context_.index, /*relax_capture=*/true);
    XF_RETURN_IF_ERROR(scope.status());
    for (size_t i = 0; i < nodes_[position].size(); ++i) {
      XF_RETURN_IF_ERROR(
          hip.Check(hip.hipGraphExecKernelNodeSetParams(instance_, nodes_[position][i],
                                                        &calls_[position].kernels()[i]),
                    "updating a graph"));
    }
    return absl::OkStatus();
  }

  absl::Status Launch(xf_stream stream, int32_t&) override {
    const Driver& hip = context_.hip;
    const ScopedDevice scope(hip, context_.index);
    XF_RETURN_IF_ERROR(scope.status());
    XF_RETURN_IF_ERROR(hip.Check(hip.hipGraphLaunch(instance_, static_cast<hipStream_t>(stream)),
                                 "launching a graph"));
    return context_.faults.Take();
  }

 private:
  // An instance that is still running is freed when it ends.
  void Destroy() {
    const Driver& hip = context_.hip;
    const ScopedDevice scope(hip, context_.index, /*relax_capture=*/true);
    if (instance_) hip.Try(hip.hipGraphExecDestroy(std::exchange(instance_, nullptr)));
    if (graph_) hip.Try(hip.hipGraphDestroy(std::exchange(graph_, nullptr)));
    nodes_.clear();
    updates_ = 0;
  }

  hipGraph_t graph_ = nullptr;  // An update names a node of this, so it outlives instantiation.
  hipGraphExec_t instance_ = nullptr;
  std::vector<std::vector<hipGraphNode_t>> nodes_;  // By launch.
  size_t updates_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<plugin::Recording>> HipRecorder::Record(
    xf_replay_mode mode, absl::Span<const plugin::RecordedLaunch> launches) {
  if (mode == XF_REPLAY_LAUNCHES) return std::make_unique<LaunchList>(context_, launches);
  if (mode != XF_REPLAY_GRAPH) return absl::UnimplementedError("it knows no such mode of replay");
  // Earlier releases free an instance at once, even if it is running.
  if (!context_.hip.IsAtLeast(6, 2)) return absl::UnimplementedError("graphs need ROCm 6.2");
  auto graph = std::make_unique<Graph>(context_, launches);
  XF_RETURN_IF_ERROR(graph->Build());
  return graph;
}

}  // namespace crossfuse::hip
