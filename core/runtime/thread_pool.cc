#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "crossfuse/device.h"

namespace crossfuse {
namespace {

using Body = void (*)(int64_t, int64_t, void*);

using Clock = std::chrono::steady_clock;

// Kernels come in bursts, so a waiter spins before it sleeps. After a moment it also yields, in
// case what it waits for needs its core.
constexpr std::chrono::microseconds kMoment(50), kSpin(2000);

// False if the time is up first.
bool SpinUntil(absl::FunctionRef<bool()> ready) {
  if (ready()) return true;
  const auto start = Clock::now();
  while (!ready()) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > kSpin) return false;
    if (waited > kMoment) std::this_thread::yield();
  }
  return true;
}

// Runs one loop at a time. A caller that finds it busy does its loop alone.
//
// Each thread starts on a share of its own, so that successive kernels find their data in the same
// core's cache. It claims that share piece by piece, and then takes what is left of the others'. A
// thread that is slow, or asleep, therefore holds up no more than the piece that it has begun.
//
// A cache line takes over 100 ns to pass between the dies of a processor, and a loop may last only
// some microseconds. So a helper finds all that it needs in the one line that it waits on, and
// answers through one other.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {}

  int size() const { return static_cast<int>(shares_.size()); }

  void StartThreads() {
    try {
      for (int own = 1; own < size(); ++own) std::thread(&Pool::Serve, this, own).detach();
    } catch (const std::system_error&) {
      // There may be no memory for another stack. The threads that did start share the work.
    }
  }

  void Serve(size_t own) {
    const auto called = [&] { return shares_[own].unclaimed > 0; };
    while (true) {
      if (!SpinUntil(called)) {
        const uint32_t seen = alarm_;
        if (!called()) alarm_.wait(seen);
      }
      for (size_t i = 0; i < shares_.size(); ++i) {
        const uint32_t pieces = Work(shares_[(own + i) % shares_.size()]);
        if (pieces == 0) continue;
        helped_ += pieces;
        helped_.notify_one();
      }
    }
  }

  void Run(int64_t count, Body body, void* context) {
    if (busy_.test_and_set(std::memory_order_acquire)) return body(0, count, context);
    const int64_t threads = std::ssize(shares_);
    const auto start = [&](int64_t i) {
      return count / threads * i + std::min(i, count % threads);
    };
    const int64_t piece = std::max<int64_t>(count / threads / kPiecesInShare, 1);
    for (int64_t i = 0; i < std::min(threads, count); ++i) {
      const int64_t begin = start(i), end = start(i + 1), pieces = (end - begin - 1) / piece + 1;
      shares_[i].range = {body, context, begin, end, piece, pieces};
      shares_[i].unclaimed.store(pieces, std::memory_order_release);
      owed_ += pieces;
    }
    WakeHelpers();
    for (Share& share : shares_) owed_ -= Work(share);
    if (!SpinUntil([&] { return helped_ == owed_; })) {
      for (uint32_t seen = helped_; seen != owed_; seen = helped_) helped_.wait(seen);
    }
    busy_.clear(std::memory_order_release);
  }

 private:
  static constexpr int64_t kPiecesInShare = 8;

  struct Range {
    Body body;
    void* context;
    int64_t begin, end, piece, pieces;
  };
  // Only a thread that has claimed a piece reads the range, and the loop cannot end until that
  // piece is counted. So a late thread finds nothing, or else rightly joins the next loop.
  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed = 0;
    Range range = {};
  };

  // Gives the number of pieces that it ran.
  static uint32_t Work(Share& share) {
    uint32_t ran = 0;
    for (; share.unclaimed.load(std::memory_order_relaxed) > 0; ++ran) {
      const int64_t left = share.unclaimed.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) break;
      const Range& range = share.range;
      const int64_t begin = range.begin + (range.pieces - left) * range.piece;
      range.body(begin, std::min(begin + range.piece, range.end), range.context);
    }
    return ran;
  }

  void WakeHelpers() {
    ++alarm_;  // More than a release, so that the look for sleepers cannot come before it.
    alarm_.notify_all();
  }

  std::vector<Share> shares_;
  // This line is the caller's, unless a helper goes to sleep.
  alignas(64) std::atomic_flag busy_;
  std::atomic<uint32_t> alarm_ = 0;
  uint32_t owed_ = 0;  // The pieces of all loops so far that the callers did not run.
  alignas(64) std::atomic<uint32_t> helped_ = 0;  // Those that helpers have ended.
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
    auto* const pool = new Pool(AvailableCores());
    pool->StartThreads();
    own_pool = pool;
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
