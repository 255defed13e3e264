// Where NVIDIA's libraries may be installed.
#pragma once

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

}  // namespace crossfuse::cuda
