// What PyTorch's profiler and `explain` see of a run.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "bindings.h"
#include "crossfuse/internal/timing.h"

namespace crossfuse::python {

// A graph's nodes as the user knows them. `origins` is None, or has a method `ops` that lists the
// name of each of the user's ops with the first node that came of it.
class Sources {
 public:
  Sources(const Graph& graph, nb::object origins) : graph_(graph), origins_(std::move(origins)) {}

  const Graph& graph() const { return graph_; }
  nb::handle origins() const { return origins_; }

  // This needs Python's lock, and must come before NameOf, which does not.
  void Load() const;
  // Such as "crossfuse::fused_addmm_gelu".
  std::string NameOf(const LaunchInfo& launch, const LaunchOrigin& origin) const;

 private:
  const Graph& graph_;
  nb::object origins_;
  mutable std::optional<std::vector<std::pair<int, std::string>>> ops_;
};

class RunTracer final : public Tracer {
 public:
  // Whether anything is watching runs now. It costs a look in a dictionary.
  static bool IsWanted();

  explicit RunTracer(const Sources& sources);

  void BeginLaunch(const LaunchInfo& launch, const LaunchOrigin& origin) override;
  void EndLaunch() override;
  std::vector<TimedLaunch>* timings() override { return timer_ ? &launches_ : nullptr; }

  // Makes the graph's call number `index`. `device` is null unless that works on its `stream`.
  absl::Status Call(int index, nb::handle fallback, Device* device, xf_stream stream,
                    absl::FunctionRef<absl::Status()> call);
  // Hands the times to whoever has asked for them.
  void Report() const;

 private:
  const Sources& sources_;
  const bool is_profiled_;
  void* range_ = nullptr;
  nb::object timer_;
  std::vector<TimedLaunch> launches_;
  nb::list calls_;
};

}  // namespace crossfuse::python
