// A loaded kernel: prepares launch records, and runs their boxes on the host's threads.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "crossfuse/device_api/plugin.h"

namespace crossfuse::cpu {

absl::StatusOr<std::unique_ptr<plugin::Executable>> LoadExecutable(const xf_host& host,
                                                                   const Kernel& kernel,
                                                                   absl::string_view variant,
                                                                   absl::string_view object);

}  // namespace crossfuse::cpu
