// The threads that the host lends to plugins: a framework's, if SetThreadPool gave any, or else
// Crossfuse's own, one for each core that the process may use. xf_host has the contract.
#pragma once

#include <cstdint>

namespace crossfuse {

int32_t ThreadCount();
void ParallelFor(int64_t count, void (*body)(int64_t begin, int64_t end, void* context),
                 void* context);

// How many cores the process may run on.
int32_t AvailableCores();

}  // namespace crossfuse
