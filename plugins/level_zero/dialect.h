// OpenCL C 1.2, with Intel's sub-groups.
#pragma once

#include "crossfuse/codegen/simt/dialect.h"

namespace crossfuse::level_zero {

class OpenClDialect final : public simt::Dialect {
 public:
  explicit OpenClDialect(int subgroup_width) : subgroup_width_(subgroup_width) {}

  std::string Preamble() const override;
  std::string KernelPrefix(absl::string_view name, int threads, int cluster) const override;
  std::string DeclareShared(absl::string_view name, int64_t bytes) const override;
  std::string DeclareDynamicShared(absl::string_view name) const override;
  std::optional<std::string> DynamicSharedParameter() const override;
  std::string MathFunction(absl::string_view name, DType dtype) const override;
  std::optional<std::string> Function(absl::string_view name) const override;

 private:
  int subgroup_width_;
};

}  // namespace crossfuse::level_zero
