// The device kernels of one variant, loaded.
#pragma once

#include <vector>

#include "absl/container/fixed_array.h"
#include "context.h"
#include "crossfuse/codegen/simt/plugin.h"

namespace crossfuse::cuda {

// Launches a kernel in the current context. One that is `chained` may start early.
inline CUresult Start(const Driver& driver, const CUDA_KERNEL_NODE_PARAMS& k, bool chained,
                      xf_stream on) {
  const auto stream = static_cast<CUstream>(on);
  if (!chained) {
    return driver.launch(k.func, k.gridDimX, 1, 1, k.blockDimX, 1, 1, k.sharedMemBytes, stream,
                         k.kernelParams, nullptr);
  }
  CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config = {k.gridDimX, 1,      1, k.blockDimX, 1, 1, k.sharedMemBytes,
                                 stream,     &early, 1};
  return driver.launch_with_attributes(&config, k.func, k.kernelParams, nullptr);
}

class CudaExecutable final : public simt::Executable {
 public:
  CudaExecutable(PrimaryContext& context, const simt::FaultWords& faults,
                 plugin::LaunchGeometry geometry, absl::string_view variant,
                 std::vector<CUfunction> functions);

  absl::Status Launch(const xf_launch_args& args) const override;

  // Whether its kernels begin by waiting for the one before, and so may be started early.
  bool chained() const { return chained_; }

  size_t parameter_count() const { return parameters().size(); }

  // Calls `start(const CUDA_KERNEL_NODE_PARAMS&)` for each kernel that a launch runs, until one
  // does not answer CUDA_SUCCESS.
  template <typename Visit>
  absl::Status ForEachKernel(const xf_launch_args& args, Visit start) const {
    const absl::Span<const Grid> grids = Grids(args);
    Values values = Arguments(args, faults_.address());
    absl::FixedArray<void*, 64> pointers(values.size());
    for (size_t i = 0; i < values.size(); ++i) pointers[i] = &values[i];
    for (size_t i = 0; i < functions_.size(); ++i) {
      if (grids[i].blocks == 0) continue;
      const auto threads = static_cast<unsigned>(kernels()[i].threads);
      const CUresult result =
          start(CUDA_KERNEL_NODE_PARAMS{functions_[i], grids[i].blocks, 1, 1, threads, 1, 1,
                                        grids[i].dynamic_shared_bytes, pointers.data()});
      if (result != CUDA_SUCCESS) return context_.driver().Error(result, Launching(i));
    }
    return absl::OkStatus();
  }

 private:
  PrimaryContext& context_;
  const simt::FaultWords& faults_;
  std::vector<CUfunction> functions_;
  bool chained_;
};

}  // namespace crossfuse::cuda
