#include "hipblas_lt.h"

#include "crossfuse/device_api/status.h"

namespace crossfuse::hip {
namespace {

// From hipblaslt.h and hipblas-common.h. ROCm 5 had other numbers.
constexpr BlasLt::Vendor kHipblasLt = {.name = "hipBLASLt",
                                       .prefix = "hipblasLt",
                                       .allocation_failed = 2,
                                       .not_supported = 7,
                                       .compute_f32 = 2,
                                       .compute_f64 = 7,
                                       .compute_tf32 = 6,
                                       .transpose_a = 0,
                                       .transpose_b = 1,
                                       .plain = 111,
                                       .transposed = 112,
                                       .batch_count = 0,
                                       .batch_stride = 1,
                                       .algorithm_bytes = 24,
                                       .one_stream_per_handle = true};

// That of another release would bring a second runtime, which knows none of our memory.
absl::StatusOr<const BlasLt*> Open(const Driver& driver) {
  if (!driver.IsAtLeast(6, 0)) return absl::UnavailableError("it needs ROCm 6");
  const char* const name = driver.IsAtLeast(7, 0) ? "libhipblaslt.so.1" : "libhipblaslt.so.0";
  absl::StatusOr<VendorLibrary> library = VendorLibrary::Open(driver.folder() + "/" + name);
  // PyTorch's wheels leave the version out of the file's name.
  if (!library.ok()) library = VendorLibrary::Open(driver.folder() + "/libhipblaslt.so");
  XF_RETURN_IF_ERROR(library.status());
  return BlasLt::Bind(*std::move(library), kHipblasLt);
}

}  // namespace

absl::StatusOr<const BlasLt*> GetHipblasLt(const Driver& driver) {
  static const auto* const blas = new absl::StatusOr<const BlasLt*>(Open(driver));
  if (blas->ok()) return *blas;
  return absl::UnimplementedError(absl::StrCat("hipBLASLt: ", blas->status().message()));
}

}  // namespace crossfuse::hip
