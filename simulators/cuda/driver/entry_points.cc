// Looking up entry points by name and version, and the names of results.

#include <cudaTypedefs.h>

#include <cstring>

#include "fault.h"

namespace crossfuse::cudasim {
namespace {

struct Result {
  CUresult code;
  const char* name;
  const char* description;
};

#define RESULT(code, description) {code, #code, description}
constexpr Result kResults[] = {
    RESULT(CUDA_SUCCESS, "no error"),
    RESULT(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    RESULT(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    RESULT(CUDA_ERROR_NOT_INITIALIZED, "the driver is not initialized"),
    RESULT(CUDA_ERROR_DEINITIALIZED, "the driver is shutting down"),
    RESULT(CUDA_ERROR_STUB_LIBRARY, "the driver is a stub library"),
    RESULT(CUDA_ERROR_NO_DEVICE, "there is no CUDA device"),
    RESULT(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    RESULT(CUDA_ERROR_INVALID_IMAGE, "invalid kernel image"),
    RESULT(CUDA_ERROR_INVALID_CONTEXT, "invalid context"),
    RESULT(CUDA_ERROR_NO_BINARY_FOR_GPU, "the kernel image is not for this device"),
    RESULT(CUDA_ERROR_INVALID_PTX, "the PTX cannot be run"),
    RESULT(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the PTX is too new"),
    RESULT(CUDA_ERROR_INVALID_HANDLE, "invalid handle"),
    RESULT(CUDA_ERROR_ILLEGAL_STATE, "the resource is in the wrong state"),
    RESULT(CUDA_ERROR_NOT_FOUND, "the name was not found"),
    RESULT(CUDA_ERROR_NOT_READY, "the work has not finished"),
    RESULT(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal memory access"),
    RESULT(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "the launch needs too many resources"),
    RESULT(CUDA_ERROR_LAUNCH_TIMEOUT, "the launch timed out"),
    RESULT(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context is destroyed"),
    RESULT(CUDA_ERROR_ASSERT, "an assertion failed on the device"),
    RESULT(CUDA_ERROR_ILLEGAL_INSTRUCTION, "illegal instruction"),
    RESULT(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"),
    RESULT(CUDA_ERROR_INVALID_ADDRESS_SPACE, "the operation is not allowed in this address space"),
    RESULT(CUDA_ERROR_INVALID_PC, "invalid program counter"),
    RESULT(CUDA_ERROR_LAUNCH_FAILED, "the launch failed"),
    RESULT(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE, "too many blocks for a cooperative launch"),
    RESULT(CUDA_ERROR_NOT_PERMITTED, "the operation is not permitted"),
    RESULT(CUDA_ERROR_NOT_SUPPORTED, "the operation is not supported"),
    RESULT(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the operation is not allowed during a capture"),
    RESULT(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture"),
    RESULT(CUDA_ERROR_STREAM_CAPTURE_MERGE, "two captures would be merged"),
    RESULT(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture did not begin on this stream"),
    RESULT(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "the capture has work that was not joined"),
    RESULT(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a dependency would cross a capture's boundary"),
    RESULT(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capture"),
    RESULT(CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture"),
    RESULT(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread"),
    RESULT(CUDA_ERROR_INVALID_CLUSTER_SIZE, "invalid cluster size"),
    RESULT(CUDA_ERROR_UNKNOWN, "unknown error"),
};
#undef RESULT

CUresult Describe(CUresult code, const char* Result::* field, const char** text) {
  if (text == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *text = nullptr;
  for (const Result& result : kResults) {
    if (result.code == code) *text = result.*field;
  }
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult GetProcAddressV1(const char* name, void** function, int version, cuuint64_t flags) {
  const CUresult result = cuGetProcAddress(name, function, version, flags, nullptr);
  return result == CUDA_SUCCESS && *function == nullptr ? CUDA_ERROR_NOT_FOUND : result;
}

// Compiles only if the function has the type that NVIDIA's header gives to that version.
template <typename Pointer>
void* Erase(Pointer function) {
  return reinterpret_cast<void*>(function);
}

struct EntryPoint {
  const char* name;
  int since;
  void* function;
};

// Versions of one name are in rising order.
#define ENTRY(name, since) {#name, since, Erase<PFN_##name##_v##since>(name)}
const EntryPoint kEntryPoints[] = {
    ENTRY(cuCtxGetCurrent, 4000),
    ENTRY(cuCtxGetDevice, 2000),
    {"cuCtxGetDevice", 13000, Erase<PFN_cuCtxGetDevice_v13000>(cuCtxGetDevice_v2)},
    ENTRY(cuCtxGetStreamPriorityRange, 5050),
    ENTRY(cuCtxPopCurrent, 4000),
    ENTRY(cuCtxPushCurrent, 4000),
    ENTRY(cuCtxSetCurrent, 4000),
    ENTRY(cuCtxSynchronize, 2000),
    {"cuCtxSynchronize", 13000, Erase<PFN_cuCtxSynchronize_v13000>(cuCtxSynchronize_v2)},
    ENTRY(cuDeviceCanAccessPeer, 4000),
    ENTRY(cuDeviceGet, 2000),
    ENTRY(cuDeviceGetAttribute, 2000),
    ENTRY(cuDeviceGetCount, 2000),
    ENTRY(cuDeviceGetName, 2000),
    ENTRY(cuDeviceGetUuid, 9020),
    ENTRY(cuDevicePrimaryCtxGetState, 7000),
    ENTRY(cuDevicePrimaryCtxRelease, 11000),
    ENTRY(cuDevicePrimaryCtxReset, 11000),
    ENTRY(cuDevicePrimaryCtxRetain, 7000),
    ENTRY(cuDevicePrimaryCtxSetFlags, 11000),
    ENTRY(cuDeviceTotalMem, 3020),
    ENTRY(cuDriverGetVersion, 2020),
    ENTRY(cuEventCreate, 2000),
    ENTRY(cuEventDestroy, 4000),
    ENTRY(cuEventElapsedTime, 2000),
    ENTRY(cuEventQuery, 2000),
    ENTRY(cuEventRecord, 2000),
    ENTRY(cuEventSynchronize, 2000),
    ENTRY(cuFuncGetAttribute, 2020),
    ENTRY(cuFuncSetAttribute, 9000),
    ENTRY(cuGetErrorName, 6000),
    ENTRY(cuGetErrorString, 6000),
    ENTRY(cuGetExportTable, 3000),
    {"cuGetProcAddress", 11030, Erase<PFN_cuGetProcAddress_v11030>(GetProcAddressV1)},
    ENTRY(cuGetProcAddress, 12000),
    ENTRY(cuGraphAddDependencies, 12030),
    ENTRY(cuGraphAddKernelNode, 12000),
    ENTRY(cuGraphCreate, 10000),
    ENTRY(cuGraphDestroy, 10000),
    ENTRY(cuGraphExecDestroy, 10000),
    ENTRY(cuGraphExecKernelNodeSetParams, 12000),
    ENTRY(cuGraphGetNodes, 10000),
    ENTRY(cuGraphInstantiateWithFlags, 11040),
    ENTRY(cuGraphLaunch, 10000),
    ENTRY(cuInit, 2000),
    ENTRY(cuLaunchCooperativeKernel, 9000),
    ENTRY(cuLaunchKernel, 4000),
    ENTRY(cuLaunchKernelEx, 11060),
    ENTRY(cuMemAlloc, 3020),
    ENTRY(cuMemAllocHost, 3020),
    ENTRY(cuMemFree, 3020),
    ENTRY(cuMemFreeHost, 2000),
    ENTRY(cuMemGetAddressRange, 3020),
    ENTRY(cuMemGetInfo, 3020),
    ENTRY(cuMemHostAlloc, 2020),
    ENTRY(cuMemHostGetDevicePointer, 3020),
    ENTRY(cuMemcpy, 4000),
    ENTRY(cuMemcpyAsync, 4000),
    ENTRY(cuMemcpyDtoD, 3020),
    ENTRY(cuMemcpyDtoDAsync, 3020),
    ENTRY(cuMemcpyDtoH, 3020),
    ENTRY(cuMemcpyDtoHAsync, 3020),
    ENTRY(cuMemcpyHtoD, 3020),
    ENTRY(cuMemcpyHtoDAsync, 3020),
    ENTRY(cuMemsetD16, 3020),
    ENTRY(cuMemsetD16Async, 3020),
    ENTRY(cuMemsetD32, 3020),
    ENTRY(cuMemsetD32Async, 3020),
    ENTRY(cuMemsetD8, 3020),
    ENTRY(cuMemsetD8Async, 3020),
    ENTRY(cuModuleGetFunction, 2000),
    ENTRY(cuModuleGetGlobal, 3020),
    ENTRY(cuModuleLoadData, 2000),
    ENTRY(cuModuleLoadDataEx, 2010),
    ENTRY(cuModuleUnload, 2000),
    ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050),
    ENTRY(cuOccupancyMaxActiveClusters, 11070),
    ENTRY(cuStreamBeginCapture, 10010),
    ENTRY(cuStreamCreate, 2000),
    ENTRY(cuStreamCreateWithPriority, 5050),
    ENTRY(cuStreamDestroy, 4000),
    ENTRY(cuStreamEndCapture, 10000),
    ENTRY(cuStreamGetCaptureInfo, 12030),
    ENTRY(cuStreamGetCtx, 9020),
    {"cuStreamGetCtx", 12050, Erase<PFN_cuStreamGetCtx_v12050>(cuStreamGetCtx_v2)},
    ENTRY(cuStreamGetFlags, 5050),
    ENTRY(cuStreamGetPriority, 5050),
    ENTRY(cuStreamIsCapturing, 10000),
    ENTRY(cuStreamQuery, 2000),
    ENTRY(cuStreamSynchronize, 2000),
    ENTRY(cuStreamWaitEvent, 3020),
    ENTRY(cuThreadExchangeStreamCaptureMode, 10010),
};
#undef ENTRY

}  // namespace

extern "C" {

CUresult cuGetErrorName(CUresult code, const char** name) {
  return Describe(code, &Result::name, name);
}

CUresult cuGetErrorString(CUresult code, const char** description) {
  return Describe(code, &Result::description, description);
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  if (name == nullptr || function == nullptr || version > CUDA_VERSION) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *function = nullptr;
  CUdriverProcAddressQueryResult found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const EntryPoint& entry : kEntryPoints) {
    // The variants that read a null stream as the per-thread one are not provided.
    if (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) break;
    if (std::strcmp(entry.name, name) != 0) continue;
    if (entry.since <= version) *function = entry.function;
    found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
  }
  if (status != nullptr) *status = found;
  return CUDA_SUCCESS;
}

// Older symbols, which cuda.h hides behind macros.
#undef cuGetProcAddress
#undef cuEventElapsedTime

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
  return GetProcAddressV1(name, function, version, flags);
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}

}  // extern "C"
}  // namespace crossfuse::cudasim
