#include "runtime/shares.h"

#include <algorithm>
#include <atomic>

#include "absl/container/fixed_array.h"

namespace crossfuse::cpu {

void ShareTasks(Run& run, int64_t tasks, int64_t threads,
                absl::FunctionRef<void(Task&, TaskSource)> work) {
  struct alignas(64) Share {
    std::atomic<int64_t> taken = 0;
  };
  threads = std::min(threads, tasks);
  if (threads == 0) return;
  absl::FixedArray<Share, 8> shares(threads);
  const int64_t bite = std::max<int64_t>(tasks / (4 * kTasksPerThread * threads), 1);
  auto thread = [&](int64_t own) {
    Task task;
    if (!run.Start(task)) return;
    int64_t emptied = 0, next = 0, end = 0;
    work(task, [&]() -> std::optional<int64_t> {
      while (next >= end) {
        if (emptied == threads) return std::nullopt;
        const int64_t share = (own + emptied) % threads;
        next = tasks * share / threads + shares[share].taken.fetch_add(bite);
        end = std::min(next + bite, tasks * (share + 1) / threads);
        emptied += next >= end;
      }
      return next++;
    });
  };
  if (threads == 1) return thread(0);
  run.host.parallel_for(
      threads,
      [](int64_t own, int64_t, void* context) { (*static_cast<decltype(thread)*>(context))(own); },
      &thread);
}

}  // namespace crossfuse::cpu
