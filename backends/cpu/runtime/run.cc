#include "runtime/run.h"

#include <cstdlib>
#include <memory>
#include <utility>

namespace crossfuse::cpu {
namespace {

// About the size of a launch's frames on the calling thread's stack.
constexpr int kFrameBytes = 2048;

// The calling thread's memory for tiles and rows, which is kept so that it stays in the cache.
char* Scratch(int64_t bytes) {
  thread_local std::unique_ptr<char, decltype(&std::free)> memory(nullptr, &std::free);
  thread_local int64_t size = 0;
  if (bytes > size) {
    memory.reset(static_cast<char*>(std::aligned_alloc(64, bytes)));
    size = memory ? bytes : 0;
  }
  return memory.get();
}

}  // namespace

// What a task needs lies in the frames above this one, each of which points into the next. A helper
// asks for them all at once, and so waits once for the caller's cache, and not once for each.
void Run::ParallelFor(int64_t count, absl::FunctionRef<void(int64_t, int64_t)> body) const {
  if (count == 1) return body(0, 1);
  const auto call = [](int64_t begin, int64_t end, void* context) {
    for (int byte = 0; begin > 0 && byte < kFrameBytes; byte += kCacheLineBytes) {
      __builtin_prefetch(static_cast<const char*>(context) + byte);
    }
    (*static_cast<decltype(body)*>(context))(begin, end);
  };
  host.parallel_for(count, call, &body);
}

bool Run::Start(Task& task) {
#if defined(__aarch64__)
  // The thread that linked the code has made the caches coherent. Each other core must still drop
  // what it has fetched from those addresses, which may have held an earlier kernel.
  asm volatile("isb" ::: "memory");
#endif
  task.scalars = args.scalars;
  task.symbols = At(0);
  task.run_input_bytes = args.run_input_bytes;
  task.workspace = workspace();
  task.scratch = scratch_bytes_ > 0 ? Scratch(scratch_bytes_) : nullptr;
  if (scratch_bytes_ == 0 || task.scratch) return true;
  lacks_scratch_ = true;
  return false;
}

Run::Pointers Run::Buffers(const table::CallT& call, const xf_pointer* temporaries) const {
  Pointers pointers;
  for (uint32_t buffer : call.buffers) pointers.push_back(Buffer(buffer, temporaries));
  return pointers;
}

void Run::Call(PhaseFunction function, Task& task, int64_t section, int64_t tile) {
  function(&task);
  if (task.failed == kNoCheck) return;
  const int64_t check = code.first_checks[section] + std::exchange(task.failed, kNoCheck);
  const std::lock_guard lock(mutex_);
  if (std::pair(check, tile) < std::pair(failure_.check, failure_.tile)) {
    failure_ = {check, tile, task.value, task.size};
  }
}

}  // namespace crossfuse::cpu
