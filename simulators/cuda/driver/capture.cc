// The rules of stream capture, and the entry points for captures.

#include "driver/capture.h"

#include <algorithm>
#include <utility>

namespace crossfuse::cudasim {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

[[noreturn]] void Invalidate(Capture& capture, CUresult code, const std::string& why) {
  capture.invalidated = true;
  throw Fault{code, why};
}

Capture& Active(Capture& capture) {
  if (capture.invalidated) {
    Fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture");
  }
  return capture;
}

// The capture that the legacy stream would implicitly wait for, or null.
Capture* CaptureBlocking(const Stream& stream) {
  if (&stream != stream.context->legacy_stream.get()) return nullptr;
  for (const std::shared_ptr<Stream>& other : stream.context->streams) {
    if (other->capture && !(other->flags & CU_STREAM_NON_BLOCKING)) return other->capture.get();
  }
  return nullptr;
}

void RequireNoImplicitCapture(const Stream& stream) {
  if (Capture* const capture = CaptureBlocking(stream)) {
    Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
               "the legacy stream was used while a blocking stream is capturing");
  }
}

void RequireMode(CUstreamCaptureMode mode) {
  if (static_cast<unsigned>(mode) > CU_STREAM_CAPTURE_MODE_RELAXED) {
    Fail(CUDA_ERROR_INVALID_VALUE, "there is no capture mode %d", mode);
  }
}

// Takes its own reference, since it drops the others.
void Finish(const std::shared_ptr<Capture> capture) {
  for (const std::shared_ptr<Stream>& stream : std::exchange(capture->streams, {})) {
    stream->capture = nullptr;
    stream->captured_tail.clear();
  }
  std::erase(TheDriver().captures, capture);
}

// Whether the origin stream waits, directly or not, for every node.
bool IsJoined(const Capture& capture) {
  const std::vector<Graph::Node>& nodes = capture.graph.nodes;
  std::vector<bool> reached(nodes.size());
  for (int node : capture.origin->captured_tail) reached[node] = true;
  for (size_t i = nodes.size(); i-- > 0;) {
    if (!reached[i]) return false;
    for (int earlier : nodes[i].after) reached[earlier] = true;
  }
  return true;
}

CUstreamCaptureStatus StatusOf(const Stream& stream) {
  if (CaptureBlocking(stream) != nullptr) {
    Fail(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "a blocking stream is capturing");
  }
  if (stream.capture == nullptr) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

bool CaptureWork(Stream& stream, std::function<void()>& run) {
  RequireNoImplicitCapture(stream);
  if (stream.capture == nullptr) return false;
  std::vector<Graph::Node>& nodes = Active(*stream.capture).graph.nodes;
  const int node = static_cast<int>(nodes.size());
  nodes.push_back(
      {std::exchange(stream.captured_tail, {node}), [run = std::move(run)](bool) { run(); }});
  return true;
}

bool CaptureEventRecord(Event& event, Stream& stream) {
  if (stream.capture != nullptr) Active(*stream.capture);
  event.capture = stream.capture;
  event.captured_tail = stream.captured_tail;
  return stream.capture != nullptr;
}

bool CaptureEventWait(const std::shared_ptr<Stream>& stream, const Event& event) {
  RequireNoImplicitCapture(*stream);
  if (event.capture == nullptr) {
    if (stream->capture == nullptr) return false;
    if (event.point.stream == nullptr) return true;
    Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
               "a capturing stream cannot wait for an event from outside its capture");
  }
  if (event.capture->streams.empty()) {
    Fail(CUDA_ERROR_INVALID_VALUE, "the event was recorded in a capture that has ended");
  }
  if (stream == stream->context->legacy_stream) {
    Invalidate(*event.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
               "the legacy stream cannot join a capture");
  }
  if (stream->capture == nullptr) {
    Active(*event.capture).streams.push_back(stream);
    stream->capture = event.capture;
  } else if (stream->capture != event.capture) {
    event.capture->invalidated = true;
    Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE,
               "the event and the stream are in different captures");
  }
  Active(*stream->capture);
  std::ranges::copy(event.captured_tail, std::back_inserter(stream->captured_tail));
  return true;
}

void RequireSafeFromCapture() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  bool forbidden = false;
  for (const std::shared_ptr<Capture>& capture : TheDriver().captures) {
    if (capture->thread == std::this_thread::get_id()
            ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
            : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture->mode) {
      forbidden = capture->invalidated = true;
    }
  }
  if (forbidden) {
    Fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
         "during a capture this call needs the relaxed capture mode");
  }
}

void RequireNotCapturing(const Stream& stream, const char* action) {
  RequireNoImplicitCapture(stream);
  if (stream.capture == nullptr) return;
  Invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
             StrFormat("%s cannot be captured", action));
}

void RequireNotCapturing(const Event& event) {
  if (event.capture == nullptr) return;
  Invalidate(*event.capture, CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture");
}

void RequireNotCapturing(const Context& context) {
  for (const std::shared_ptr<Stream>& stream : context.streams) {
    if (stream->capture != nullptr) RequireNotCapturing(*stream, "a wait for the whole context");
  }
}

void AbandonCaptures(const Context& context) {
  for (const std::shared_ptr<Stream>& stream : context.streams) {
    if (stream->capture != nullptr) Finish(stream->capture);
  }
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Call(__func__, [&] {
    RequireMode(Required(mode));
    std::swap(*mode, thread_mode);
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return Call(__func__, [&] {
    RequireMode(mode);
    const std::shared_ptr<Stream> stream = FindStream(handle);
    if (stream == stream->context->legacy_stream) {
      Fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
    }
    if (stream->capture) Fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    stream->capture = std::make_shared<Capture>(Capture{.id = simulator::NextHandle(),
                                                        .mode = mode,
                                                        .thread = std::this_thread::get_id(),
                                                        .origin = stream.get(),
                                                        .streams = {stream},
                                                        .graph = {stream->context}});
    stream->capture->handle =
        TheDriver().graphs.AddShared({stream->capture, &stream->capture->graph});
    TheDriver().captures.push_back(stream->capture);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return Call(__func__, [&] {
    Required(graph) = nullptr;
    const std::shared_ptr<Stream> stream = FindStream(handle);
    const std::shared_ptr<Capture> capture = stream->capture;
    if (capture == nullptr) Fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    if (capture->origin != stream.get()) {
      Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
                 "the capture began on another stream");
    }
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        capture->thread != std::this_thread::get_id()) {
      Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
                 "the capture began on another thread");
    }
    const bool joined = IsJoined(*capture);
    Finish(capture);
    if (capture->invalidated || !joined) TheDriver().graphs.Remove(capture->handle);
    Active(*capture);
    if (!joined) {
      Fail(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "the stream did not wait for work that it forked");
    }
    *graph = capture->handle;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return Call(__func__, [&] { Required(status) = StatusOf(*FindStream(handle)); });
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** dependencies,
                                const CUgraphEdgeData** edges, size_t* count) {
  return Call(__func__, [&] {
    const std::shared_ptr<Stream> stream = FindStream(handle);
    if ((Required(status) = StatusOf(*stream)) != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (dependencies != nullptr || edges != nullptr || count != nullptr) {
      Fail(CUDA_ERROR_NOT_SUPPORTED, "a capture's dependencies are not simulated");
    }
    if (id != nullptr) *id = stream->capture->id;
    if (graph != nullptr) *graph = stream->capture->handle;
  });
}

}  // extern "C"
}  // namespace crossfuse::cudasim
