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
void ParallelFor(const xf_host& host, int64_t count, RangeBody body) {
  if (count == 1) return body(0, 1);
  const auto call = [](int64_t begin, int64_t end, void* context) {
    for (int byte = 0; begin > 0 && byte < kFrameBytes; byte += kCacheLineBytes) {
      __builtin_prefetch(static_cast<const char*>(context) + byte);
    }
    (*static_cast<decltype(body)*>(context))(begin, end);
  };
  host.parallel_for(count, call, &body);
}

bool ReserveScratch(int64_t bytes) { return bytes == 0 || Scratch(bytes); }

bool Outcome::IsLast(int64_t tally, int64_t count) {
  std::atomic<int64_t>& ended = tallies_[tally].ended;
  if (ended.fetch_add(1, std::memory_order_acq_rel) + 1 < count) return false;
  ended.store(0, std::memory_order_relaxed);
  return true;
}

void Outcome::Fail(int32_t launch, const Failure& failure) {
  const std::lock_guard lock(mutex_);
  failed_launch_.store(launch, std::memory_order_relaxed);
  if (std::pair(failure.check, failure.tile) < std::pair(failure_.check, failure_.tile)) {
    failure_ = failure;
  }
}

void Run::Cover(int64_t count, bool threaded, RangeBody body) const {
  if (!member) return threaded ? ParallelFor(host, count, body) : body(0, count);
  if (!threaded || count == 1) return member->Alone([&] { body(0, count); });
  member->Share(count, [&](Member::Bites next) {
    while (const std::optional<Range> bite = next()) body(bite->begin, bite->end);
  });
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

Run::Pointers Run::Buffers(absl::Span<const uint32_t> numbers,
                           const xf_pointer* temporaries) const {
  Pointers pointers(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) pointers[i] = Buffer(numbers[i], temporaries);
  return pointers;
}

void Run::Call(PhaseFunction function, Task& task, int64_t section, int64_t tile) {
  function(&task);
  if (task.failed == kNoCheck) return;
  const int64_t check = code.first_checks[section] + std::exchange(task.failed, kNoCheck);
  outcome.Fail(position_, {check, tile, task.value, task.size});
}

}  // namespace crossfuse::cpu
