// Hands numbered tasks to threads. Each thread starts on a share of its own, where neighbouring
// tasks read the same data, and then helps with the others'.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "runtime/run.h"

namespace crossfuse::cpu {

inline constexpr int64_t kTasksPerThread = 8;

// Gives the thread's next task, if any is left.
using TaskSource = absl::FunctionRef<std::optional<int64_t>()>;

// Calls `work` once for each of the threads, with a Task of its own.
void ShareTasks(Run& run, int64_t tasks, int64_t threads,
                absl::FunctionRef<void(Task&, TaskSource)> work);

}  // namespace crossfuse::cpu
