// What the scheduler and the compiler need to know of a GPU, and its text form.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "crossfuse/codegen/simt/program.h"

namespace crossfuse::cuda {

struct Target {
  int architecture = 0;  // 90 for sm_90.
  simt::DeviceProperties properties;
};

// Such as "sm_90,units=132,shared=232448". A property that is left out takes the value that is
// typical of the architecture.
absl::StatusOr<Target> ParseTarget(absl::string_view text);
std::string ToString(const Target& target);

bool RunsCubinsOf(int architecture, int compiled);
// The answer to XF_QUERY_SUITS, for a device whose target is `own`.
int Suitability(const Target& target, const Target& own);

}  // namespace crossfuse::cuda
