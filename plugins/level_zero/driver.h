// The Level Zero loader, opened at run time, and the GPUs that its drivers offer.
#pragma once

#include <level_zero/ze_api.h>

#include <vector>

#include "absl/status/statusor.h"

namespace crossfuse::level_zero {

// All of these are in version 1.0 of the API.
#define XF_LEVEL_ZERO_FUNCTIONS(X)           \
  X(zeInit)                                  \
  X(zeDriverGet)                             \
  X(zeDeviceGet)                             \
  X(zeDeviceGetProperties)                   \
  X(zeDeviceGetComputeProperties)            \
  X(zeDeviceGetModuleProperties)             \
  X(zeDeviceGetCommandQueueGroupProperties)  \
  X(zeContextCreate)                         \
  X(zeContextDestroy)                        \
  X(zeMemAllocDevice)                        \
  X(zeMemAllocHost)                          \
  X(zeMemGetAllocProperties)                 \
  X(zeMemFree)                               \
  X(zeCommandListCreateImmediate)            \
  X(zeCommandListDestroy)                    \
  X(zeCommandListAppendBarrier)              \
  X(zeCommandListAppendMemoryCopy)           \
  X(zeCommandListAppendLaunchKernel)         \
  X(zeCommandListAppendWriteGlobalTimestamp) \
  X(zeEventPoolCreate)                       \
  X(zeEventPoolDestroy)                      \
  X(zeEventCreate)                           \
  X(zeEventDestroy)                          \
  X(zeEventHostSynchronize)                  \
  X(zeEventHostReset)                        \
  X(zeModuleCreate)                          \
  X(zeModuleDestroy)                         \
  X(zeModuleBuildLogGetString)               \
  X(zeModuleBuildLogDestroy)                 \
  X(zeKernelCreate)                          \
  X(zeKernelDestroy)                         \
  X(zeKernelSetGroupSize)                    \
  X(zeKernelSetArgumentValue)

struct Gpu {
  ze_driver_handle_t driver;
  ze_device_handle_t device;
  ze_device_properties_t properties;
};

struct Driver {
  // Opens and initializes the loader on the first call. Having no GPU is an error.
  static absl::StatusOr<const Driver*> Get();

  std::vector<Gpu> gpus;  // Intel's only, in the loader's order.
#define XF_DECLARE(name) decltype(&::name) name = nullptr;
  XF_LEVEL_ZERO_FUNCTIONS(XF_DECLARE)
#undef XF_DECLARE
  // From version 1.14. It is null in an older loader, and gives null for an older driver.
  ze_context_handle_t (*zeDriverGetDefaultContext)(ze_driver_handle_t) = nullptr;
};

// An error that says what was being done, and names the result.
absl::Status Error(ze_result_t result, absl::string_view action);
inline absl::Status Check(ze_result_t result, absl::string_view action) {
  return result == ZE_RESULT_SUCCESS ? absl::OkStatus() : Error(result, action);
}

// Calls `get(&count, items)` for the count, and again for that many copies of `blank`.
template <typename Item, typename Get>
absl::StatusOr<std::vector<Item>> List(Item blank, absl::string_view action, Get get) {
  uint32_t count = 0;
  ze_result_t result = get(&count, nullptr);
  std::vector<Item> items(count, blank);
  if (result == ZE_RESULT_SUCCESS && count > 0) result = get(&count, items.data());
  if (result != ZE_RESULT_SUCCESS) return Error(result, action);
  items.resize(count);
  return items;
}

}  // namespace crossfuse::level_zero
