// Entry points for allocating, copying and filling memory.

#include <algorithm>
#include <cstring>

#include "driver/capture.h"
#include "driver/settings.h"
#include "driver/state.h"

namespace crossfuse::cudasim {
namespace {

uint64_t AddressOf(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

// The host memory behind a range that must lie in one allocation.
char* Resolve(uint64_t address, size_t bytes) {
  const Memory& memory = TheDriver().memory;
  const Allocation* const allocation = memory.Find(address);
  if (allocation == nullptr || !allocation->Holds(address, bytes)) {
    Fail(CUDA_ERROR_INVALID_VALUE, "%zu bytes at 0x%lx are out of bounds (%s)", bytes, address,
         memory.Describe(address));
  }
  return allocation->At(address);
}

bool IsPageable(uint64_t address) {
  return !Memory::IsDeviceAddress(address) && TheDriver().memory.Find(address) == nullptr;
}

// What a copy's function says that one of its addresses is.
enum class Side { kHost, kDevice, kEither };

char* Resolve(uint64_t address, size_t bytes, Side side) {
  if (side == Side::kHost && Memory::IsDeviceAddress(address)) {
    Fail(CUDA_ERROR_INVALID_VALUE, "0x%lx is a device address, not a host pointer", address);
  }
  if (side == Side::kDevice || !IsPageable(address)) return Resolve(address, bytes);
  return &Required(reinterpret_cast<char*>(address));
}

// A copy returns as early as the driver's documentation allows. One from pageable memory takes its
// data at once but arrives later, and one between device addresses never blocks. `stream` is
// absent for the functions without "Async" in their names.
CUresult Copy(const char* function, uint64_t to, Side to_side, uint64_t from, Side from_side,
              size_t bytes, std::optional<CUstream> handle) {
  return Call(function, [&] {
    CurrentContext();
    const std::shared_ptr<Stream> stream = FindStream(handle.value_or(nullptr));
    if (bytes == 0) return;
    char* const target = Resolve(to, bytes, to_side);
    const char* const source = Resolve(from, bytes, from_side);
    if (!handle) RequireSafeFromCapture();
    if (IsPageable(from) || IsPageable(to)) {
      RequireNotCapturing(*stream, "a copy of pageable memory");
    }
    if (IsPageable(from) && !IsPageable(to)) {
      if (!handle) {
        Enqueue(stream, nullptr);
        WaitFor(End(stream));
      }
      Enqueue(stream, [to, staged = std::vector<char>(source, source + bytes)] {
        std::memcpy(Resolve(to, staged.size()), staged.data(), staged.size());
        TheDriver().memory.Define(to, staged.size());
      });
    } else if (IsPageable(to)) {
      Enqueue(stream, [=] { std::memmove(target, source, bytes); });
    } else {
      Enqueue(stream, [=] {
        std::memmove(Resolve(to, bytes), Resolve(from, bytes), bytes);
        TheDriver().memory.Define(to, bytes, from);
      });
    }
    const bool from_pinned = !Memory::IsDeviceAddress(from) && !IsPageable(from);
    if (IsPageable(to) || (!handle && (from_pinned || !Memory::IsDeviceAddress(to)))) {
      WaitFor(End(stream));
    }
  });
}

template <typename T>
CUresult Fill(const char* function, uint64_t to, T value, size_t count,
              std::optional<CUstream> handle) {
  return Call(function, [&] {
    CurrentContext();
    const std::shared_ptr<Stream> stream = FindStream(handle.value_or(nullptr));
    if (count == 0) return;
    if (!handle) RequireSafeFromCapture();
    if (to % sizeof(T) != 0) Fail(CUDA_ERROR_INVALID_VALUE, "0x%lx is misaligned", to);
    const size_t bytes = std::min(count, SIZE_MAX / sizeof(T)) * sizeof(T);
    Resolve(to, bytes);
    Enqueue(stream, [=] {
      std::fill_n(reinterpret_cast<T*>(Resolve(to, bytes)), count, value);
      TheDriver().memory.Define(to, bytes);
    });
    if (!handle && !Memory::IsDeviceAddress(to)) WaitFor(End(stream));
  });
}

uint64_t Allocate(Allocation::Kind kind, size_t bytes) {
  Driver& driver = TheDriver();
  const int device = CurrentContext().device;
  RequireSafeFromCapture();
  if (bytes == 0) Fail(CUDA_ERROR_INVALID_VALUE, "an allocation cannot be empty");
  const uint64_t available = driver.model.memory_bytes() - driver.memory.BytesUsedOn(device);
  if (bytes > available) {
    Fail(CUDA_ERROR_OUT_OF_MEMORY, "%zu bytes were asked for, and %lu are free", bytes, available);
  }
  using Contents = Memory::Contents;
  const Settings settings = ReadSettings();
  const Contents contents = settings.sample != 0 ? Contents::kZeros
                            : settings.sanitize && kind == Allocation::kDevice
                                ? Contents::kTracked
                                : Contents::kPoisoned;
  return driver.memory.Allocate(kind, device, bytes, contents).address;
}

int OwnerOf(Allocation::Kind kind, uint64_t address) {
  const Memory& memory = TheDriver().memory;
  const Allocation* const allocation = memory.Find(address);
  if (allocation == nullptr || allocation->address != address || allocation->kind != kind) {
    Fail(CUDA_ERROR_INVALID_VALUE, "0x%lx does not start an allocation of this kind (%s)", address,
         memory.Describe(address));
  }
  return allocation->device;
}

// Freeing waits for the device.
void Free(Allocation::Kind kind, uint64_t address) {
  CurrentContext();
  if (address == 0) return;
  RequireSafeFromCapture();
  WaitFor(TheDriver().contexts[OwnerOf(kind, address)]);
  TheDriver().memory.Free(address);
}

}  // namespace

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return Call(__func__, [&] {
    CUdeviceptr& result = Required(address);
    result = Allocate(Allocation::kDevice, bytes);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return Call(__func__, [&] { Free(Allocation::kDevice, address); });
}

// With unified addressing, all pinned memory is portable and mapped, whatever the flags.
CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  return Call(__func__, [&] {
    void*& result = Required(pointer);
    if (flags &
        ~(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED)) {
      Fail(CUDA_ERROR_INVALID_VALUE, "unknown flags %u", flags);
    }
    result = reinterpret_cast<void*>(Allocate(Allocation::kPinnedHost, bytes));
  });
}

CUresult cuMemAllocHost(void** pointer, size_t bytes) { return cuMemHostAlloc(pointer, bytes, 0); }

CUresult cuMemFreeHost(void* pointer) {
  return Call(__func__, [&] { Free(Allocation::kPinnedHost, AddressOf(pointer)); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned flags) {
  return Call(__func__, [&] {
    CurrentContext();
    const Allocation* const allocation = TheDriver().memory.Find(AddressOf(pointer));
    if (flags != 0 || allocation == nullptr || allocation->kind != Allocation::kPinnedHost) {
      Fail(CUDA_ERROR_INVALID_VALUE, "the pointer must be to pinned memory, and the flags zero");
    }
    Required(address) = AddressOf(pointer);
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return Call(__func__, [&] {
    const uint64_t used = TheDriver().memory.BytesUsedOn(CurrentContext().device);
    Required(total) = TheDriver().model.memory_bytes();
    Required(free) = *total - used;
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  return Call(__func__, [&] {
    CurrentContext();
    const Allocation* const allocation = TheDriver().memory.Find(address);
    if (allocation == nullptr) Fail(CUDA_ERROR_NOT_FOUND, "0x%llx is in no allocation", address);
    if (base != nullptr) *base = allocation->address;
    if (bytes != nullptr) *bytes = allocation->size;
  });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return Copy(__func__, to, Side::kEither, from, Side::kEither, bytes, std::nullopt);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Copy(__func__, to, Side::kEither, from, Side::kEither, bytes, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return Copy(__func__, to, Side::kDevice, AddressOf(from), Side::kHost, bytes, std::nullopt);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return Copy(__func__, to, Side::kDevice, AddressOf(from), Side::kHost, bytes, stream);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return Copy(__func__, AddressOf(to), Side::kHost, from, Side::kDevice, bytes, std::nullopt);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Copy(__func__, AddressOf(to), Side::kHost, from, Side::kDevice, bytes, stream);
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return Copy(__func__, to, Side::kDevice, from, Side::kDevice, bytes, std::nullopt);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Copy(__func__, to, Side::kDevice, from, Side::kDevice, bytes, stream);
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  return Fill(__func__, to, value, count, std::nullopt);
}

CUresult cuMemsetD16(CUdeviceptr to, unsigned short value, size_t count) {
  return Fill(__func__, to, value, count, std::nullopt);
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
  return Fill(__func__, to, value, count, std::nullopt);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return Fill(__func__, to, value, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
  return Fill(__func__, to, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return Fill(__func__, to, value, count, stream);
}

}  // extern "C"
}  // namespace crossfuse::cudasim
