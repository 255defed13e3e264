// What the small run time's plugin has in place of LLVM.
#include "compiler.h"

namespace crossfuse::cpu {

// Not "unimplemented", which would have the host split the kernel and ask again.
absl::StatusOr<std::string> CompilerVersion() {
  return absl::UnavailableError("the small run time has no compiler");
}

absl::StatusOr<plugin::Compiled> CompileKernel(const Target&, const Kernel&, absl::string_view,
                                               bool) {
  return CompilerVersion().status();
}

std::string HostCpuForTuning() { return "generic"; }

}  // namespace crossfuse::cpu
