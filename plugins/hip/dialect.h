// HIP C++ that needs no header, and is the same for every architecture and wave width.
#pragma once

#include "crossfuse/codegen/simt/dialect.h"

namespace crossfuse::hip {

class HipDialect final : public simt::Dialect {
 public:
  std::string Preamble() const override;
  std::string KernelPrefix(absl::string_view name, int threads, int cluster) const override;
  std::string DeclareShared(absl::string_view name, int64_t bytes) const override;
  std::string DeclareDynamicShared(absl::string_view name) const override;
  std::string MathFunction(absl::string_view name, DType dtype) const override;
  std::optional<std::string> Function(absl::string_view name) const override;
};

}  // namespace crossfuse::hip
