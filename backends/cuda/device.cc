#include "device.h"

#include <algorithm>
#include <utility>

#include "crossfuse/codegen/simt/plugin.h"
#include "crossfuse/device_api/status.h"
#include "dialect.h"
#include "executable.h"

namespace crossfuse::cuda {
namespace {

// Leaves half of the 4 KB that every driver allows for parameters to sizes and divisors.
constexpr int kMaxArguments = 256;

}  // namespace

absl::StatusOr<std::unique_ptr<plugin::Device>> CudaDevice::Open(const Driver& driver, int index) {
  CUdevice handle = 0;
  XF_RETURN_IF_ERROR(driver.Check(driver.device_get(&handle, index), "finding the device"));
  std::unique_ptr<CudaDevice> device(new CudaDevice(driver, handle));
  XF_RETURN_IF_ERROR(device->ReadProperties(handle));
  return device;
}

absl::Status CudaDevice::ReadProperties(CUdevice device) {
  char name[256] = {};
  XF_RETURN_IF_ERROR(driver_.Check(driver_.device_name(name, sizeof(name) - 1, device),
                                   "reading the device's name"));
  name_ = name;

  int major = 0, minor = 0, shared_bytes = 0;
  for (const auto& [value, attribute] :
       {std::pair(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        std::pair(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        std::pair(&target_.properties.compute_units, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        std::pair(&shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)}) {
    XF_RETURN_IF_ERROR(driver_.Check(driver_.device_attribute(value, attribute, device),
                                     "reading the device's properties"));
  }
  target_.architecture = 10 * major + minor;
  target_.properties.shared_bytes = shared_bytes;
  return absl::OkStatus();
}

absl::StatusOr<plugin::MappedMemory> CudaDevice::AllocMapped(int64_t size) {
  const RelaxedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  void* host = nullptr;
  XF_RETURN_IF_ERROR(driver_.Check(driver_.host_alloc(&host, size, CU_MEMHOSTALLOC_DEVICEMAP),
                                   "allocating pinned memory"));
  const std::lock_guard lock(mapped_mutex_);
  mapped_.push_back(host);
  CUdeviceptr address = 0;
  XF_RETURN_IF_ERROR(
      driver_.Check(driver_.host_device_pointer(&address, host, 0), "mapping pinned memory"));
  return plugin::MappedMemory{host, reinterpret_cast<void*>(address)};
}

absl::Status CudaDevice::AllocateFaultFlag() {
  const std::lock_guard lock(modules_mutex_);
  if (faults_ != nullptr) return absl::OkStatus();
  XF_ASSIGN_OR_RETURN(const plugin::MappedMemory words,
                      AllocMapped(simt::kFaultWords * sizeof(uint32_t)));
  std::fill_n(static_cast<uint32_t*>(words.host), simt::kFaultWords, 0);
  fault_address_ = reinterpret_cast<CUdeviceptr>(words.base);
  faults_ = static_cast<uint32_t*>(words.host);
  return absl::OkStatus();
}

CudaDevice::~CudaDevice() {
  if (!context_.retained()) return;
  if (const RelaxedContext scope(context_); scope.status().ok()) {
    driver_.synchronize_context();
    for (const auto& [cubin, module] : modules_) driver_.unload_module(module);
    for (void* host : mapped_) driver_.host_free(host);
  }
}

absl::StatusOr<std::string> CudaDevice::Query(absl::string_view key) {
  if (key == XF_QUERY_NAME) return name_;
  if (key == XF_QUERY_TARGET) return ToString(target_);
  if (key == XF_QUERY_HOST_MEMORY) return "0";
  if (key == XF_QUERY_MAX_ARGUMENTS) return absl::StrCat(kMaxArguments);
  return absl::NotFoundError(absl::StrCat("the CUDA plugin knows no key \"", key, "\""));
}

absl::StatusOr<void*> CudaDevice::Alloc(int64_t size) {
  const RelaxedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  const size_t bytes = simt::AllocationBytes(size);
  CUdeviceptr address = 0;
  if (const CUresult result = driver_.alloc(&address, bytes); result != CUDA_SUCCESS) {
    return driver_.Error(result, absl::StrCat("allocating ", size, " bytes"));
  }
  return reinterpret_cast<void*>(address);
}

void CudaDevice::Free(void* base) {
  const RelaxedContext scope(context_);
  driver_.free(reinterpret_cast<CUdeviceptr>(base));
}

absl::Status CudaDevice::Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t size,
                              xf_stream stream) {
  if (size == 0) return absl::OkStatus();
  const ScopedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  const auto on_host = [](xf_pointer p) { return static_cast<char*>(p.base) + p.offset; };
  const auto queue = static_cast<CUstream>(stream);
  switch (kind) {
    case XF_COPY_TO_DEVICE:
      return driver_.Check(driver_.copy_to_device(Address(to), on_host(from), size, queue),
                           "copying to the device");
    case XF_COPY_TO_HOST:
      return driver_.Check(driver_.copy_to_host(on_host(to), Address(from), size, queue),
                           "copying to the host");
    case XF_COPY_ON_DEVICE:
      return driver_.Check(driver_.copy_on_device(Address(to), Address(from), size, queue),
                           "copying on the device");
    default: return Invalid(kind, " is not a kind of copy");
  }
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
  // The artifact is a plain cubin. How to launch it follows from the description and the variant.
  XF_ASSIGN_OR_RETURN(simt::Program program,
                      simt::Generate(kernel, variant, CudaDialect(target_.architecture)));
  const RelaxedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  XF_RETURN_IF_ERROR(AllocateFaultFlag());
  CUmodule module = nullptr;
  if (!program.kernels.empty()) {
    XF_ASSIGN_OR_RETURN(module, LoadModule(artifact));
  }
  return CudaExecutable::Create(*this, kernel, variant, std::move(program), module);
}

absl::Status CudaDevice::Synchronize(xf_stream stream) {
  const RelaxedContext scope(context_);
  XF_RETURN_IF_ERROR(scope.status());
  XF_RETURN_IF_ERROR(driver_.Check(driver_.synchronize_stream(static_cast<CUstream>(stream)),
                                   "waiting for the stream"));
  return TakeFault();
}

absl::Status CudaDevice::TakeFault() {
  uint32_t* const faults = faults_.load(std::memory_order_acquire);
  return faults == nullptr ? absl::OkStatus() : simt::TakeFault(faults);
}

}  // namespace crossfuse::cuda
