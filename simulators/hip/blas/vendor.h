// What simulators/common/blas_lt.cc needs to be AMD's libhipblaslt.so.0.
#pragma once

#include <hip/hip_runtime_api.h>

#include <cstdint>

#define XF_BLAS(name) hipblasLt##name

namespace crossfuse::simulator::blas {

inline constexpr char kName[] = "hipBLASLt";
inline constexpr int kNotInitialized = 1, kInvalidValue = 3, kExecutionFailed = 5,
                     kNotSupported = 7;
inline constexpr int kComputeF32 = 2, kComputeF64 = 7, kComputeTF32 = 6;
inline constexpr int kTransposeA = 0, kTransposeB = 1, kPlain = 111, kTransposed = 112;
inline constexpr int kBatchCount = 0, kBatchStride = 1;
inline constexpr int kReductionSchemes = -1, kFirstAlignment = -1;  // It has neither.
inline constexpr int kAlgorithmBytes = 24;
inline constexpr bool kTakesAlignments = false, kOneStreamPerHandle = true;

// What tells devices apart, or 0 if none is current.
inline uintptr_t CurrentDevice() {
  int device = 0;
  return hipGetDevice(&device) == hipSuccess ? device + 1 : 0;
}

inline bool Copy(void* to, const void* from, size_t bytes, hipMemcpyKind kind, void* stream) {
  const auto own = static_cast<hipStream_t>(stream);
  return hipMemcpyAsync(to, from, bytes, kind, own) == hipSuccess &&
         hipStreamSynchronize(own) == hipSuccess;
}
// Both wait for the stream, and say whether all went well.
inline bool Download(void* to, uintptr_t from, size_t bytes, void* stream) {
  return Copy(to, reinterpret_cast<const void*>(from), bytes, hipMemcpyDeviceToHost, stream);
}
inline bool Upload(uintptr_t to, const void* from, size_t bytes, void* stream) {
  return Copy(reinterpret_cast<void*>(to), from, bytes, hipMemcpyHostToDevice, stream);
}

}  // namespace crossfuse::simulator::blas
