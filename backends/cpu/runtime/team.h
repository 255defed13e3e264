// Threads that stay together for many steps, each of which has ended before the next begins.
//
// Every member goes through the same steps on its own stack, so no thread hands work to another,
// and a step ends with one shared count. No member is needed: the others take the tasks of one that
// is late, asleep or absent, and it skips the steps that have ended.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>

#include "absl/container/fixed_array.h"
#include "absl/functional/function_ref.h"
#include "runtime/range.h"

namespace crossfuse::cpu {

class Team {
 public:
  explicit Team(int size) : shares_(size) {}

 private:
  friend class Member;
  // The last step in which a bite of it was taken, above the number of bites taken then.
  struct alignas(64) Share {
    std::atomic<uint64_t> taken = 0;
  };

  absl::FixedArray<Share, 8> shares_;
  alignas(64) std::atomic<bool> begun_ = false;
  alignas(64) std::atomic<int64_t> ended_ = 0;      // The tasks of all steps so far.
  alignas(64) std::atomic<int64_t> announced_ = 0;  // The same, at the end of the last step.
};

class Member {
 public:
  // Gives the next tasks, if any are left. Asking says that those before have ended.
  using Bites = absl::FunctionRef<std::optional<Range>()>;

  // It calls `idle` over and over while it waits, so that should be brief.
  Member(Team& team, int rank, absl::FunctionRef<void(Member*)> idle);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(team_.shares_.size()); }
  Range OwnShare(int64_t tasks) const { return ShareOf(tasks, rank_); }

  // Each of these is a step, and returns when that has ended. `work` asks until it is refused.
  void Share(int64_t tasks, absl::FunctionRef<void(Bites)> work);
  // The member that ended the step before does this, since it is the first to know.
  void Alone(absl::FunctionRef<void()> work);

 private:
  Range ShareOf(int64_t tasks, int share) const;
  std::optional<Range> Claim(int64_t tasks, int share);
  void Report();
  void Announce();
  bool Wait(std::chrono::nanoseconds most);

  Team& team_;
  const int rank_;
  const absl::FunctionRef<void(Member*)> idle_;
  std::atomic<int64_t>& watched_;
  uint64_t step_ = 0;
  int64_t goal_ = 0;        // The count at which this step has ended.
  int64_t seen_ = 0;        // The count, when this member last looked.
  int64_t unreported_ = 0;  // Tasks that it has taken, and not yet added.
  bool was_last_;
  bool all_came_ = true;  // It began no share but its own in the step before.
};

}  // namespace crossfuse::cpu
