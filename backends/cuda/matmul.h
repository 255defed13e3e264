// The library extension: matmul by cuBLASLt.
#pragma once

#include <memory>
#include <mutex>

#include "context.h"
#include "crossfuse/device_api/plugin.h"
#include "cublas_lt.h"

namespace crossfuse::cuda {

// One device's use of the library, which begins with its first matmul.
class MatmulLibrary {
 public:
  explicit MatmulLibrary(PrimaryContext& context) : context_(context) {}
  ~MatmulLibrary();

  // Unimplemented if the library is missing, does not start, or has no algorithm for these.
  absl::StatusOr<std::unique_ptr<plugin::Executable>> Load(const xf_matmul_args& args,
                                                           int architecture);

 private:
  absl::Status Start(int architecture);

  PrimaryContext& context_;
  std::mutex mutex_;
  const CublasLt* blas_ = nullptr;
  CublasLt::Handle handle_ = nullptr;
};

}  // namespace crossfuse::cuda
