#include "executable.h"

#include <algorithm>
#include <cstring>

namespace crossfuse::hip {

hipError_t Start(const Driver& hip, const hipKernelNodeParams& kernel, xf_stream stream) {
  return hip.hipModuleLaunchKernel(static_cast<hipFunction_t>(kernel.func), kernel.gridDim.x, 1, 1,
                                   kernel.blockDim.x, 1, 1, kernel.sharedMemBytes,
                                   static_cast<hipStream_t>(stream), nullptr, kernel.extra);
}

// ROCm 5 takes parameters only as one buffer, in which each is aligned to its size.
void HipExecutable::Bind(const xf_launch_args& args, Calls& calls) const {
  const Values values = Arguments(args, context_.faults.address());
  calls.buffer_.resize(values.memsize());
  calls.bytes_ = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t size = parameters()[i].bytes, start = (calls.bytes_ + size - 1) & -size;
    std::memcpy(calls.buffer_.data() + start, &values[i], size);
    calls.bytes_ = start + size;
  }
  calls.extra_ = {HIP_LAUNCH_PARAM_BUFFER_POINTER, calls.buffer_.data(),
                  HIP_LAUNCH_PARAM_BUFFER_SIZE, &calls.bytes_, HIP_LAUNCH_PARAM_END};
  calls.kernels_.clear();
  for (size_t i = 0; i < functions_.size(); ++i) {
    const Grid& grid = Grids(args)[i];
    if (grid.blocks == 0) continue;
    calls.kernels_.push_back({.blockDim = dim3(kernels()[i].threads),
                              .extra = calls.extra_.data(),
                              .func = functions_[i],
                              .gridDim = dim3(grid.blocks),
                              .sharedMemBytes = grid.dynamic_shared_bytes});
  }
}

absl::Status HipExecutable::Launch(const xf_launch_args& args) const {
  const ScopedDevice scope(context_.hip, context_.index);
  XF_RETURN_IF_ERROR(scope.status());
  Calls calls;
  Bind(args, calls);
  for (const hipKernelNodeParams& kernel : calls.kernels()) {
    const hipError_t result = Start(context_.hip, kernel, args.stream);
    if (result == hipSuccess) continue;
    const auto function = std::ranges::find(functions_, static_cast<hipFunction_t>(kernel.func));
    return context_.hip.Error(result, Launching(function - functions_.begin()));
  }
  return context_.faults.Take();
}

}  // namespace crossfuse::hip
