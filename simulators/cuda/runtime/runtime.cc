// As much of the CUDA runtime as PyTorch needs for its memory, copies, streams, events and graphs,
// over the simulated driver. Loaded ahead of NVIDIA's, it takes these calls and leaves the rest to
// fail. The two APIs have the same handles, flags and error codes.

#include <cuda.h>
#include <driver_types.h>

#include <map>
#include <utility>

namespace {

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t Result(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

// Leaves no context current, as on a thread of autograd's that has not yet launched anything.
template <typename... Parameters, typename... Arguments>
cudaError_t Forward(CUresult (*function)(Parameters...), Arguments... arguments) {
  thread_local std::map<int, CUcontext> contexts;
  CUcontext& context = contexts[current_device];
  CUresult result = cuInit(0);
  if (result == CUDA_SUCCESS && !context)
    result = cuDevicePrimaryCtxRetain(&context, current_device);
  if (result != CUDA_SUCCESS) return Result(result);
  cuCtxPushCurrent(context);
  result = function(Parameters(arguments)...);
  cuCtxPopCurrent(nullptr);
  return Result(result);
}

const char* Describe(CUresult (*describe)(CUresult, const char**), cudaError_t error) {
  const char* text = nullptr;
  return describe(static_cast<CUresult>(error), &text) == CUDA_SUCCESS ? text : "unknown error";
}

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return Describe(cuGetErrorName, error); }
const char* cudaGetErrorString(cudaError_t error) { return Describe(cuGetErrorString, error); }
cudaError_t cudaDriverGetVersion(int* version) { return Result(cuDriverGetVersion(version)); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             CUdriverProcAddressQueryResult* status) {
  return Result(cuGetProcAddress(name, function, version, flags, status));
}

cudaError_t cudaGetDeviceCount(int* count) {
  const CUresult result = cuInit(0);
  return Result(result != CUDA_SUCCESS ? result : cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return Forward(cuDeviceGet, &current_device, device); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return Forward(cuDeviceGetAttribute, value, attribute, device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  for (const auto& [value, attribute] :
       {std::pair(&p.major, cudaDevAttrComputeCapabilityMajor),
        std::pair(&p.minor, cudaDevAttrComputeCapabilityMinor),
        std::pair(&p.multiProcessorCount, cudaDevAttrMultiProcessorCount),
        std::pair(&p.warpSize, cudaDevAttrWarpSize),
        std::pair(&p.maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock),
        std::pair(&p.maxThreadsPerMultiProcessor, cudaDevAttrMaxThreadsPerMultiProcessor)}) {
    if (const cudaError_t error = cudaDeviceGetAttribute(value, attribute, device)) return error;
  }
  cuDeviceTotalMem(&p.totalGlobalMem, device);
  return Result(cuDeviceGetName(p.name, sizeof(p.name), device));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return Forward(cuDeviceCanAccessPeer, can, device, peer);
}

cudaError_t cudaDeviceSynchronize() { return Forward(cuCtxSynchronize); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return Forward(cuCtxGetStreamPriorityRange, least, greatest);
}

// Unlike the driver, the runtime answers a request for no bytes, with a null pointer.
cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = nullptr;
  return bytes == 0 ? cudaSuccess : Forward(cuMemAlloc, pointer, bytes);
}
cudaError_t cudaFree(void* pointer) { return Forward(cuMemFree, pointer); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return Forward(cuMemGetInfo, free, total);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            CUstream stream) {
  return Forward(cuMemcpyAsync, to, from, bytes, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, CUstream stream) {
  return Forward(cuMemsetD8Async, to, value, bytes, stream);
}

// PyTorch's own kernels are machine code. It looks for their failure in the last error.
cudaError_t cudaLaunchKernel() { return Result(CUDA_ERROR_NOT_SUPPORTED); }
cudaError_t cudaLaunchKernelExC() { return Result(CUDA_ERROR_NOT_SUPPORTED); }

cudaError_t cudaStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return Forward(cuStreamCreateWithPriority, stream, flags, priority);
}
cudaError_t cudaStreamQuery(CUstream stream) { return Forward(cuStreamQuery, stream); }
cudaError_t cudaStreamSynchronize(CUstream stream) { return Forward(cuStreamSynchronize, stream); }
cudaError_t cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return Forward(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaEventCreateWithFlags(CUevent* event, unsigned flags) {
  return Forward(cuEventCreate, event, flags);
}
cudaError_t cudaEventDestroy(CUevent event) { return Forward(cuEventDestroy, event); }
cudaError_t cudaEventRecord(CUevent event, CUstream stream) {
  return Forward(cuEventRecord, event, stream);
}
cudaError_t cudaEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  return flags == 0 ? cudaEventRecord(event, stream) : Result(CUDA_ERROR_NOT_SUPPORTED);
}
cudaError_t cudaEventQuery(CUevent event) { return Forward(cuEventQuery, event); }
cudaError_t cudaEventSynchronize(CUevent event) { return Forward(cuEventSynchronize, event); }

cudaError_t cudaThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Forward(cuThreadExchangeStreamCaptureMode, mode);
}
cudaError_t cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return Forward(cuStreamBeginCapture, stream, mode);
}
cudaError_t cudaStreamEndCapture(CUstream stream, CUgraph* graph) {
  return Forward(cuStreamEndCapture, stream, graph);
}
cudaError_t cudaStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return Forward(cuStreamIsCapturing, stream, status);
}
cudaError_t cudaStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                     CUgraph* graph, const CUgraphNode** dependencies,
                                     const CUgraphEdgeData** edges, size_t* count) {
  return Forward(cuStreamGetCaptureInfo, stream, status, id, graph, dependencies, edges, count);
}

cudaError_t cudaGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return Forward(cuGraphGetNodes, graph, nodes, count);
}
cudaError_t cudaGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                          unsigned long long flags) {
  return Forward(cuGraphInstantiateWithFlags, executable, graph, flags);
}
cudaError_t cudaGraphLaunch(CUgraphExec executable, CUstream stream) {
  return Forward(cuGraphLaunch, executable, stream);
}
cudaError_t cudaGraphDestroy(CUgraph graph) { return Forward(cuGraphDestroy, graph); }
cudaError_t cudaGraphExecDestroy(CUgraphExec executable) {
  return Forward(cuGraphExecDestroy, executable);
}

}  // extern "C"
