// The replay extension: launches as a list of prepared calls, or as one chain in a CUDA graph.
#pragma once

#include "context.h"
#include "crossfuse/codegen/simt/plugin.h"
#include "target.h"

namespace crossfuse::cuda {

class CudaRecorder final : public plugin::Recorder {
 public:
  CudaRecorder(PrimaryContext& context, const simt::FaultWords& faults, const Target& target)
      : context_(context), faults_(faults), target_(target) {}

  std::string Variant(absl::string_view variant) override;
  absl::StatusOr<std::unique_ptr<plugin::Recording>> Record(
      xf_replay_mode mode, absl::Span<const plugin::RecordedLaunch> launches) override;

 private:
  PrimaryContext& context_;
  const simt::FaultWords& faults_;
  const Target& target_;
};

}  // namespace crossfuse::cuda
