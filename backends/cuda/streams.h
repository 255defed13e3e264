// The streams extension: CUDA's streams and events.
#pragma once

#include "context.h"
#include "crossfuse/device_api/plugin.h"

namespace crossfuse::cuda {

class CudaStreams final : public plugin::Streams {
 public:
  explicit CudaStreams(PrimaryContext& context) : context_(context), driver_(context.driver()) {}

  absl::StatusOr<xf_stream> CreateStream() override {
    CUstream stream = nullptr;
    XF_RETURN_IF_ERROR(context_.Call<RelaxedContext>("creating a stream", driver_.create_stream,
                                                     &stream, CU_STREAM_NON_BLOCKING));
    return stream;
  }

  void DestroyStream(xf_stream stream) override {
    const RelaxedContext scope(context_);
    driver_.destroy_stream(static_cast<CUstream>(stream));
  }

  absl::StatusOr<bool> IsCapturing(xf_stream stream) override {
    const ScopedContext scope(context_);
    XF_RETURN_IF_ERROR(scope.status());
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = driver_.is_capturing(static_cast<CUstream>(stream), &status);
    // The legacy stream answers so while a stream that it would wait for is being captured.
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
    XF_RETURN_IF_ERROR(driver_.Check(result, "asking whether the stream is being captured"));
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  absl::StatusOr<xf_event> CreateEvent() override {
    CUevent event = nullptr;
    XF_RETURN_IF_ERROR(context_.Call<RelaxedContext>("creating an event", driver_.create_event,
                                                     &event, CU_EVENT_DEFAULT));
    return event;
  }

  void DestroyEvent(xf_event event) override {
    const RelaxedContext scope(context_);
    driver_.destroy_event(static_cast<CUevent>(event));
  }

  absl::Status Record(xf_event event, xf_stream stream) override {
    return context_.Call<ScopedContext>("recording an event", driver_.record_event,
                                        static_cast<CUevent>(event), static_cast<CUstream>(stream));
  }

  absl::StatusOr<double> ElapsedSeconds(xf_event start, xf_event end) override {
    const auto first = static_cast<CUevent>(start), last = static_cast<CUevent>(end);
    XF_RETURN_IF_ERROR(
        context_.Call<RelaxedContext>("waiting for an event", driver_.synchronize_event, last));
    float milliseconds = 0;
    XF_RETURN_IF_ERROR(context_.Call<RelaxedContext>(
        "reading the time between two events", driver_.elapsed_time, &milliseconds, first, last));
    return 1e-3 * milliseconds;
  }

 private:
  PrimaryContext& context_;
  const Driver& driver_;
};

}  // namespace crossfuse::cuda
