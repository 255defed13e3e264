// The streams extension: CUDA's streams and events.
#pragma once

#include "context.h"
#include "crossfuse/device_api/plugin.h"

namespace crossfuse::cuda {

class CudaStreams final : public plugin::Streams {
 public:
  explicit CudaStreams(PrimaryContext& context) : context_(context), driver_(context.driver()) {}

  absl::StatusOr<xf_stream> CreateStream() override;
  void DestroyStream(xf_stream stream) override;
  absl::StatusOr<bool> IsCapturing(xf_stream stream) override;
  absl::StatusOr<xf_event> CreateEvent() override;
  void DestroyEvent(xf_event event) override;
  absl::Status Record(xf_event event, xf_stream stream) override;
  absl::StatusOr<double> ElapsedSeconds(xf_event start, xf_event end) override;

 private:
  PrimaryContext& context_;
  const Driver& driver_;
};

}  // namespace crossfuse::cuda
