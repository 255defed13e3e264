#include "cublas_lt.h"

#include <memory>

#include "crossfuse/device_api/status.h"
#include "toolkit.h"

namespace crossfuse::cuda {
namespace {

constexpr const char* kNames[] = {"libcublasLt.so.13", "libcublasLt.so.12"};

absl::StatusOr<const CublasLt*> Open(absl::Span<const char* const> names) {
  // The loader comes first, since it finds the copy that a framework has loaded.
  absl::StatusOr<VendorLibrary> library = VendorLibrary::Find({}, names);
  if (!library.ok()) library = VendorLibrary::Find(ToolkitFolders("nvidia/cublas/lib"), names);
  XF_RETURN_IF_ERROR(library.status());
  auto blas = std::make_unique<CublasLt>();
  library->Bind(blas->describe, "cublasLtGetStatusString");
  library->Bind(blas->create, "cublasLtCreate");
  library->Bind(blas->destroy, "cublasLtDestroy");
  library->Bind(blas->create_operation, "cublasLtMatmulDescCreate");
  library->Bind(blas->set_operation, "cublasLtMatmulDescSetAttribute");
  library->Bind(blas->destroy_operation, "cublasLtMatmulDescDestroy");
  library->Bind(blas->create_layout, "cublasLtMatrixLayoutCreate");
  library->Bind(blas->set_layout, "cublasLtMatrixLayoutSetAttribute");
  library->Bind(blas->destroy_layout, "cublasLtMatrixLayoutDestroy");
  library->Bind(blas->create_preference, "cublasLtMatmulPreferenceCreate");
  library->Bind(blas->set_preference, "cublasLtMatmulPreferenceSetAttribute");
  library->Bind(blas->destroy_preference, "cublasLtMatmulPreferenceDestroy");
  library->Bind(blas->choose, "cublasLtMatmulAlgoGetHeuristic");
  library->Bind(blas->matmul, "cublasLtMatmul");
  XF_RETURN_IF_ERROR(library->status());
  return blas.release();
}

template <int kFirstName>
const absl::StatusOr<const CublasLt*>& OpenOnce() {
  static const auto* const blas =
      new absl::StatusOr<const CublasLt*>(Open(absl::MakeSpan(kNames).subspan(kFirstName)));
  return *blas;
}

}  // namespace

absl::StatusOr<const CublasLt*> CublasLt::Get(int architecture) {
  // CUDA 13 has nothing for the GPUs before Turing.
  const absl::StatusOr<const CublasLt*>& blas =
      architecture >= 75 && DriverRuns(13) ? OpenOnce<0>() : OpenOnce<1>();
  if (blas.ok()) return blas;
  return absl::UnimplementedError(absl::StrCat("cuBLASLt: ", blas.status().message()));
}

absl::Status CublasLt::Check(Result result, absl::string_view action) const {
  if (result == kSuccess) return absl::OkStatus();
  const absl::StatusCode code = result == kNotSupported       ? absl::StatusCode::kUnimplemented
                                : result == kAllocationFailed ? absl::StatusCode::kResourceExhausted
                                                              : absl::StatusCode::kInternal;
  return absl::Status(
      code, absl::StrCat(action, " failed with cuBLASLt status ", result, ": ", describe(result)));
}

}  // namespace crossfuse::cuda
