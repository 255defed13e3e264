#include "streams.h"

#include "crossfuse/device_api/status.h"

namespace crossfuse::cuda {

absl::StatusOr<xf_stream> CudaStreams::CreateStream() {
  const RelaxedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  CUstream stream = nullptr;
  XF_RETURN_IF_ERROR(
      driver_.Check(driver_.create_stream(&stream, CU_STREAM_NON_BLOCKING), "creating a stream"));
  return stream;
}

void CudaStreams::DestroyStream(xf_stream stream) {
  const RelaxedContext scope(context_);
  driver_.destroy_stream(static_cast<CUstream>(stream));
}

absl::StatusOr<bool> CudaStreams::IsCapturing(xf_stream stream) {
  const ScopedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver_.is_capturing(static_cast<CUstream>(stream), &status);
  // The legacy stream answers so while a stream that it would wait for is being captured.
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  XF_RETURN_IF_ERROR(driver_.Check(result, "asking whether the stream is being captured"));
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

absl::StatusOr<xf_event> CudaStreams::CreateEvent() {
  const RelaxedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  CUevent event = nullptr;
  XF_RETURN_IF_ERROR(
      driver_.Check(driver_.create_event(&event, CU_EVENT_DEFAULT), "creating an event"));
  return event;
}

void CudaStreams::DestroyEvent(xf_event event) {
  const RelaxedContext scope(context_);
  driver_.destroy_event(static_cast<CUevent>(event));
}

absl::Status CudaStreams::Record(xf_event event, xf_stream stream) {
  const ScopedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  return driver_.Check(
      driver_.record_event(static_cast<CUevent>(event), static_cast<CUstream>(stream)),
      "recording an event");
}

absl::StatusOr<double> CudaStreams::ElapsedSeconds(xf_event start, xf_event end) {
  const RelaxedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  XF_RETURN_IF_ERROR(
      driver_.Check(driver_.synchronize_event(static_cast<CUevent>(end)), "waiting for an event"));
  float milliseconds = 0;
  XF_RETURN_IF_ERROR(driver_.Check(
      driver_.elapsed_time(&milliseconds, static_cast<CUevent>(start), static_cast<CUevent>(end)),
      "reading the time between two events"));
  return 1e-3 * milliseconds;
}

}  // namespace crossfuse::cuda
