// The ICD loader, opened at run time, and the devices that its drivers offer.
#pragma once

#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl_ext.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace crossfuse::opencl {

// All of these are in OpenCL 1.2.
#define XF_OPENCL_FUNCTIONS(X) \
  X(clGetPlatformIDs)          \
  X(clGetPlatformInfo)         \
  X(clGetDeviceIDs)            \
  X(clGetDeviceInfo)           \
  X(clCreateContext)           \
  X(clReleaseContext)          \
  X(clCreateCommandQueue)      \
  X(clReleaseCommandQueue)     \
  X(clFinish)                  \
  X(clCreateBuffer)            \
  X(clReleaseMemObject)        \
  X(clEnqueueReadBuffer)       \
  X(clEnqueueWriteBuffer)      \
  X(clEnqueueCopyBuffer)       \
  X(clCreateProgramWithSource) \
  X(clBuildProgram)            \
  X(clGetProgramBuildInfo)     \
  X(clReleaseProgram)          \
  X(clCreateKernel)            \
  X(clGetKernelWorkGroupInfo)  \
  X(clReleaseKernel)           \
  X(clSetKernelArg)            \
  X(clEnqueueNDRangeKernel)

// These are null in a loader from before OpenCL 2.1.
#define XF_OPENCL_LATER_FUNCTIONS(X) \
  X(clSVMAlloc)                      \
  X(clSVMFree)                       \
  X(clEnqueueSVMMemcpy)              \
  X(clSetKernelArgSVMPointer)        \
  X(clGetKernelSubGroupInfo)

// Calls `get(bytes, items, &bytes)` for the size, and again for the items. A failure gives none.
template <typename Item, typename Get>
std::vector<Item> List(Get get) {
  size_t bytes = 0;
  if (get(0, nullptr, &bytes) != CL_SUCCESS) return {};
  std::vector<Item> items(bytes / sizeof(Item));
  if (items.empty() || get(bytes, items.data(), nullptr) != CL_SUCCESS) return {};
  return items;
}

template <typename Get>
std::string Text(Get get) {
  std::vector<char> text = List<char>(get);
  text.push_back('\0');
  return text.data();
}

struct Driver {
  // Opens the loader on the first call. Having no device is an error.
  static absl::StatusOr<const Driver*> Get();

  // A device's property, which is 0 or empty if the device does not know it.
  template <typename T>
  T Info(cl_device_id device, cl_device_info key) const {
    T value = {};
    // NOLINTNEXTLINE(bugprone-sizeof-expression): some properties are handles.
    return clGetDeviceInfo(device, key, sizeof(T), &value, nullptr) == CL_SUCCESS ? value : T{};
  }
  std::string TextInfo(cl_device_id device, cl_device_info key) const;
  std::string PlatformInfo(cl_device_id device, cl_platform_info key) const;

  std::vector<cl_device_id> devices;  // GPUs, then accelerators, and then processors.
  bool has_later_functions = true;
#define XF_DECLARE(name) decltype(&::name) name = nullptr;
  XF_OPENCL_FUNCTIONS(XF_DECLARE)
  XF_OPENCL_LATER_FUNCTIONS(XF_DECLARE)
#undef XF_DECLARE
};

// An error that says what was being done, and names the result.
absl::Status Error(cl_int result, absl::string_view action);
inline absl::Status Check(cl_int result, absl::string_view action) {
  return result == CL_SUCCESS ? absl::OkStatus() : Error(result, action);
}

}  // namespace crossfuse::opencl
