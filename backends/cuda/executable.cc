// Loads the device kernels of one variant, and launches them.
#include "executable.h"

#include <utility>

#include "absl/strings/match.h"
#include "device.h"

namespace crossfuse::cuda {

CudaExecutable::CudaExecutable(PrimaryContext& context, const simt::FaultWords& faults,
                               plugin::LaunchGeometry geometry, absl::string_view variant,
                               std::vector<CUfunction> functions)
    : simt::Executable(std::move(geometry), variant),
      context_(context),
      faults_(faults),
      functions_(std::move(functions)),
      chained_(absl::StartsWith(variant, simt::kChained)) {}

absl::Status CudaExecutable::Launch(const xf_launch_args& args) const {
  const ScopedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  XF_RETURN_IF_ERROR(ForEachKernel(args, [&](const CUDA_KERNEL_NODE_PARAMS& kernel) {
    return Start(context_.driver(), kernel, chained_, args.stream);
  }));
  return faults_.Take();
}

// A function gets only 48 KB of shared memory unless it asks for more.
absl::Status CudaDevice::AllowAllSharedMemory(CUfunction function) const {
  int fixed = 0;
  CUresult result =
      driver_.function_attribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
  if (result == CUDA_SUCCESS) {
    result =
        driver_.set_function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       static_cast<int>(target_.properties.shared_bytes) - fixed);
  }
  return driver_.Check(result, "raising a kernel's limit of shared memory");
}

absl::StatusOr<CUmodule> CudaDevice::LoadModule(absl::string_view cubin) {
  const std::lock_guard lock(modules_mutex_);
  const auto [entry, is_new] = modules_.try_emplace(std::string(cubin), nullptr);
  if (!is_new) return entry->second;
  const CUresult result = driver_.load_module(&entry->second, entry->first.data());
  if (result == CUDA_SUCCESS) return entry->second;
  modules_.erase(entry);
  const bool too_new = result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU;
  return driver_.Error(result, too_new ? "loading a kernel (a driver before 580 needs NVRTC 12; "
                                         "install it, or set CROSSFUSE_NVRTC)"
                                       : "loading a kernel");
}

absl::StatusOr<std::unique_ptr<plugin::Executable>> CudaDevice::Load(Kernel kernel,
                                                                     absl::string_view variant,
                                                                     absl::string_view artifact) {
  XF_ASSIGN_OR_RETURN(plugin::Artifact read, plugin::ReadArtifact(artifact, kernel));
  const RelaxedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  XF_RETURN_IF_ERROR(faults_.Map(*this));
  std::vector<CUfunction> functions;
  for (const plugin::DeviceKernel& device_kernel : read.geometry.kernels) {
    XF_ASSIGN_OR_RETURN(const CUmodule module, LoadModule(read.binary));
    XF_RETURN_IF_ERROR(driver_.Check(
        driver_.get_function(&functions.emplace_back(), module, device_kernel.name.c_str()),
        "finding " + device_kernel.name));
    if (device_kernel.dynamic_shared_bytes != 0) {
      XF_RETURN_IF_ERROR(AllowAllSharedMemory(functions.back()));
    }
  }
  return std::make_unique<CudaExecutable>(context_, faults_, std::move(read.geometry), variant,
                                          std::move(functions));
}

}  // namespace crossfuse::cuda
