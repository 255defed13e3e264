// The CUDA driver API, opened at run time.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "absl/status/statusor.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse::cuda {

// X(member, exported symbol, type). Each entry pins one version of a function, since the plain
// names are the oldest ABI, and the header's macros move from release to release. All of them take
// stream 0 to be the legacy stream, as PyTorch does.
#define XF_CUDA_FUNCTIONS(X)                                                                     \
  X(init, "cuInit", PFN_cuInit_v2000)                                                            \
  X(error_name, "cuGetErrorName", PFN_cuGetErrorName_v6000)                                      \
  X(error_string, "cuGetErrorString", PFN_cuGetErrorString_v6000)                                \
  X(device_count, "cuDeviceGetCount", PFN_cuDeviceGetCount_v2000)                                \
  X(device_get, "cuDeviceGet", PFN_cuDeviceGet_v2000)                                            \
  X(device_name, "cuDeviceGetName", PFN_cuDeviceGetName_v2000)                                   \
  X(device_attribute, "cuDeviceGetAttribute", PFN_cuDeviceGetAttribute_v2000)                    \
  X(retain_context, "cuDevicePrimaryCtxRetain", PFN_cuDevicePrimaryCtxRetain_v7000)              \
  X(release_context, "cuDevicePrimaryCtxRelease_v2", PFN_cuDevicePrimaryCtxRelease_v11000)       \
  X(current_context, "cuCtxGetCurrent", PFN_cuCtxGetCurrent_v4000)                               \
  X(push_context, "cuCtxPushCurrent_v2", PFN_cuCtxPushCurrent_v4000)                             \
  X(pop_context, "cuCtxPopCurrent_v2", PFN_cuCtxPopCurrent_v4000)                                \
  X(synchronize_context, "cuCtxSynchronize", PFN_cuCtxSynchronize_v2000)                         \
  X(alloc, "cuMemAlloc_v2", PFN_cuMemAlloc_v3020)                                                \
  X(free, "cuMemFree_v2", PFN_cuMemFree_v3020)                                                   \
  X(host_alloc, "cuMemHostAlloc", PFN_cuMemHostAlloc_v2020)                                      \
  X(host_free, "cuMemFreeHost", PFN_cuMemFreeHost_v2000)                                         \
  X(host_device_pointer, "cuMemHostGetDevicePointer_v2", PFN_cuMemHostGetDevicePointer_v3020)    \
  X(copy_to_device, "cuMemcpyHtoDAsync_v2", PFN_cuMemcpyHtoDAsync_v3020)                         \
  X(copy_to_host, "cuMemcpyDtoHAsync_v2", PFN_cuMemcpyDtoHAsync_v3020)                           \
  X(copy_on_device, "cuMemcpyDtoDAsync_v2", PFN_cuMemcpyDtoDAsync_v3020)                         \
  X(load_module, "cuModuleLoadData", PFN_cuModuleLoadData_v2000)                                 \
  X(unload_module, "cuModuleUnload", PFN_cuModuleUnload_v2000)                                   \
  X(get_function, "cuModuleGetFunction", PFN_cuModuleGetFunction_v2000)                          \
  X(function_attribute, "cuFuncGetAttribute", PFN_cuFuncGetAttribute_v2020)                      \
  X(set_function_attribute, "cuFuncSetAttribute", PFN_cuFuncSetAttribute_v9000)                  \
  X(launch, "cuLaunchKernel", PFN_cuLaunchKernel_v4000)                                          \
  X(synchronize_stream, "cuStreamSynchronize", PFN_cuStreamSynchronize_v2000)                    \
  X(create_stream, "cuStreamCreate", PFN_cuStreamCreate_v2000)                                   \
  X(destroy_stream, "cuStreamDestroy_v2", PFN_cuStreamDestroy_v4000)                             \
  X(is_capturing, "cuStreamIsCapturing", PFN_cuStreamIsCapturing_v10000)                         \
  X(create_event, "cuEventCreate", PFN_cuEventCreate_v2000)                                      \
  X(destroy_event, "cuEventDestroy_v2", PFN_cuEventDestroy_v4000)                                \
  X(record_event, "cuEventRecord", PFN_cuEventRecord_v2000)                                      \
  X(synchronize_event, "cuEventSynchronize", PFN_cuEventSynchronize_v2000)                       \
  X(elapsed_time, "cuEventElapsedTime", PFN_cuEventElapsedTime_v2000)                            \
  X(create_graph, "cuGraphCreate", PFN_cuGraphCreate_v10000)                                     \
  X(destroy_graph, "cuGraphDestroy", PFN_cuGraphDestroy_v10000)                                  \
  X(instantiate, "cuGraphInstantiateWithFlags", PFN_cuGraphInstantiateWithFlags_v11040)          \
  X(destroy_instance, "cuGraphExecDestroy", PFN_cuGraphExecDestroy_v10000)                       \
  X(launch_graph, "cuGraphLaunch", PFN_cuGraphLaunch_v10000)                                     \
  X(add_node, "cuGraphAddKernelNode_v2", PFN_cuGraphAddKernelNode_v12000)                        \
  X(update_node, "cuGraphExecKernelNodeSetParams_v2", PFN_cuGraphExecKernelNodeSetParams_v12000) \
  X(launch_with_attributes, "cuLaunchKernelEx", PFN_cuLaunchKernelEx_v11060)                     \
  X(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode",                                  \
    PFN_cuThreadExchangeStreamCaptureMode_v10010)

inline CUdeviceptr Address(xf_pointer pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer.base) + pointer.offset;
}

struct Driver {
  // Opens and initializes the driver on the first call.
  static absl::StatusOr<const Driver*> Get();

  // An error that says what was being done, and gives the driver's name and text for the result.
  absl::Status Check(CUresult result, absl::string_view action) const {
    return result == CUDA_SUCCESS ? absl::OkStatus() : Error(result, action);
  }
  absl::Status Error(CUresult result, absl::string_view action) const;

#define XF_DECLARE(member, symbol, Type) Type member = nullptr;
  XF_CUDA_FUNCTIONS(XF_DECLARE)
#undef XF_DECLARE
  // Null before CUDA 12.3, whose graphs were the first to have programmatic edges.
  PFN_cuGraphAddDependencies_v12030 add_edges = nullptr;
};

}  // namespace crossfuse::cuda
