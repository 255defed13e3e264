// Autotuning: timing a plugin's candidate variants of a kernel, and remembering the fastest.
#pragma once

#include <vector>

#include "runtime/prepared_launch.h"

namespace crossfuse {

// A Preparer that compiles every candidate of each kernel whose fastest is not yet known. The first
// run of such a launch times them on its own memory, and climbs from the fastest through its
// neighbours.
std::vector<absl::StatusOr<PreparedLaunch>> PrepareTuned(Device& device,
                                                         absl::Span<const LaunchRequest> requests);

// Like `prepare`, but each launch times itself when it runs, and adds itself to `timings`.
Preparer WithStopwatches(Preparer prepare, std::vector<TimedLaunch>& timings);

}  // namespace crossfuse
