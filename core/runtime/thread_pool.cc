#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>
#include <vector>

#include "crossfuse/device.h"

namespace crossfuse {
namespace {

using Body = void (*)(int64_t, int64_t, void*);

using Clock = std::chrono::steady_clock;

// Kernels come in bursts, so a waiter spins before it sleeps. After a moment it also yields, in
// case what it waits for needs its core.
constexpr std::chrono::microseconds kMoment(50), kTeamSpin(2000);

void WaitWhileEqual(const std::atomic<uint32_t>& word, uint32_t value, Clock::duration spin) {
  if (word.load(std::memory_order_acquire) != value) return;
  const auto start = Clock::now();
  while (word.load(std::memory_order_acquire) == value) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > spin) {
      word.wait(value, std::memory_order_acquire);
    } else if (waited > kMoment) {
      std::this_thread::yield();
    }
  }
}

// Runs one loop at a time. A caller that finds it busy does its loop alone.
//
// Each thread starts on a share of its own, so that successive kernels find their data in the same
// core's cache. It claims that share piece by piece, and then takes what is left of the others'. A
// thread that is slow, or asleep, therefore holds up no more than the piece that it has begun.
class Pool {
 public:
  Pool(int threads, Clock::duration spin) : shares_(threads), spin_(spin) {}

  int size() const { return static_cast<int>(shares_.size()); }

  void StartThreads() {
    try {
      for (int own = 1; own < size(); ++own) std::thread(&Pool::Serve, this, own).detach();
    } catch (const std::system_error&) {
      // There may be no memory for another stack. The threads that did start share the work.
    }
  }

  // A helper announces itself before it looks at the loop, and Run closes the loop before it counts
  // them. So none reads a loop that has ended.
  void Serve(size_t own) {
    for (uint32_t seen = 0; !dismissed_;) {
      WaitWhileEqual(round_, seen, spin_);
      seen = round_;
      ++helpers_;
      if (open_) Work(own);
      if (--helpers_ == 0) helpers_.notify_one();
    }
  }

  // Makes each Serve return.
  void Dismiss() {
    dismissed_ = true;
    ++round_;
    round_.notify_all();
  }

  void Run(int64_t count, Body body, void* context) {
    if (busy_.test_and_set(std::memory_order_acquire)) return body(0, count, context);
    const int64_t threads = std::ssize(shares_);
    auto start = [&](int64_t i) { return count / threads * i + std::min(i, count % threads); };
    for (int64_t i = 0; i < threads; ++i) {
      shares_[i].next.store(start(i), std::memory_order_relaxed);
      shares_[i].end = start(i + 1);
    }
    piece_ = std::max<int64_t>(count / threads / kPiecesInShare, 1);
    body_ = body;
    context_ = context;
    open_ = true;
    ++round_;  // More than a release, so that the look for sleepers cannot come before it.
    round_.notify_all();
    Work(0);
    open_ = false;
    while (const uint32_t left = helpers_) WaitWhileEqual(helpers_, left, spin_);
    busy_.clear(std::memory_order_release);
  }

 private:
  static constexpr int64_t kPiecesInShare = 8;

  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end = 0;
  };

  void Work(size_t own) {
    for (size_t i = 0; i < shares_.size(); ++i) {
      auto& [next, end] = shares_[(own + i) % shares_.size()];
      while (next.load(std::memory_order_relaxed) < end) {
        const int64_t begin = next.fetch_add(piece_, std::memory_order_relaxed);
        if (begin < end) body_(begin, std::min(begin + piece_, end), context_);
      }
    }
  }

  std::vector<Share> shares_;
  const Clock::duration spin_;
  std::atomic_flag busy_;
  std::atomic<bool> open_ = false, dismissed_ = false;
  std::atomic<uint32_t> round_ = 0, helpers_ = 0;
  int64_t piece_ = 1;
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
    auto* const pool = new Pool(AvailableCores(), kMoment);
    pool->StartThreads();
    own_pool = pool;
  }
  return own_pool;
}

thread_local Pool* team = nullptr;  // Of the thread that leads it.

// One loop of the lent threads, in which the caller's does the work and the others serve it.
struct Gathering {
  static void Attend(int64_t own, int64_t /*end*/, void* context) {
    Gathering& self = *static_cast<Gathering*>(context);
    if (std::this_thread::get_id() == self.leader) {
      if (self.begun.exchange(true)) return;
      team = &self.pool;
      self.work();
      team = nullptr;
      return self.pool.Dismiss();
    }
    // A framework's loop need not give its caller a part.
    const auto until = Clock::now() + kTeamSpin;
    while (!self.begun) {
      if (Clock::now() > until) return;
      std::this_thread::yield();
    }
    self.pool.Serve(own);
  }

  Pool pool;
  absl::FunctionRef<void()> work;
  std::thread::id leader = std::this_thread::get_id();
  std::atomic<bool> begun = false;
};

}  // namespace

void WithTeam(absl::FunctionRef<void()> work) {
  const auto lent = lent_parallel_for.load();
  const int threads = ThreadCount();
  if (!lent || threads < 2 || team) return work();
  Gathering gathering{{threads, kTeamSpin}, work};
  lent(threads, Gathering::Attend, &gathering);
  if (!gathering.begun) work();
}

int32_t AvailableCores() {
  static const int32_t kCores = [] {
    cpu_set_t allowed;
    const bool known = sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
    return std::max<int32_t>(known ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency(), 1);
  }();
  return kCores;
}

int32_t ThreadCount() {
  if (team) return team->size();
  const auto lent = lent_thread_count.load();
  return lent ? lent() : AvailableCores();
}

void ParallelFor(int64_t count, Body body, void* context) {
  if (count <= 0) return;
  if (team) return count > 1 ? team->Run(count, body, context) : body(0, count, context);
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
