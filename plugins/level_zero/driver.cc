#include "driver.h"

#include <functional>
#include <memory>

#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::level_zero {
namespace {

constexpr uint32_t kIntel = 0x8086;

// The API has no call for this.
const char* NameOf(ze_result_t result) {
  switch (result) {
#define XF_NAME(name) \
  case ZE_RESULT_ERROR_##name: return ", " #name
    XF_NAME(DEVICE_LOST);
    XF_NAME(OUT_OF_HOST_MEMORY);
    XF_NAME(OUT_OF_DEVICE_MEMORY);
    XF_NAME(MODULE_BUILD_FAILURE);
    XF_NAME(UNINITIALIZED);
    XF_NAME(UNSUPPORTED_FEATURE);
    XF_NAME(UNSUPPORTED_SIZE);
    XF_NAME(INVALID_ARGUMENT);
    XF_NAME(INVALID_NULL_HANDLE);
    XF_NAME(INVALID_KERNEL_NAME);
    XF_NAME(INVALID_GROUP_SIZE_DIMENSION);
    XF_NAME(INVALID_KERNEL_ARGUMENT_SIZE);
#undef XF_NAME
    default: return "";
  }
}

absl::Status FindGpus(Driver& ze) {
  const ze_result_t started = ze.zeInit(ZE_INIT_FLAG_GPU_ONLY);
  if (started == ZE_RESULT_ERROR_UNINITIALIZED) {
    return absl::UnavailableError("the Level Zero loader found no driver that has a GPU");
  }
  XF_RETURN_IF_ERROR(Check(started, "starting Level Zero"));
  XF_ASSIGN_OR_RETURN(const auto drivers,
                      List(ze_driver_handle_t{}, "listing drivers", ze.zeDriverGet));
  for (ze_driver_handle_t driver : drivers) {
    XF_ASSIGN_OR_RETURN(const auto devices, List(ze_device_handle_t{}, "listing devices",
                                                 std::bind_front(ze.zeDeviceGet, driver)));
    for (ze_device_handle_t device : devices) {
      // With this structure type, timerResolution is in ticks a second.
      Gpu gpu = {driver, device, {.stype = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2}};
      XF_RETURN_IF_ERROR(Check(ze.zeDeviceGetProperties(device, &gpu.properties),
                               "reading a device's properties"));
      if (gpu.properties.type == ZE_DEVICE_TYPE_GPU && gpu.properties.vendorId == kIntel) {
        ze.gpus.push_back(gpu);
      }
    }
  }
  if (ze.gpus.empty()) return absl::UnavailableError("the Level Zero drivers see no Intel GPU");
  return absl::OkStatus();
}

absl::StatusOr<const Driver*> Open() {
  absl::StatusOr<VendorLibrary> library = VendorLibrary::Find({}, {"libze_loader.so.1"});
  XF_RETURN_IF_ERROR(WithContext(library.status(), "the Level Zero loader was not loaded"));
  auto driver = std::make_unique<Driver>();
#define XF_BIND(name) library->Bind(driver->name, #name);
  XF_LEVEL_ZERO_FUNCTIONS(XF_BIND)
#undef XF_BIND
  library->TryBind(driver->zeDriverGetDefaultContext, "zeDriverGetDefaultContext");
  XF_RETURN_IF_ERROR(library->status());
  XF_RETURN_IF_ERROR(FindGpus(*driver));
  return driver.release();
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Get() {
  static const auto* const driver = new absl::StatusOr<const Driver*>(Open());
  return *driver;
}

absl::Status Error(ze_result_t result, absl::string_view action) {
  const std::string message =
      absl::StrCat(action, " failed with Level Zero error 0x",
                   absl::Hex(static_cast<uint32_t>(result)), NameOf(result));
  const bool too_much = result == ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY ||
                        result == ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY ||
                        result == ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
  return too_much ? absl::ResourceExhaustedError(message) : absl::InternalError(message);
}

}  // namespace crossfuse::level_zero
