// The driver's objects, and the frame around every entry point.

#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "crossfuse/simulator/handles.h"
#include "driver/device.h"
#include "fault.h"
#include "machine/kernel.h"
#include "machine/memory.h"

namespace crossfuse::cudasim {

struct Capture;
struct Context;
struct Graph;
struct GraphExec;
struct Stream;

// The moment when a stream has done this many pieces of work.
struct SyncPoint {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;
};

// Work runs as late as the rules allow: only when something waits for it, or the queue is full.
struct Stream {
  struct Work {
    std::vector<SyncPoint> after;
    std::function<void()> run;
  };

  Context* context = nullptr;
  unsigned flags = 0;
  int priority = 0;
  std::deque<Work> queue;
  uint64_t done = 0;
  std::shared_ptr<Capture> capture;
  std::vector<int> captured_tail;  // The nodes that the next captured work follows.
};

struct Event {
  using Time = std::chrono::steady_clock::time_point;

  Context* context = nullptr;
  unsigned flags = 0;
  SyncPoint point;  // Has no stream until the event is recorded.
  std::shared_ptr<Time> time;
  std::shared_ptr<Capture> capture;  // The one that it was last recorded in.
  std::vector<int> captured_tail;
};

struct Module {
  Context* context = nullptr;
  std::string ptx;
  std::map<std::string_view, uint64_t> globals;
  std::map<std::string, CUfunction> functions;
};

struct LoadedFunction {
  Context* context = nullptr;
  Kernel kernel;
  int architecture = 0;
  int registers = 0;
  int stack_bytes = 0;
  std::optional<Extent> max_threads, required_threads, required_cluster;
  int max_dynamic_shared_bytes = 0;
  int preferred_carveout = -1;
  bool allows_large_clusters = false;
  bool unloaded = false;
};

// A device's primary context.
struct Context {
  int device = 0;
  int references = 0;
  unsigned flags = 0;
  std::optional<Fault> sticky_fault;  // After a kernel faults, every call fails the same way.
  uint64_t last_launch = 0;           // The number of the last kernel that ran.
  std::shared_ptr<Stream> legacy_stream;
  std::vector<std::shared_ptr<Stream>> streams;  // Destroyed ones stay until they are idle.
};

struct Driver {
  std::recursive_mutex mutex;
  bool initialized = false;
  bool has_made_context = false;
  bool lost_to_fork = false;
  DeviceModel model;
  std::deque<Context> contexts;  // One for each device.
  Memory memory;
  uint64_t launches = 0;
  simulator::Handles<CUstream, Stream> streams{CUDA_ERROR_INVALID_HANDLE, "stream"};
  simulator::Handles<CUevent, Event> events{CUDA_ERROR_INVALID_HANDLE, "event"};
  simulator::Handles<CUmodule, Module> modules{CUDA_ERROR_INVALID_HANDLE, "module"};
  simulator::Handles<CUfunction, LoadedFunction> functions{CUDA_ERROR_INVALID_HANDLE, "function"};
  simulator::Handles<CUgraph, Graph> graphs{CUDA_ERROR_INVALID_HANDLE, "graph"};
  simulator::Handles<CUgraphExec, GraphExec> graph_execs{CUDA_ERROR_INVALID_HANDLE,
                                                         "executable graph"};
  std::vector<std::shared_ptr<Capture>> captures;  // Those that have not ended.
};

Driver& TheDriver();
std::vector<Context*>& ContextStack();  // The calling thread's.

// The calling thread's context, which must be retained and have had no fault.
Context& CurrentContext();
Context& Usable(Context& context);

std::shared_ptr<Stream> NewStream(Context& context, unsigned flags);
// Also understands the default streams' handles.
std::shared_ptr<Stream> FindStream(CUstream handle);
SyncPoint End(const std::shared_ptr<Stream>& stream);
void Enqueue(const std::shared_ptr<Stream>& stream, std::function<void()> run,
             std::vector<SyncPoint> after = {});
// What work put on this stream now would have to wait for, under the legacy stream's rules.
std::vector<SyncPoint> ImplicitWaits(const Stream& stream);
void WaitFor(const SyncPoint& point);
void WaitFor(Context& context);

// Prints a fault, unless it has been printed, and returns its code.
CUresult Report(const char* function, const Fault& fault);
void RequireInitialized();

// Runs an entry point's body under the driver's lock, and turns a Fault into a result.
template <typename Body>
CUresult Call(const char* function, Body body) {
  const std::lock_guard lock(TheDriver().mutex);
  try {
    RequireInitialized();
    body();
    return CUDA_SUCCESS;
  } catch (const Fault& fault) {
    return Report(function, fault);
  } catch (const std::bad_alloc&) {
    return Report(function, {CUDA_ERROR_OUT_OF_MEMORY, "the host is out of memory"});
  }
}

// Checks a pointer argument.
template <typename T>
T& Required(T* pointer) {
  if (pointer == nullptr) Fail(CUDA_ERROR_INVALID_VALUE, "a pointer argument is null");
  return *pointer;
}

}  // namespace crossfuse::cudasim
