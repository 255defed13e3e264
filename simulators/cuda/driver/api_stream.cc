// Entry points for streams and events.

#include <algorithm>

#include "driver/capture.h"
#include "driver/state.h"

namespace crossfuse::cudasim {
namespace {

bool Reached(const SyncPoint& point) {
  return point.stream == nullptr || point.stream->done >= point.count;
}

// A poll finds unfinished work unfinished, and then lets it run, so that polling loops end.
void Poll(const std::vector<SyncPoint>& points) {
  if (std::all_of(points.begin(), points.end(), Reached)) return;
  for (const SyncPoint& point : points) WaitFor(point);
  throw Fault{CUDA_ERROR_NOT_READY};
}

std::vector<SyncPoint> AllWorkBefore(CUstream handle) {
  const std::shared_ptr<Stream> stream = FindStream(handle);
  RequireNotCapturing(*stream, "a wait for the stream, or a query of it,");
  RequireSafeFromCapture();
  std::vector<SyncPoint> points;
  if (stream == stream->context->legacy_stream) points = ImplicitWaits(*stream);
  points.push_back(End(stream));
  return points;
}

Event& FindEvent(CUevent handle) {
  Event& event = TheDriver().events[handle];
  Usable(*event.context);
  return event;
}

// An event that the host is about to wait for or ask about.
const Event& ObserveEvent(CUevent handle) {
  const Event& event = FindEvent(handle);
  RequireNotCapturing(event);
  RequireSafeFromCapture();
  return event;
}

}  // namespace

extern "C" {

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int priority) {
  return Call("cuStreamCreate", [&] {
    Required(handle);
    if (flags > CU_STREAM_NON_BLOCKING) Fail(CUDA_ERROR_INVALID_VALUE, "unknown flags %u", flags);
    std::shared_ptr<Stream> stream = NewStream(CurrentContext(), flags);
    stream->priority = std::clamp(priority, -5, 0);
    *handle = TheDriver().streams.AddShared(std::move(stream));
  });
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return cuStreamCreateWithPriority(handle, flags, 0);
}

CUresult cuStreamDestroy(CUstream handle) {
  return Call(__func__, [&] {
    RequireNotCapturing(TheDriver().streams[handle], "destroying the stream");
    TheDriver().streams.Remove(handle);
  });
}

CUresult cuStreamGetFlags(CUstream handle, unsigned* flags) {
  return Call(__func__, [&] { Required(flags) = FindStream(handle)->flags; });
}

CUresult cuStreamGetPriority(CUstream handle, int* priority) {
  return Call(__func__, [&] { Required(priority) = FindStream(handle)->priority; });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return Call(__func__, [&] {
    Required(context) = reinterpret_cast<CUcontext>(FindStream(handle)->context);
  });
}

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext* context, CUgreenCtx* green_context) {
  if (green_context != nullptr) *green_context = nullptr;
  return cuStreamGetCtx(handle, context);
}

CUresult cuStreamSynchronize(CUstream handle) {
  return Call(__func__, [&] {
    for (const SyncPoint& point : AllWorkBefore(handle)) WaitFor(point);
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return Call(__func__, [&] { Poll(AllWorkBefore(handle)); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  return Call(__func__, [&] {
    const std::shared_ptr<Stream> stream = FindStream(handle);
    if (flags != 0) Fail(CUDA_ERROR_INVALID_VALUE, "external events are not simulated");
    if (CaptureEventWait(stream, FindEvent(event))) return;
    const SyncPoint& point = FindEvent(event).point;
    if (!Reached(point)) Enqueue(stream, nullptr, {point});
  });
}

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return Call(__func__, [&] {
    Required(handle);
    if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) {
      Fail(CUDA_ERROR_INVALID_VALUE, "unsupported flags %u", flags);
    }
    *handle = TheDriver().events.Add({&CurrentContext(), flags});
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return Call(__func__, [&] { TheDriver().events.Remove(handle); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return Call(__func__, [&] {
    Event& event = FindEvent(handle);
    const std::shared_ptr<Stream> stream = FindStream(stream_handle);
    if (event.context != stream->context) {
      Fail(CUDA_ERROR_INVALID_HANDLE, "the event and the stream belong to different contexts");
    }
    if (CaptureEventRecord(event, *stream)) return;
    event.time = std::make_shared<Event::Time>();
    Enqueue(stream, [time = event.time] { *time = std::chrono::steady_clock::now(); });
    event.point = End(stream);
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return Call(__func__, [&] {
    const SyncPoint& point = ObserveEvent(handle).point;
    if (!Reached(point)) WaitFor(point);
  });
}

CUresult cuEventQuery(CUevent handle) {
  return Call(__func__, [&] { Poll({ObserveEvent(handle).point}); });
}

// This is the time that the simulation took, which says nothing about a GPU.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start_handle, CUevent end_handle) {
  return Call(__func__, [&] {
    const Event &start = ObserveEvent(start_handle), &end = ObserveEvent(end_handle);
    if (!start.time || !end.time || ((start.flags | end.flags) & CU_EVENT_DISABLE_TIMING)) {
      Fail(CUDA_ERROR_INVALID_HANDLE, "an event was never recorded, or has timing disabled");
    }
    if (start.context != end.context) {
      Fail(CUDA_ERROR_INVALID_HANDLE, "the events belong to different contexts");
    }
    Poll({start.point, end.point});
    Required(milliseconds) =
        std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  });
}

}  // extern "C"
}  // namespace crossfuse::cudasim
