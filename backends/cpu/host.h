// The processor that this process runs on.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "schedule/target.h"

namespace crossfuse::cpu {

const std::string& HostTarget();
std::string HostName();  // For people.

// Fails if the target has instructions that this machine lacks.
absl::Status CheckRunsHere(absl::string_view text);
// The answer to XF_QUERY_SUITS, for a device whose target is `own`.
int Suitability(const Target& target, const Target& own);

}  // namespace crossfuse::cpu
