// One launch of a plan, ready to run at one set of sizes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "crossfuse/program.h"
#include "runtime/abi_call.h"
#include "runtime/executables.h"
#include "runtime/fault_monitor.h"

namespace crossfuse {

class Tuner;

using Alignments = absl::InlinedVector<int32_t, 16>;

// The same error, naming the kernel that it came from.
inline absl::Status InKernel(const absl::Status& status, absl::string_view name) {
  if (status.ok()) return status;
  return absl::Status(status.code(), absl::StrCat(status.message(), " (in kernel ", name, ")"));
}

// What a call gives to a launch.
struct LaunchOperands {
  absl::InlinedVector<xf_pointer, 16> buffers;
  absl::InlinedVector<uint64_t, 8> scalars;
  xf_pointer workspace = {};
  xf_stream stream = nullptr;
  xf_pointer checks = {};
};

struct PreparedLaunch {
  struct alignas(16) Block {
    char bytes[16];
  };

  absl::Status Run(const LaunchOperands& operands) const {
    if (info.device->host_memory()) return CallPlugin(operands);
    return info.device->faults().Launch([&] { return CallPlugin(operands); });
  }
  // Waits for the launch too: see FaultMonitor.
  absl::Status RunAlone(const LaunchOperands& operands) const {
    return info.device->faults().LaunchAlone([&] { return CallPlugin(operands); }, operands.stream);
  }
  absl::Status CallPlugin(const LaunchOperands& operands) const {
    const xf_launch_args args{sizeof(args),
                              {record.data(), record_size},
                              operands.buffers.data(),
                              operands.scalars.data(),
                              operands.workspace,
                              operands.stream,
                              operands.checks};
    const Device& device = *info.device;
    return CallAbi(device.id(), device.plugin().table().launch, device.handle(), executable.get(),
                   &args);
  }

  Alignments alignments;  // Of the buffers that it may run on.
  std::string variant;
  Executable executable;
  std::vector<Block> record;
  size_t record_size = 0;
  int64_t workspace_size = 0;
  LaunchInfo info;
  // If this is not null, the variant only stands in until the tuner has found the fastest.
  std::shared_ptr<Tuner> tuner;
};

}  // namespace crossfuse
