#include "executable.h"

#include <limits>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cuda {
namespace {

// A launch record is one of these for each device kernel, and then a u64 for each uniform.
struct Grid {
  uint32_t blocks;
  uint32_t dynamic_shared_bytes;
};

template <typename T>
void Append(std::string& record, const T& value) {
  record.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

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
    : device_(device),
      buffers_(kernel.buffers.size()),
      scalars_(kernel.scalars.size()),
      variant_(variant),
      program_(std::move(program)) {
  std::string().swap(program_.source);
}

absl::StatusOr<std::unique_ptr<plugin::Executable>> CudaExecutable::Create(
    CudaDevice& device, const Kernel& kernel, absl::string_view variant, simt::Program program,
    CUmodule module) {
  std::unique_ptr<CudaExecutable> executable(
      new CudaExecutable(device, kernel, variant, std::move(program)));
  for (const simt::DeviceKernel& device_kernel : executable->program_.kernels) {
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

absl::StatusOr<plugin::Prepared> CudaExecutable::Prepare(absl::Span<const int64_t> symbols) const {
  plugin::Prepared prepared = {.workspace_size = Evaluate(program_.workspace_bytes, symbols),
                               .device_kernels = 0};
  for (const simt::DeviceKernel& kernel : program_.kernels) {
    const int64_t blocks = Evaluate(kernel.blocks, symbols);
    if (blocks < 0 || blocks > std::numeric_limits<int32_t>::max()) {
      return Invalid("the kernel needs ", blocks, " blocks, which is more than a CUDA grid holds");
    }
    prepared.device_kernels += blocks > 0;
    Append(prepared.record,
           Grid{static_cast<uint32_t>(blocks),
                static_cast<uint32_t>(Evaluate(kernel.dynamic_shared_bytes, symbols))});
  }
  for (const simt::Uniform& uniform : program_.uniforms) {
    Append(prepared.record, simt::Evaluate(uniform, symbols));
  }
  return prepared;
}

absl::Status CudaExecutable::Launch(const xf_launch_args& args) const {
  const Driver& driver = device_.driver();
  const ScopedContext scope(driver, device_.context());
  XF_RETURN_IF_ERROR(scope.status());

  // Every value has a slot of 8 bytes, from the start of which the driver takes what it needs.
  const auto* grids = static_cast<const Grid*>(args.record.data);
  const auto* uniforms = reinterpret_cast<const uint64_t*>(grids + functions_.size());
  absl::InlinedVector<CUdeviceptr, 32> addresses;
  for (size_t i = 0; i < buffers_; ++i) addresses.push_back(Address(args.buffers[i]));
  const CUdeviceptr workspace = Address(args.workspace);
  const CUdeviceptr faults = device_.fault_address();
  absl::InlinedVector<void*, 64> parameters;
  const auto pass = [&](const void* value) { parameters.push_back(const_cast<void*>(value)); };
  for (const CUdeviceptr& address : addresses) pass(&address);
  for (size_t i = 0; i < scalars_; ++i) pass(&args.scalars[i]);
  pass(&workspace);
  pass(&faults);
  for (size_t i = 0; i < program_.uniforms.size(); ++i) pass(&uniforms[i]);

  for (size_t i = 0; i < functions_.size(); ++i) {
    if (grids[i].blocks == 0) continue;
    const CUresult result =
        driver.launch(functions_[i], grids[i].blocks, 1, 1, program_.kernels[i].threads, 1, 1,
                      grids[i].dynamic_shared_bytes, static_cast<CUstream>(args.stream),
                      parameters.data(), nullptr);
    if (result != CUDA_SUCCESS) {
      return driver.Error(
          result, absl::StrCat("launching ", program_.kernels[i].name, " of \"", variant_, "\""));
    }
  }
  return device_.TakeFault();
}

}  // namespace crossfuse::cuda
