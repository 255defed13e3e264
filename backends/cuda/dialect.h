// CUDA C++ that needs no header.
#pragma once

#include "crossfuse/codegen/simt/dialect.h"

namespace crossfuse::cuda {

class CudaDialect final : public simt::Dialect {
 public:
  explicit CudaDialect(int architecture) : architecture_(architecture) {}

  std::string Preamble() const override;
  std::string KernelPrefix(absl::string_view name, int threads, int cluster) const override;
  std::string DeclareShared(absl::string_view name, int64_t bytes) const override;
  std::string DeclareDynamicShared(absl::string_view name) const override;
  std::string MathFunction(absl::string_view name, DType dtype) const override;
  std::optional<std::string> Function(absl::string_view name) const override;

 private:
  int architecture_;
};

}  // namespace crossfuse::cuda
