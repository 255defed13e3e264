// The surroundings in which a case runs.
#pragma once

#include <vector>

#include "crossfuse/program.h"

namespace crossfuse::conformance {

// Records launches, and serves the one call that a case may make.
class CaseHost : public Host {
 public:
  explicit CaseHost(Device& device) : memory_(device.host_memory() ? nullptr : &device) {}

  // Where the case's tensors live: the device, or null if it works on host memory.
  Device* memory() const { return memory_; }
  const std::vector<LaunchInfo>& launches() const { return launches_; }

  // Copies a host tensor there, keeping its alignment and all the memory before its last element.
  absl::StatusOr<Tensor> Place(const Tensor& input);

  absl::Status Call(int index, absl::string_view name, absl::Span<const Tensor> operands,
                    absl::Span<const int64_t> symbols, absl::Span<Tensor> results) override;
  void OnLaunch(const LaunchInfo& launch) override { launches_.push_back(launch); }

 private:
  Device* memory_;
  std::vector<LaunchInfo> launches_;
};

}  // namespace crossfuse::conformance
