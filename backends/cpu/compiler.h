// From a kernel and a variant to a relocatable object, which holds the code and the launch table.
// jit/compiler.cc has these, and no_compiler.cc stands in for it in the small run time.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "crossfuse/device_api/plugin.h"
#include "schedule/target.h"

namespace crossfuse::cpu {

// The source is the LLVM IR that instruction selection received.
absl::StatusOr<plugin::Compiled> CompileKernel(const Target& target, const Kernel& kernel,
                                               absl::string_view variant, bool want_source);

absl::StatusOr<std::string> CompilerVersion();
// The compiler's name for this machine's processor.
std::string HostCpuForTuning();

}  // namespace crossfuse::cpu
