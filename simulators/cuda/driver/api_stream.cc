// Entry points for streams and events.

#include <algorithm>

#include "driver/capture.h"
#include "driver/state.h"

namespace crossfuse::cudasim {
namespace {

bool Reached(const Milestone& milestone) {
  return milestone.stream == nullptr || milestone.stream->done >= milestone.count;
}

// A poll finds unfinished work unfinished, and then lets it run, so that polling loops end.
void Poll(const std::vector<Milestone>& milestones) {
  if (std::all_of(milestones.begin(), milestones.end(), Reached)) return;
  for (const Milestone& milestone : milestones) WaitFor(milestone);
  throw Fault{CUDA_ERROR_NOT_READY};
}

std::vector<Milestone> AllWorkBefore(CUstream handle) {
  const std::shared_ptr<Stream> stream = FindStream(handle);
  RequireNotCapturing(*stream, "a wait for the stream, or a query of it,");
  RequireSafeFromCapture();
  std::vector<Milestone> milestones;
  if (stream == stream->context->legacy_stream) milestones = ImplicitWaits(*stream);
  milestones.push_back(End(stream));
  return milestones;
}

Event& FindEvent(CUevent handle) {
  Event& event = *TheDriver().events.Get(handle);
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
    *handle = TheDriver().streams.Add(std::move(stream));
  });
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return cuStreamCreateWithPriority(handle, flags, 0);
}

CUresult cuStreamDestroy(CUstream handle) {
  return Call(__func__, [&] {
    RequireNotCapturing(*TheDriver().streams.Get(handle), "destroying the stream");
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
    for (const Milestone& milestone : AllWorkBefore(handle)) WaitFor(milestone);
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
    const Milestone& milestone = FindEvent(event).milestone;
    if (!Reached(milestone)) Enqueue(stream, nullptr, {milestone});
  });
}

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return Call(__func__, [&] {
    Required(handle);
    if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) {
      Fail(CUDA_ERROR_INVALID_VALUE, "unsupported flags %u", flags);
    }
    *handle = TheDriver().events.Add(std::make_shared<Event>(Event{&CurrentContext(), flags}));
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return Call(__func__, [&] {
    TheDriver().events.Get(handle);
    TheDriver().events.Remove(handle);
  });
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
    event.milestone = End(stream);
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return Call(__func__, [&] {
    const Milestone& milestone = ObserveEvent(handle).milestone;
    if (!Reached(milestone)) WaitFor(milestone);
  });
}

CUresult cuEventQuery(CUevent handle) {
  return Call(__func__, [&] { Poll({ObserveEvent(handle).milestone}); });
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
    Poll({start.milestone, end.milestone});
    Required(milliseconds) =
        std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  });
}

}  // extern "C"
}  // namespace crossfuse::cudasim
