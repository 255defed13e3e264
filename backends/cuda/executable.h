// The device kernels of one variant, loaded on one device.
#pragma once

#include <memory>
#include <vector>

#include "crossfuse/codegen/simt/plugin.h"
#include "device.h"

namespace crossfuse::cuda {

class CudaExecutable final : public simt::Executable {
 public:
  // The device's context is current.
  static absl::StatusOr<std::unique_ptr<plugin::Executable>> Create(CudaDevice& device,
                                                                    const Kernel& kernel,
                                                                    absl::string_view variant,
                                                                    simt::Program program,
                                                                    CUmodule module);

  absl::Status Launch(const xf_launch_args& args) const override;

 private:
  CudaExecutable(CudaDevice& device, const Kernel& kernel, absl::string_view variant,
                 simt::Program program);

  CudaDevice& device_;
  std::vector<CUfunction> functions_;
};

}  // namespace crossfuse::cuda
