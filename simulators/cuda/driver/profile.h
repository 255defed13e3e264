#pragma once

#include <string>

#include "driver/state.h"
#include "machine/profiler.h"

namespace crossfuse::cudasim {

// Appends a launch's counters to a file, as one line of JSON. `blocks_per_multiprocessor` is how
// many can be resident together.
void AppendProfile(const std::string& path, const LoadedFunction& function, const Launch& launch,
                   int blocks_per_multiprocessor, const Counters& counters);

}  // namespace crossfuse::cudasim
