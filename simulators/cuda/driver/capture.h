// Stream capture: work put on a capturing stream becomes a graph instead of running.

#pragma once

#include <thread>

#include "driver/graph.h"

namespace crossfuse::cudasim {

struct Capture {
  uint64_t id = 0;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  const Stream* origin = nullptr;
  std::vector<std::shared_ptr<Stream>> streams;  // The origin, and those that joined by an event.
  bool invalidated = false;
  Graph graph;
  CUgraph handle = nullptr;  // Of `graph`.
};

// Takes the work as a node and returns true if the stream is capturing.
bool CaptureWork(Stream& stream, std::function<void()>& run);

// These return false if no capture is involved, and the ordinary meaning applies.
bool CaptureEventRecord(Event& event, Stream& stream);
bool CaptureEventWait(const std::shared_ptr<Stream>& stream, const Event& event);

// Each of these fails, and invalidates the captures concerned, if a capture forbids the call.

// For a call that no stream orders, which the capture modes call potentially unsafe.
void RequireSafeFromCapture();
// For a call that waits for this work, asks about it, or cannot be a node.
void RequireNotCapturing(const Stream& stream, const char* action);
void RequireNotCapturing(const Event& event);
void RequireNotCapturing(const Context& context);

// Ends the captures of a context that is being destroyed.
void AbandonCaptures(const Context& context);

}  // namespace crossfuse::cudasim
