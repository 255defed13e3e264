// A loaded kernel: prepares launch records, and runs their tiles on the host's threads.
#pragma once

#include <memory>
#include <string>

#include "crossfuse/device_api/plugin.h"
#include "runtime/launch_table.h"

namespace crossfuse::cpu {

// An artifact that is linked into this process, and is freed with this object.
class Library {
 public:
  virtual ~Library() = default;
  virtual absl::StatusOr<void*> Find(const std::string& symbol) const = 0;
};

absl::StatusOr<std::unique_ptr<plugin::Executable>> LoadExecutable(const xf_host& host,
                                                                   const Kernel& kernel,
                                                                   std::unique_ptr<Library> library,
                                                                   LaunchTable table);

}  // namespace crossfuse::cpu
