#include "driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <functional>
#include <memory>

#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::opencl {
namespace {

// The API has no call for this.
const char* NameOf(cl_int result) {
  switch (result) {
#define XF_NAME(name) \
  case CL_##name: return ", " #name
    XF_NAME(DEVICE_NOT_AVAILABLE);
    XF_NAME(COMPILER_NOT_AVAILABLE);
    XF_NAME(MEM_OBJECT_ALLOCATION_FAILURE);
    XF_NAME(OUT_OF_RESOURCES);
    XF_NAME(OUT_OF_HOST_MEMORY);
    XF_NAME(BUILD_PROGRAM_FAILURE);
    XF_NAME(INVALID_VALUE);
    XF_NAME(INVALID_COMMAND_QUEUE);
    XF_NAME(INVALID_MEM_OBJECT);
    XF_NAME(INVALID_BUILD_OPTIONS);
    XF_NAME(INVALID_KERNEL_NAME);
    XF_NAME(INVALID_ARG_SIZE);
    XF_NAME(INVALID_WORK_GROUP_SIZE);
    XF_NAME(INVALID_BUFFER_SIZE);
    XF_NAME(INVALID_GLOBAL_WORK_SIZE);
#undef XF_NAME
    default: return "";
  }
}

// Calls `get(count, items, &count)` for the count, and again for the items. A failure gives none.
template <typename Item, typename Get>
std::vector<Item> Enumerate(Get get) {
  cl_uint count = 0;
  if (get(0, nullptr, &count) != CL_SUCCESS || count == 0) return {};
  std::vector<Item> items(count);
  return get(count, items.data(), nullptr) == CL_SUCCESS ? items : std::vector<Item>();
}

absl::Status FindDevices(Driver& cl) {
  const auto platforms = Enumerate<cl_platform_id>(cl.clGetPlatformIDs);
  if (platforms.empty()) return absl::UnavailableError("the OpenCL loader found no driver");
  for (const cl_device_type type :
       {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ACCELERATOR, CL_DEVICE_TYPE_CPU}) {
    for (cl_platform_id platform : platforms) {
      for (cl_device_id device :
           Enumerate<cl_device_id>(std::bind_front(cl.clGetDeviceIDs, platform, type))) {
        if (std::ranges::count(cl.devices, device) == 0) cl.devices.push_back(device);
      }
    }
  }
  if (cl.devices.empty()) return absl::UnavailableError("the OpenCL drivers see no device");
  return absl::OkStatus();
}

// What the program is linked with comes first, and so does a tool that is preloaded, as by
// oclgrind.
absl::StatusOr<VendorLibrary> FindLoader() {
  Dl_info present = {};
  const void* symbol = dlsym(RTLD_DEFAULT, "clGetPlatformIDs");
  if (symbol && dladdr(symbol, &present) != 0) return VendorLibrary::Open(present.dli_fname);
  return VendorLibrary::Find({}, {"libOpenCL.so.1", "libOpenCL.so"});
}

absl::StatusOr<const Driver*> Open() {
  absl::StatusOr<VendorLibrary> library = FindLoader();
  XF_RETURN_IF_ERROR(WithContext(library.status(), "the OpenCL loader was not loaded"));
  auto driver = std::make_unique<Driver>();
#define XF_BIND(name) library->Bind(driver->name, #name);
  XF_OPENCL_FUNCTIONS(XF_BIND)
#undef XF_BIND
#define XF_BIND(name) driver->has_later_functions &= library->TryBind(driver->name, #name);
  XF_OPENCL_LATER_FUNCTIONS(XF_BIND)
#undef XF_BIND
  XF_RETURN_IF_ERROR(library->status());
  XF_RETURN_IF_ERROR(FindDevices(*driver));
  return driver.release();
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Get() {
  static const auto* const driver = new absl::StatusOr<const Driver*>(Open());
  return *driver;
}

std::string Driver::TextInfo(cl_device_id device, cl_device_info key) const {
  return Text(std::bind_front(clGetDeviceInfo, device, key));
}

std::string Driver::PlatformInfo(cl_device_id device, cl_platform_info key) const {
  return Text(
      std::bind_front(clGetPlatformInfo, Info<cl_platform_id>(device, CL_DEVICE_PLATFORM), key));
}

absl::Status Error(cl_int result, absl::string_view action) {
  const std::string message =
      absl::StrCat(action, " failed with OpenCL error ", result, NameOf(result));
  const bool too_much = result == CL_MEM_OBJECT_ALLOCATION_FAILURE ||
                        result == CL_OUT_OF_HOST_MEMORY || result == CL_INVALID_BUFFER_SIZE;
  return too_much ? absl::ResourceExhaustedError(message) : absl::InternalError(message);
}

}  // namespace crossfuse::opencl
