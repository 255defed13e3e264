// The library extension by cuBLASLt or hipBLASLt, which have the same calls with other numbers.
// They are declared here because the vendors' headers need others that their wheels do not bring.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/functional/function_ref.h"
#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/plugin.h"

namespace crossfuse {

struct BlasLt {
  using Result = int;
  using Handle = void*;  // Of the library, an operation, a layout or a preference.

  // What the two do not share.
  struct Vendor {
    const char* name;
    const char* prefix;  // Of its functions.
    Result allocation_failed, not_supported;
    int compute_f32, compute_f64, compute_tf32;
    int transpose_a, transpose_b;   // Attributes of an operation,
    int32_t plain, transposed;      // and their values.
    int batch_count, batch_stride;  // Attributes of a layout.
    // Attributes of a preference, if it has them. The alignments are those of A, B, C and D.
    std::optional<int> reduction_schemes, first_alignment;
    size_t algorithm_bytes;  // At most 64.
    // Whether a handle holds memory that its kernels use, so that two streams cannot share one.
    bool one_stream_per_handle = false;
  };

  // The result is never freed. The error names a function that is missing.
  static absl::StatusOr<const BlasLt*> Bind(VendorLibrary library, const Vendor& vendor);

  absl::Status Check(Result result, absl::string_view action) const;

  Vendor vendor;
  const char* (*describe)(Result);  // It may be null.
  Result (*create)(Handle*);
  Result (*destroy)(Handle);
  Result (*create_operation)(Handle*, int compute, int scale_type);
  Result (*set_operation)(Handle, int attribute, const void*, size_t);
  Result (*destroy_operation)(Handle);
  // Matrices are column-major.
  Result (*create_layout)(Handle*, int type, uint64_t rows, uint64_t columns, int64_t leading);
  Result (*set_layout)(Handle, int attribute, const void*, size_t);
  Result (*destroy_layout)(Handle);
  Result (*create_preference)(Handle*);
  Result (*set_preference)(Handle, int attribute, const void*, size_t);
  Result (*destroy_preference)(Handle);
  Result (*choose)(Handle library, Handle operation, Handle a, Handle b, Handle c, Handle d,
                   Handle preference, int wanted, void* found, int* count);
  // d = alpha a b + beta c.
  Result (*matmul)(Handle library, Handle operation, const void* alpha, const void* a,
                   Handle a_layout, const void* b, Handle b_layout, const void* beta, const void* c,
                   Handle c_layout, void* d, Handle d_layout, const void* algorithm,
                   void* workspace, size_t workspace_size, xf_stream);
};

// One device's use of the library, which begins with its first matmul.
class MatmulLibrary {
 public:
  // `enter` runs its argument with the device current, where the library may allocate and load.
  using Body = absl::FunctionRef<absl::Status()>;
  explicit MatmulLibrary(std::function<absl::Status(Body)> enter) : enter_(std::move(enter)) {}
  ~MatmulLibrary();

  // Unimplemented if the library does not start, or has no algorithm for these. Every call must
  // give the same library.
  absl::StatusOr<std::unique_ptr<plugin::Executable>> Load(const BlasLt& blas,
                                                           const xf_matmul_args& args);

 private:
  class Matmul;

  absl::Status Start(const BlasLt& blas);
  absl::StatusOr<BlasLt::Handle> HandleFor(xf_stream stream);

  const std::function<absl::Status(Body)> enter_;
  std::mutex mutex_;
  const BlasLt* blas_ = nullptr;
  BlasLt::Handle first_ = nullptr;
  std::map<xf_stream, BlasLt::Handle> by_stream_;  // The first to ask has `first_`.
};

}  // namespace crossfuse
