#include "executable.h"

#include <utility>

#include "absl/container/inlined_vector.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cuda {
namespace {

// A function gets only 48 KB of shared memory unless it asks for more.
absl::Status AllowAllSharedMemory(const CudaDevice& device, CUfunction function) {
  const Driver& driver = device.driver();
  int fixed = 0;
  CUresult result =
      driver.function_attribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
  if (result == CUDA_SUCCESS) {
    result = driver.set_function_attribute(
        function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        static_cast<int>(device.target().properties.shared_bytes) - fixed);
  }
  return driver.Check(result, "raising a kernel's limit of shared memory");
}

}  // namespace

CudaExecutable::CudaExecutable(CudaDevice& device, const Kernel& kernel, absl::string_view variant,
                               simt::Program program)
    : Executable(kernel, variant, std::move(program)), device_(device) {}

absl::StatusOr<std::unique_ptr<plugin::Executable>> CudaExecutable::Create(
    CudaDevice& device, const Kernel& kernel, absl::string_view variant, simt::Program program,
    CUmodule module) {
  std::unique_ptr<CudaExecutable> executable(
      new CudaExecutable(device, kernel, variant, std::move(program)));
  for (const simt::DeviceKernel& device_kernel : executable->kernels()) {
    CUfunction& function = executable->functions_.emplace_back();
    XF_RETURN_IF_ERROR(device.driver().Check(
        device.driver().get_function(&function, module, device_kernel.name.c_str()),
        "finding " + device_kernel.name));
    if (device_kernel.dynamic_shared_bytes != 0) {
      XF_RETURN_IF_ERROR(AllowAllSharedMemory(device, function));
    }
  }
  return executable;
}

absl::Status CudaExecutable::Launch(const xf_launch_args& args) const {
  const Driver& driver = device_.driver();
  const ScopedContext scope(device_.context());
  XF_RETURN_IF_ERROR(scope.status());

  const absl::Span<const Grid> grids = Grids(args);
  Slots slots = Arguments(args, device_.fault_address());
  absl::InlinedVector<void*, 64> parameters;
  for (uint64_t& slot : slots) parameters.push_back(&slot);

  for (size_t i = 0; i < functions_.size(); ++i) {
    if (grids[i].blocks == 0) continue;
    const CUresult result =
        driver.launch(functions_[i], grids[i].blocks, 1, 1, kernels()[i].threads, 1, 1,
                      grids[i].dynamic_shared_bytes, static_cast<CUstream>(args.stream),
                      parameters.data(), nullptr);
    if (result != CUDA_SUCCESS) return driver.Error(result, Launching(i));
  }
  return device_.TakeFault();
}

}  // namespace crossfuse::cuda
