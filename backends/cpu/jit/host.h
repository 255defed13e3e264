// The processor that this process runs on.
#pragma once

#include <string>

#include "absl/status/status.h"

namespace crossfuse::cpu {

const std::string& HostTarget();
std::string HostName();  // For people.

// Fails if the target has instructions that this machine lacks.
absl::Status CheckRunsHere(absl::string_view text);

}  // namespace crossfuse::cpu
