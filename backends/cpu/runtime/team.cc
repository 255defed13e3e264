#include "runtime/team.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace crossfuse::cpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int64_t kBitesInShare = 32;
constexpr int kStepShift = 16;  // Above any count of bites.
// A look at another member's share takes that cache line from it. So a member first gives the
// others a moment, and longer if each has only the one bite that it has most likely begun.
constexpr auto kPatience = 1500ns, kPatienceForOneBite = 20'000ns;
// After this a waiter yields, in case what it waits for needs its core, and after that it naps.
constexpr auto kSpin = 50us, kAwake = 2000us;
constexpr int kNapsInWait = 32;
constexpr auto kIdlePace = 70ns;  // About what memory takes for one round of prefetches.
// Waiters that watch the count itself learn of its end soonest, but many would slow each addition.
constexpr int kMostWatchers = 2;

}  // namespace

Member::Member(Team& team, int rank, absl::FunctionRef<void(Member*)> idle)
    : team_(team),
      rank_(rank),
      idle_(idle),
      watched_(size() <= kMostWatchers ? team.ended_ : team.announced_),
      was_last_(!team.begun_.exchange(true)) {}

void Member::Share(int64_t tasks, absl::FunctionRef<void(Bites)> work) {
  if (tasks == 0) return;
  ++step_;
  goal_ += tasks;
  was_last_ = false;
  if (seen_ >= goal_) return;
  const bool patient = std::exchange(all_came_, true);
  int emptied = 0;
  work([&]() -> std::optional<Range> {
    for (; emptied < size(); ++emptied) {
      if (const std::optional<Range> bite = Claim(tasks, (rank_ + emptied) % size())) return bite;
      if (emptied > 0 || !patient) continue;
      Report();
      if (Wait(tasks <= size() ? kPatienceForOneBite : kPatience)) emptied = size();
    }
    return std::nullopt;
  });
  Report();
  Wait(std::chrono::nanoseconds::max());
}

void Member::Alone(absl::FunctionRef<void()> work) {
  ++goal_;
  if (!was_last_) return void(Wait(std::chrono::nanoseconds::max()));
  work();
  team_.ended_.store(seen_ = goal_, std::memory_order_release);
  Announce();
}

void Member::Announce() {
  if (&watched_ != &team_.ended_) watched_.store(goal_, std::memory_order_release);
}

Range Member::ShareOf(int64_t tasks, int share) const {
  const auto border = [&](int64_t i) { return (tasks * i + size() - 1) / size(); };
  return {border(share), border(share + 1)};
}

std::optional<Range> Member::Claim(int64_t tasks, int share) {
  const int64_t bite = std::max<int64_t>(tasks / (kBitesInShare * size()), 1);
  const auto [first, end] = ShareOf(tasks, share);
  std::atomic<uint64_t>& taken = team_.shares_[share].taken;
  const uint64_t none = step_ << kStepShift, all = none + (end - first + bite - 1) / bite;
  for (uint64_t old = taken.load(std::memory_order_relaxed); std::max(old, none) < all;) {
    const uint64_t own = std::max(old, none);
    if (!taken.compare_exchange_weak(old, own + 1, std::memory_order_relaxed)) continue;
    all_came_ &= own > none || share == rank_;
    const int64_t begin = first + static_cast<int64_t>(own - none) * bite;
    const Range range = {begin, std::min(begin + bite, end)};
    unreported_ += range.size();
    return range;
  }
  return std::nullopt;
}

void Member::Report() {
  if (unreported_ == 0) return;
  __builtin_prefetch(&team_.shares_[rank_], /*write=*/1);
  seen_ = team_.ended_.fetch_add(unreported_, std::memory_order_acq_rel) + unreported_;
  unreported_ = 0;
  was_last_ = seen_ == goal_;
  if (was_last_) Announce();
}

// False if the time is up before the step has ended.
bool Member::Wait(std::chrono::nanoseconds most) {
  if (seen_ >= goal_) return true;
  const Clock::time_point start = Clock::now();
  Clock::duration due{};
  while ((seen_ = watched_.load(std::memory_order_acquire)) < goal_) {
    const Clock::duration waited = Clock::now() - start;
    if (waited >= due) {
      due = waited + kIdlePace;
      idle_(this);
    }
    if (waited > most) return false;
    if (waited > kAwake) {
      std::this_thread::sleep_for(waited / kNapsInWait);
    } else if (waited > kSpin) {
      std::this_thread::yield();
    }
  }
  return true;
}

}  // namespace crossfuse::cpu
