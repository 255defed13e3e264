#include "runtime/shares.h"

#include <algorithm>
#include <atomic>

#include "absl/container/fixed_array.h"

namespace crossfuse::cpu {
namespace {

using Work = absl::FunctionRef<void(Task&, TaskSource)>;

// A member has made sure of its scratch memory.
void ShareInTeam(Run& run, int64_t tasks, Work work) {
  run.member->Share(tasks, [&](Member::Bites bites) {
    Task task;
    run.Start(task);
    std::optional<Range> bite = Range{0, 0};
    work(task, [&]() -> std::optional<int64_t> {
      if (bite && bite->size() == 0) bite = bites();
      return bite ? std::optional(bite->begin++) : std::nullopt;
    });
  });
}

}  // namespace

// Each count that a thread reads may have to come from another core's cache. So the first bite of
// a share is its owner's without asking, and nobody asks about a share that is known to be gone.
void ShareTasks(Run& run, int64_t tasks, int64_t threads, Work work) {
  struct alignas(64) Share {
    std::atomic<int64_t> bites = 1;
    bool abandoned = false;  // Its owner has no scratch memory.
  };
  threads = std::min(threads, tasks);
  if (threads == 0) return;
  if (run.member && threads > 1) return ShareInTeam(run, tasks, work);
  absl::FixedArray<Share, 8> shares(threads);
  const int64_t bite = std::max<int64_t>(tasks / (4 * kTasksPerThread * threads), 1);
  const auto border = [&](int64_t share) { return tasks * share / threads; };
  const auto thread = [&](int64_t own) {
    Task task;
    if (!run.Start(task)) {
      shares[own].abandoned = true;
      return;
    }
    int64_t emptied = 0, next = 0, end = 0;
    const auto take = [&](int64_t share, int64_t number) {
      next = border(share) + number * bite;
      end = std::min(next + bite, border(share + 1));
      emptied += end == border(share + 1);
    };
    take(own, 0);
    work(task, [&]() -> std::optional<int64_t> {
      while (next >= end) {
        if (emptied == threads) return std::nullopt;
        const int64_t share = (own + emptied) % threads;
        take(share, border(share + 1) - border(share) <= bite ? 1 : shares[share].bites++);
      }
      return next++;
    });
  };
  run.Cover(threads, /*threaded=*/true, [&](int64_t begin, int64_t end) {
    for (int64_t own = begin; own < end; ++own) thread(own);
  });
  // The launch will fail, but until then its later steps trust the earlier ones.
  for (int64_t own = 0; run.lacks_scratch() && own < threads; ++own) {
    if (shares[own].abandoned) thread(own);
  }
}

}  // namespace crossfuse::cpu
