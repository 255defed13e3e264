// The run-time checks of a launch, and the errors that their failures stand for.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "crossfuse/device_api/kernel.h"
#include "crossfuse/graph.h"
#include "runtime/fault_monitor.h"

namespace crossfuse {

struct LaunchChecks {
  struct Check {
    int origin = -1;  // Its node in the user's graph, or -1 if it cannot fail.
    bool is_index = false;
    std::string message;        // With places for the value and the size.
    std::string vague_message;  // For when the value is not known.
  };

  // `first` is where the launch's records begin among those of a run.
  static absl::StatusOr<LaunchChecks> For(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                          const Graph& graph, Device& device, int first);

  bool can_fail() const { return !checks.empty(); }
  // Names every check that may be behind a fault which the plugin only flagged.
  absl::Status Candidates(const absl::Status& flagged) const;

  std::vector<Check> checks;  // In the order of the ABI. Empty if none can fail.
  int first = 0;
  xf_pointer fatal_records = {};  // Null if the device has none.
};

// The records that one run gives to the launches that it waits for.
class CheckRecords {
 public:
  // `count` is for all of the run's launches. Nothing is allocated until one needs it.
  CheckRecords(Device& device, int count) : device_(device), count_(count) {}

  absl::StatusOr<xf_pointer> For(const LaunchChecks& launch);
  // The error of these launches, which have ended. Of several it is that of the earliest node,
  // since later ones may have failed only on what that one gave them.
  absl::Status Failure(absl::Span<const LaunchChecks* const> launches) const;

 private:
  Device& device_;
  const int count_;
  absl::InlinedVector<xf_check, 4> on_host_;
  std::shared_ptr<const MappedChecks> mapped_;
};

}  // namespace crossfuse
