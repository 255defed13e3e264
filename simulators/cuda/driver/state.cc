#include "driver/state.h"

#include <pthread.h>

#include "crossfuse/simulator/stream.h"
#include "driver/capture.h"

namespace crossfuse::cudasim {
namespace {

// As with the real driver, a child cannot use its parent's contexts. A parent that only asked
// about devices, as importing a framework may, costs its children nothing.
void AfterForkInChild() {
  Driver& driver = TheDriver();
  new (&driver.mutex) std::recursive_mutex;
  driver.lost_to_fork = driver.has_made_context;
}

}  // namespace

Driver& TheDriver() {
  // It is never destroyed, because other libraries call in from their destructors.
  static Driver* const driver = [] {
    pthread_atfork(nullptr, nullptr, AfterForkInChild);
    return new Driver;
  }();
  return *driver;
}

std::vector<Context*>& ContextStack() {
  // A key's destructor does not run at exit, whereas a thread_local's would run before the static
  // destructors that still need a context.
  using Stack = std::vector<Context*>;
  static const pthread_key_t key = [] {
    pthread_key_t created;
    pthread_key_create(&created, [](void* stack) { delete static_cast<Stack*>(stack); });
    return created;
  }();
  if (pthread_getspecific(key) == nullptr) pthread_setspecific(key, new Stack);
  return *static_cast<Stack*>(pthread_getspecific(key));
}

void RequireInitialized() {
  if (TheDriver().lost_to_fork) {
    Fail(CUDA_ERROR_NOT_INITIALIZED, "the process was forked after its parent used a device");
  }
  if (!TheDriver().initialized) Fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
}

CUresult Report(const char* function, const Fault& fault) {
  const auto code = static_cast<CUresult>(fault.code);
  const char* name = "";
  cuGetErrorName(code, &name);
  simulator::Print("CUDA", StrFormat("%s: %s", function, name).c_str(), fault);
  return code;
}

Context& Usable(Context& context) {
  if (context.references == 0) {
    Fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the primary context of device %d has been released",
         context.device);
  }
  if (context.sticky_fault) {
    const Fault fault = *context.sticky_fault;
    context.sticky_fault->message.clear();
    throw fault;
  }
  return context;
}

Context& CurrentContext() {
  if (ContextStack().empty()) {
    Fail(CUDA_ERROR_INVALID_CONTEXT, "the calling thread has no current context");
  }
  return Usable(*ContextStack().back());
}

std::shared_ptr<Stream> NewStream(Context& context, unsigned flags) {
  std::erase_if(context.streams,
                [](const auto& s) { return s.use_count() == 1 && s->queue.empty(); });
  return context.streams.emplace_back(std::make_shared<Stream>(Stream{&context, flags}));
}

std::shared_ptr<Stream> FindStream(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return CurrentContext().legacy_stream;
  if (handle == CU_STREAM_PER_THREAD) {
    // Keyed by the legacy stream, which is new each time that a context is made.
    thread_local std::map<std::shared_ptr<Stream>, std::shared_ptr<Stream>> streams;
    Context& context = CurrentContext();
    std::shared_ptr<Stream>& stream = streams[context.legacy_stream];
    return stream != nullptr ? stream : stream = NewStream(context, CU_STREAM_DEFAULT);
  }
  const std::shared_ptr<Stream>& stream = TheDriver().streams.Share(handle);
  Usable(*stream->context);
  return stream;
}

SyncPoint End(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->done + stream->queue.size()};
}

std::vector<SyncPoint> ImplicitWaits(const Stream& stream) {
  std::vector<SyncPoint> waits;
  const Stream* const legacy = stream.context->legacy_stream.get();
  for (const std::shared_ptr<Stream>& other : stream.context->streams) {
    if (!other->queue.empty() && (&stream == legacy) != (other.get() == legacy) &&
        !((stream.flags | other->flags) & CU_STREAM_NON_BLOCKING)) {
      waits.push_back(End(other));
    }
  }
  return waits;
}

void Enqueue(const std::shared_ptr<Stream>& stream, std::function<void()> run,
             std::vector<SyncPoint> after) {
  if (CaptureWork(*stream, run)) return;
  for (SyncPoint& wait : ImplicitWaits(*stream)) after.push_back(std::move(wait));
  stream->queue.push_back({std::move(after), std::move(run)});
  if (stream->queue.size() > simulator::kMaxQueued) WaitFor({stream, stream->done + 1});
}

void WaitFor(const SyncPoint& point) {
  Stream& stream = *point.stream;
  while (stream.done < point.count && !stream.queue.empty()) {
    for (const SyncPoint& earlier : stream.queue.front().after) WaitFor(earlier);
    const Stream::Work work = std::move(stream.queue.front());
    stream.queue.pop_front();
    ++stream.done;
    try {
      if (work.run) work.run();
    } catch (const Fault& fault) {
      stream.context->sticky_fault = fault;
      for (const auto& other : stream.context->streams) {
        other->done += other->queue.size();
        other->queue.clear();
      }
      Usable(*stream.context);
    }
  }
}

// The newest stream goes first, which is the order least likely to hide a missing dependency.
void WaitFor(Context& context) {
  for (size_t i = context.streams.size(); i-- > 0;) WaitFor(End(context.streams[i]));
}

}  // namespace crossfuse::cudasim
