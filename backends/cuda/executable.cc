// Loads the device kernels of one variant, and launches them.
#include <utility>

#include "absl/container/inlined_vector.h"
#include "device.h"

namespace crossfuse::cuda {

class CudaDevice::Executable final : public simt::Executable {
 public:
  Executable(CudaDevice& device, plugin::LaunchGeometry geometry, absl::string_view variant,
             std::vector<CUfunction> functions)
      : simt::Executable(std::move(geometry), variant),
        device_(device),
        functions_(std::move(functions)) {}

  absl::Status Launch(const xf_launch_args& args) const override {
    const ScopedContext scope(device_.context_);
    XF_RETURN_IF_ERROR(scope.status());

    const absl::Span<const Grid> grids = Grids(args);
    Values values = Arguments(args, device_.faults_.address());
    absl::InlinedVector<void*, 64> pointers;
    for (uint64_t& value : values) pointers.push_back(&value);

    for (size_t i = 0; i < functions_.size(); ++i) {
      if (grids[i].blocks == 0) continue;
      const CUresult result =
          device_.driver_.launch(functions_[i], grids[i].blocks, 1, 1, kernels()[i].threads, 1, 1,
                                 grids[i].dynamic_shared_bytes, static_cast<CUstream>(args.stream),
                                 pointers.data(), nullptr);
      if (result != CUDA_SUCCESS) return device_.driver_.Error(result, Launching(i));
    }
    return device_.faults_.Take();
  }

 private:
  CudaDevice& device_;
  std::vector<CUfunction> functions_;
};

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
  return std::make_unique<Executable>(*this, std::move(read.geometry), variant,
                                      std::move(functions));
}

}  // namespace crossfuse::cuda
