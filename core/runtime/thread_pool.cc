#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>

#include "crossfuse/device.h"

namespace crossfuse {
namespace {

using Body = void (*)(int64_t, int64_t, void*);

// Kernels come in bursts, so a waiter spins for a moment before it sleeps.
void WaitWhileEqual(const std::atomic<uint32_t>& word, uint32_t value) {
  const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  while (word.load(std::memory_order_acquire) == value) {
    if (std::chrono::steady_clock::now() > until) word.wait(value, std::memory_order_acquire);
  }
}

// Runs one loop at a time. A caller that finds it busy does its loop alone.
class Pool {
 public:
  explicit Pool(int threads) {
    try {
      for (; threads_ < threads; ++threads_) std::thread(&Pool::Serve, this, threads_).detach();
    } catch (const std::system_error&) {
      // There may be no memory for another stack. The threads that did start share the work.
    }
  }

  void Run(int64_t count, Body body, void* context) {
    if (busy_.test_and_set(std::memory_order_acquire)) return body(0, count, context);
    count_ = count;
    body_ = body;
    context_ = context;
    pending_.store(threads_ - 1, std::memory_order_relaxed);
    round_.fetch_add(1, std::memory_order_release);
    round_.notify_all();
    RunShare(0);
    while (const uint32_t left = pending_.load(std::memory_order_acquire)) {
      WaitWhileEqual(pending_, left);
    }
    busy_.clear(std::memory_order_release);
  }

 private:
  void Serve(int64_t share) {
    for (uint32_t seen = 0;; ++seen) {
      WaitWhileEqual(round_, seen);
      RunShare(share);
      if (pending_.fetch_sub(1, std::memory_order_acq_rel) == 1) pending_.notify_one();
    }
  }

  void RunShare(int64_t share) const {
    auto start = [&](int64_t i) { return count_ / threads_ * i + std::min(i, count_ % threads_); };
    if (start(share) < start(share + 1)) body_(start(share), start(share + 1), context_);
  }

  int64_t threads_ = 1;
  std::atomic_flag busy_;
  std::atomic<uint32_t> round_ = 0, pending_ = 0;
  int64_t count_ = 0;
  Body body_ = nullptr;
  void* context_ = nullptr;
};

std::atomic<decltype(xf_host::thread_count)> lent_thread_count = nullptr;
std::atomic<decltype(xf_host::parallel_for)> lent_parallel_for = nullptr;
std::atomic<Pool*> own_pool = nullptr;
std::atomic_flag pool_claimed;

// Null for the moment in which another thread is starting it.
Pool* OwnPool() {
  if (!own_pool.load() && !pool_claimed.test_and_set()) {
    // A forked child has none of the threads, and starts its own.
    [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, [] {
      own_pool = nullptr;
      pool_claimed.clear();
    });
    own_pool = new Pool(AvailableCores());
  }
  return own_pool;
}

}  // namespace

int32_t AvailableCores() {
  static const int32_t kCores = [] {
    cpu_set_t allowed;
    const bool known = sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
    return std::max<int32_t>(known ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency(), 1);
  }();
  return kCores;
}

int32_t ThreadCount() {
  const auto lent = lent_thread_count.load();
  return lent ? lent() : AvailableCores();
}

void ParallelFor(int64_t count, Body body, void* context) {
  if (count <= 0) return;
  if (const auto lent = lent_parallel_for.load()) return lent(count, body, context);
  Pool* pool = count > 1 && AvailableCores() > 1 ? OwnPool() : nullptr;
  return pool ? pool->Run(count, body, context) : body(0, count, context);
}

void SetThreadPool(decltype(xf_host::thread_count) thread_count,
                   decltype(xf_host::parallel_for) parallel_for) {
  lent_thread_count = thread_count;
  lent_parallel_for = parallel_for;
}

}  // namespace crossfuse
