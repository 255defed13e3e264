// The device kernels of one variant, loaded on one device.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "crossfuse/codegen/simt/program.h"
#include "crossfuse/device_api/plugin.h"
#include "device.h"

namespace crossfuse::cuda {

class CudaExecutable final : public plugin::Executable {
 public:
  // The device's context is current.
  static absl::StatusOr<std::unique_ptr<plugin::Executable>> Create(CudaDevice& device,
                                                                    const Kernel& kernel,
                                                                    absl::string_view variant,
                                                                    simt::Program program,
                                                                    CUmodule module);

  absl::StatusOr<plugin::Prepared> Prepare(absl::Span<const int64_t> symbols) const override;
  absl::Status Launch(const xf_launch_args& args) const override;

 private:
  CudaExecutable(CudaDevice& device, const Kernel& kernel, absl::string_view variant,
                 simt::Program program);

  CudaDevice& device_;
  size_t buffers_, scalars_;
  std::string variant_;
  simt::Program program_;
  std::vector<CUfunction> functions_;
};

}  // namespace crossfuse::cuda
