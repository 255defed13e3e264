#include "device.h"

#include <utility>

#include "absl/strings/strip.h"
#include "dialect.h"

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
        std::pair(&cache_bytes_, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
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
  if (absl::ConsumePrefix(&key, XF_QUERY_SUITS)) {
    XF_ASSIGN_OR_RETURN(const Target other, ParseTarget(key));
    return absl::StrCat(Suitability(other, target_));
  }
  const simt::DeviceProperties units = {.matrix_units = MatrixUnits(target_.architecture)};
  if (auto rows = simt::QueryContractions(key, units); rows.ok()) return rows;
  if (key == XF_QUERY_HOST_MEMORY) return "0";
  if (key == XF_QUERY_DLPACK_TYPE) return "2";
  if (key == XF_QUERY_CACHE_BYTES) return absl::StrCat(cache_bytes_);
  if (key == XF_QUERY_MAX_ARGUMENTS) return absl::StrCat(kMaxArguments);
  return absl::NotFoundError(absl::StrCat("the CUDA plugin knows no key \"", key, "\""));
}

absl::StatusOr<void*> CudaDevice::Alloc(int64_t size) {
  CUdeviceptr address = 0;
  XF_RETURN_IF_ERROR(context_.Call<RelaxedContext>(absl::StrCat("allocating ", size, " bytes"),
                                                   driver_.alloc, &address,
                                                   simt::AllocationBytes(size)));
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

absl::Status CudaDevice::Synchronize(xf_stream stream) {
  XF_RETURN_IF_ERROR(context_.Call<RelaxedContext>(
      "waiting for the stream", driver_.synchronize_stream, static_cast<CUstream>(stream)));
  return faults_.Take();
}

}  // namespace crossfuse::cuda
