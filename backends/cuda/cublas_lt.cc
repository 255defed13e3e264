#include "cublas_lt.h"

#include <utility>

#include "crossfuse/device_api/status.h"
#include "toolkit.h"

namespace crossfuse::cuda {
namespace {

constexpr const char* kNames[] = {"libcublasLt.so.13", "libcublasLt.so.12"};

// The numbers are the same in both.
constexpr BlasLt::Vendor kCublasLt = {.name = "cuBLASLt",
                                      .prefix = "cublasLt",
                                      .allocation_failed = 3,
                                      .not_supported = 15,
                                      .compute_f32 = 68,
                                      .compute_f64 = 70,
                                      .compute_tf32 = 77,
                                      .transpose_a = 3,
                                      .transpose_b = 4,
                                      .plain = 0,
                                      .transposed = 1,
                                      .batch_count = 5,
                                      .batch_stride = 6,
                                      .reduction_schemes = 3,
                                      .first_alignment = 5,
                                      .algorithm_bytes = 64};

absl::StatusOr<const BlasLt*> Open(absl::Span<const char* const> names) {
  // The loader comes first, since it finds the copy that a framework has loaded.
  absl::StatusOr<VendorLibrary> library = VendorLibrary::Find({}, names);
  if (!library.ok()) library = VendorLibrary::Find(ToolkitFolders("nvidia/cublas/lib"), names);
  XF_RETURN_IF_ERROR(library.status());
  return BlasLt::Bind(*std::move(library), kCublasLt);
}

template <int kFirstName>
const absl::StatusOr<const BlasLt*>& OpenOnce() {
  static const auto* const blas =
      new absl::StatusOr<const BlasLt*>(Open(absl::MakeSpan(kNames).subspan(kFirstName)));
  return *blas;
}

}  // namespace

absl::StatusOr<const BlasLt*> GetCublasLt(int architecture) {
  // CUDA 13 has nothing for the GPUs before Turing.
  const absl::StatusOr<const BlasLt*>& blas =
      architecture >= 75 && DriverRuns(13) ? OpenOnce<0>() : OpenOnce<1>();
  if (blas.ok()) return blas;
  return absl::UnimplementedError(absl::StrCat("cuBLASLt: ", blas.status().message()));
}

}  // namespace crossfuse::cuda
