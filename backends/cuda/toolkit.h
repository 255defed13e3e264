// Where NVIDIA's libraries may be installed, and which of their releases the driver can serve.
#pragma once

#include <cuda.h>

#include <climits>
#include <string>
#include <vector>

#include "crossfuse/codegen/vendor_library.h"

namespace crossfuse::cuda {

// The best first. The wheels for CUDA 13 share one folder; those for CUDA 12 each have their own.
inline std::vector<std::string> ToolkitFolders(const char* cuda12_wheel_folder) {
  std::vector<std::string> folders = WheelFolders({"nvidia/cu13/lib", cuda12_wheel_folder});
  AddToolkitFolders({CROSSFUSE_CUDA_ROOT, Environment("CUDA_HOME"), Environment("CUDA_PATH"),
                     "/usr/local/cuda", "/opt/cuda"},
                    folders);
  return folders;
}

// Such as 12080 for CUDA 12.8. With no driver there is no limit. It does not start the driver.
inline int DriverVersion() {
  static const int known = [] {
    const absl::StatusOr<VendorLibrary> driver = VendorLibrary::Open("libcuda.so.1");
    decltype(&cuDriverGetVersion) get = nullptr;
    int version = 0;
    const bool ok = driver.ok() && driver->TryBind(get, "cuDriverGetVersion");
    return ok && get(&version) == CUDA_SUCCESS && version > 0 ? version : INT_MAX;
  }();
  return known;
}

// A driver runs the code of any release up to its own major version.
inline bool DriverRuns(int major) { return major <= DriverVersion() / 1000; }

}  // namespace crossfuse::cuda
