// A team's steps, whichever of its members come, and whenever.
#include "runtime/team.h"

#include <gmock/gmock.h>

#include <thread>
#include <vector>

namespace crossfuse::cpu {
namespace {

using namespace std::chrono_literals;

constexpr int kSteps = 300;

// Each task counts itself in plain memory, and first looks at all the counts of the step before.
class Steps {
 public:
  explicit Steps(int size) : team_(size) {
    constexpr int kTasks[] = {1, 2, 1, 1, 3, 0, 7, 64, 1, 1001, 0, 1, 5};
    for (int step = 0; step < kSteps; ++step) runs_.emplace_back(kTasks[step % std::size(kTasks)]);
  }

  // `before` is called with the number of each step that this member gets to.
  void TakePart(int rank, absl::FunctionRef<void(int)> before) {
    const auto idle = [](Member*) {};
    Member member(team_, rank, idle);
    for (int step = 0; step < kSteps; ++step) {
      before(step);
      const int64_t tasks = std::ssize(runs_[step]);
      if (tasks == 1 && step % 2 == 0) {
        member.Alone([&] { RunTasks(step, {0, 1}); });
        continue;
      }
      member.Share(tasks, [&](Member::Bites next) {
        while (const std::optional<Range> bite = next()) RunTasks(step, *bite);
      });
    }
  }

  void ExpectEachTaskRanOnce() const { EXPECT_THAT(runs_, testing::Each(testing::Each(1))); }

  std::chrono::milliseconds slow_task = 0ms;

 private:
  void RunTasks(int step, Range tasks) {
    if (step > 0) EXPECT_THAT(runs_[step - 1], testing::Each(1)) << step;
    if (step < 10 && tasks.begin == 0) std::this_thread::sleep_for(slow_task);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) ++runs_[step][task];
  }

  Team team_;
  std::vector<std::vector<int>> runs_;
};

void Together(Steps& steps, int first, int end, absl::FunctionRef<void(int, int)> before) {
  std::vector<std::jthread> threads;
  for (int rank = first; rank < end; ++rank) {
    threads.emplace_back(
        [&, rank] { steps.TakePart(rank, [&](int step) { before(rank, step); }); });
  }
}

TEST(Team, EachTaskRunsOnceAndAfterTheStepBefore) {
  for (int size : {1, 2, 3, 8}) {
    Steps steps(size);
    Together(steps, 0, size, [](int, int) {});
    steps.ExpectEachTaskRanOnce();
  }
}

TEST(Team, NeedsNoParticularMember) {
  for (const auto& [size, first, end] : {std::array{2, 1, 2}, {5, 0, 1}, {5, 2, 4}}) {
    Steps steps(size);
    Together(steps, first, end, [](int, int) {});
    steps.ExpectEachTaskRanOnce();
    steps.TakePart(first == 0 ? 1 : 0, [](int) {});  // Too late, it finds nothing to do.
    steps.ExpectEachTaskRanOnce();
  }
}

TEST(Team, AMemberThatFallsBehindCatchesUp) {
  for (int size : {2, 4}) {
    Steps steps(size);
    Together(steps, 0, size, [](int rank, int step) {
      if (step % (7 + rank) == rank) std::this_thread::sleep_for(100us);
    });
    steps.ExpectEachTaskRanOnce();
  }
}

TEST(Team, MembersThatNapDuringALongTaskWakeUp) {
  for (int size : {2, 3}) {
    Steps steps(size);
    steps.slow_task = 5ms;
    Together(steps, 0, size, [](int, int) {});
    steps.ExpectEachTaskRanOnce();
  }
}

}  // namespace
}  // namespace crossfuse::cpu
