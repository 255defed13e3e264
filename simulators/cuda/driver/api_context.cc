// Entry points for initialization, devices and contexts.

#include <cstdio>
#include <cstring>

#include "driver/capture.h"
#include "driver/state.h"

namespace crossfuse::cudasim {
namespace {

Context& PrimaryContext(CUdevice device) {
  if (device < 0 || device >= TheDriver().contexts.size()) {
    Fail(CUDA_ERROR_INVALID_DEVICE, "there is no device %d", device);
  }
  return TheDriver().contexts[device];
}

CUcontext HandleOf(Context* context) { return reinterpret_cast<CUcontext>(context); }

Context& FindContext(CUcontext handle) {
  for (Context& context : TheDriver().contexts) {
    if (HandleOf(&context) == handle) return context;
  }
  Fail(CUDA_ERROR_INVALID_CONTEXT, "the handle is of no context");
}

Context& GivenOrCurrent(CUcontext handle) {
  if (handle != nullptr) return FindContext(handle);
  if (ContextStack().empty()) throw Fault{CUDA_ERROR_INVALID_CONTEXT};  // Callers probe this way.
  return *ContextStack().back();
}

void Destroy(Context& context) {
  Driver& driver = TheDriver();
  try {
    WaitFor(context);
  } catch (const Fault& fault) {
    Report("destroying a context", fault);
  }
  AbandonCaptures(context);
  const auto is_its = [&](const auto& object) { return object.context == &context; };
  driver.graphs.RemoveIf(is_its);
  driver.graph_execs.RemoveIf(is_its);
  driver.streams.RemoveIf(is_its);
  driver.events.RemoveIf(is_its);
  driver.functions.RemoveIf(is_its);
  driver.modules.RemoveIf(is_its);
  driver.memory.FreeAllOn(context.device);
  context = {.device = context.device, .references = context.references};
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned flags) {
  Driver& driver = TheDriver();
  const std::lock_guard lock(driver.mutex);
  try {
    if (flags != 0) Fail(CUDA_ERROR_INVALID_VALUE, "the flags must be zero");
    if (!driver.initialized) {
      driver.model = ChosenModel();
      const int count = ChosenDeviceCount();
      if (count == 0) return CUDA_ERROR_NO_DEVICE;
      for (int device = 0; device < count; ++device) driver.contexts.push_back({.device = device});
      driver.initialized = true;
    }
    RequireInitialized();
    return CUDA_SUCCESS;
  } catch (const Fault& fault) {
    return Report(__func__, fault);
  }
}

CUresult cuDriverGetVersion(int* version) {
  if (version == nullptr) return CUDA_ERROR_INVALID_VALUE;
  try {
    *version = ChosenDriverVersion();
    return CUDA_SUCCESS;
  } catch (const Fault& fault) {
    return Report(__func__, fault);
  }
}

// NVIDIA's own libraries reach the driver's private interfaces through this. With this answer the
// CUDA runtime, and so PyTorch, concludes quietly that there is no GPU, and NVRTC does without
// its cache.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  if (table != nullptr) *table = nullptr;
  return CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int* count) {
  return Call(__func__, [&] { Required(count) = static_cast<int>(TheDriver().contexts.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Call(__func__, [&] { Required(device) = PrimaryContext(ordinal).device; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return Call(__func__, [&] {
    PrimaryContext(device);
    if (size <= 0) Fail(CUDA_ERROR_INVALID_VALUE, "the buffer's size is %d", size);
    std::snprintf(&Required(name), size, "Simulated NVIDIA %s", TheDriver().model.name);
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return Call(__func__, [&] {
    std::memcpy(Required(uuid).bytes, "simulated-cuda-", sizeof(uuid->bytes));
    uuid->bytes[15] = static_cast<char>(PrimaryContext(device).device);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return Call(__func__, [&] {
    PrimaryContext(device);
    Required(bytes) = TheDriver().model.memory_bytes();
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return Call(__func__, [&] {
    Required(value) = TheDriver().model.Attribute(attribute, PrimaryContext(device).device);
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return Call(__func__, [&] {
    PrimaryContext(device);
    PrimaryContext(peer);
    Required(can) = 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return Call(__func__, [&] {
    Context& context = PrimaryContext(device);
    Required(handle) = HandleOf(&context);
    if (context.references++ == 0) context.legacy_stream = NewStream(context, CU_STREAM_DEFAULT);
    TheDriver().has_made_context = true;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return Call(__func__, [&] {
    Context& context = PrimaryContext(device);
    if (context.references == 0) Fail(CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (context.references == 1) Destroy(context);
    --context.references;
  });
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return Call(__func__, [&] {
    Context& context = PrimaryContext(device);
    Destroy(context);
    if (context.references > 0) context.legacy_stream = NewStream(context, CU_STREAM_DEFAULT);
  });
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  return Call(__func__, [&] { PrimaryContext(device).flags = flags; });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return Call(__func__, [&] {
    Required(flags) = PrimaryContext(device).flags;
    Required(active) = PrimaryContext(device).references > 0;
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return Call(__func__, [&] {
    Required(handle) = ContextStack().empty() ? nullptr : HandleOf(ContextStack().back());
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return Call(__func__, [&] {
    Context* const context = handle == nullptr ? nullptr : &FindContext(handle);
    if (!ContextStack().empty()) ContextStack().pop_back();
    if (context != nullptr) ContextStack().push_back(context);
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return Call(__func__, [&] { ContextStack().push_back(&FindContext(handle)); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return Call(__func__, [&] {
    if (ContextStack().empty()) Fail(CUDA_ERROR_INVALID_CONTEXT, "there is no context to pop");
    if (handle != nullptr) *handle = HandleOf(ContextStack().back());
    ContextStack().pop_back();
  });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext handle) {
  return Call(__func__, [&] { Required(device) = GivenOrCurrent(handle).device; });
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuCtxGetDevice_v2(device, nullptr); }

CUresult cuCtxSynchronize_v2(CUcontext handle) {
  return Call("cuCtxSynchronize", [&] {
    Context& context = handle != nullptr ? Usable(FindContext(handle)) : CurrentContext();
    RequireNotCapturing(context);
    RequireSafeFromCapture();
    WaitFor(context);
  });
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return Call(__func__, [&] {
    CurrentContext();
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = -5;
  });
}

}  // extern "C"
}  // namespace crossfuse::cudasim
