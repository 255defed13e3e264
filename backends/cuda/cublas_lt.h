// The part of cuBLASLt that the plugin calls, opened at run time. It is declared here because
// NVIDIA's header needs others that their wheels do not bring. It is the same in versions 12
// and 13.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"

namespace crossfuse::cuda {

struct CublasLt {
  using Result = int;
  using Handle = void*;  // Of the library, an operation, a layout or a preference.

  static constexpr Result kSuccess = 0, kAllocationFailed = 3, kNotSupported = 15;
  enum DataType : int { kF32 = 0, kF64 = 1, kF16 = 2, kBF16 = 14 };
  enum ComputeType : int { kComputeF32 = 68, kComputeF64 = 70, kComputeTF32 = 77 };
  enum OperationAttribute : int { kTransposeA = 3, kTransposeB = 4 };  // Each is an i32.
  enum LayoutAttribute : int {
    kBatchCount = 5,   // An i32.
    kBatchStride = 6,  // An i64.
  };
  // The first is a u64, and the others are u32.
  enum PreferenceAttribute : int {
    kMaxWorkspace = 1,
    kReductionSchemes = 3,
    kAlignmentA = 5,
    kAlignmentB = 6,
    kAlignmentC = 7,
    kAlignmentD = 8,
  };
  // Partial sums stay in the compute type, and are added in a fixed order.
  static constexpr uint32_t kReduceInComputeType = 2;
  static constexpr int64_t kWorkspaceAlignment = 256;

  struct Algorithm {
    uint64_t data[8];
  };
  struct Heuristic {
    Algorithm algorithm;
    size_t workspace_size;
    Result state;
    float waves;
    int reserved[4];
  };

  // Opens the library on the first call. Unimplemented if no installed release suits this GPU and
  // the driver.
  static absl::StatusOr<const CublasLt*> Get(int architecture);

  absl::Status Check(Result result, absl::string_view action) const;

  const char* (*describe)(Result);
  Result (*create)(Handle*);
  Result (*destroy)(Handle);
  Result (*create_operation)(Handle*, ComputeType, DataType scale);
  Result (*set_operation)(Handle, OperationAttribute, const void*, size_t);
  Result (*destroy_operation)(Handle);
  // Matrices are column-major.
  Result (*create_layout)(Handle*, DataType, uint64_t rows, uint64_t columns, int64_t leading);
  Result (*set_layout)(Handle, LayoutAttribute, const void*, size_t);
  Result (*destroy_layout)(Handle);
  Result (*create_preference)(Handle*);
  Result (*set_preference)(Handle, PreferenceAttribute, const void*, size_t);
  Result (*destroy_preference)(Handle);
  Result (*choose)(Handle library, Handle operation, Handle a, Handle b, Handle c, Handle d,
                   Handle preference, int wanted, Heuristic* found, int* count);
  // d = alpha a b + beta c.
  Result (*matmul)(Handle library, Handle operation, const void* alpha, const void* a,
                   Handle a_layout, const void* b, Handle b_layout, const void* beta, const void* c,
                   Handle c_layout, void* d, Handle d_layout, const Algorithm*, void* workspace,
                   size_t workspace_size, CUstream);
};

}  // namespace crossfuse::cuda
