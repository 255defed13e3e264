// What simulators/common/blas_lt.cc needs to be NVIDIA's libcublasLt.so.13, which cannot start on
// the simulated driver.
#pragma once

#include <cuda.h>

#include <cstdint>

#define XF_BLAS(name) cublasLt##name

namespace crossfuse::simulator::blas {

inline constexpr char kName[] = "cuBLASLt";
inline constexpr int kNotInitialized = 1, kInvalidValue = 7, kExecutionFailed = 13,
                     kNotSupported = 15;
inline constexpr int kComputeF32 = 68, kComputeF64 = 70, kComputeTF32 = 77;
inline constexpr int kTransposeA = 3, kTransposeB = 4, kPlain = 0, kTransposed = 1;
inline constexpr int kBatchCount = 5, kBatchStride = 6;
inline constexpr int kReductionSchemes = 3, kFirstAlignment = 5;
inline constexpr int kAlgorithmBytes = 64;
inline constexpr bool kTakesAlignments = true, kOneStreamPerHandle = false;

// What tells devices apart, or 0 if none is current.
inline uintptr_t CurrentDevice() {
  CUcontext context = nullptr;
  return cuCtxGetCurrent(&context) ? 0 : reinterpret_cast<uintptr_t>(context);
}

// Both wait for the stream, and say whether all went well.
inline bool Download(void* to, uintptr_t from, size_t bytes, void* stream) {
  return !cuStreamSynchronize(static_cast<CUstream>(stream)) && !cuMemcpyDtoH(to, from, bytes);
}
inline bool Upload(uintptr_t to, const void* from, size_t bytes, void* stream) {
  const auto own = static_cast<CUstream>(stream);
  return !cuMemcpyHtoDAsync(to, from, bytes, own) && !cuStreamSynchronize(own);
}

}  // namespace crossfuse::simulator::blas
