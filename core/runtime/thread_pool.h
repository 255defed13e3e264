// The threads that the host lends to plugins: a framework's, if SetThreadPool gave any, or else
// Crossfuse's own, one for each core that the process may use. xf_host has the contract.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace crossfuse {

int32_t ThreadCount();
void ParallelFor(int64_t count, void (*body)(int64_t begin, int64_t end, void* context),
                 void* context);

// Runs `work` on this thread, and keeps a framework's threads at hand for its loops. Those then
// start and end without the framework's barriers, and wait for no thread that has not joined in.
void WithTeam(absl::FunctionRef<void()> work);

// How many cores the process may run on.
int32_t AvailableCores();

}  // namespace crossfuse
