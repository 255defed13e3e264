// A loaded kernel, and the calls of the runtime that launch it.
#pragma once

#include <array>
#include <vector>

#include "crossfuse/codegen/simt/plugin.h"
#include "driver.h"

namespace crossfuse::hip {

// What one device's executables and recordings share.
struct Context {
  const Driver& hip;
  int index;
  simt::FaultWords faults;
};

// One launch's device kernels. It stays in place, since they point at its parameters.
class Calls {
 public:
  Calls() = default;
  Calls(const Calls&) = delete;
  Calls& operator=(const Calls&) = delete;

  absl::Span<const hipKernelNodeParams> kernels() const { return kernels_; }

 private:
  friend class HipExecutable;

  absl::InlinedVector<hipKernelNodeParams, 2> kernels_;
  absl::InlinedVector<char, 512> buffer_;
  size_t bytes_ = 0;
  std::array<void*, 5> extra_ = {};
};

// With the device current.
hipError_t Start(const Driver& hip, const hipKernelNodeParams& kernel, xf_stream stream);

class HipExecutable final : public simt::Executable {
 public:
  HipExecutable(const Context& context, plugin::LaunchGeometry geometry, absl::string_view variant,
                std::vector<hipFunction_t> functions)
      : simt::Executable(std::move(geometry), variant, /*max_grid_threads=*/UINT32_MAX),
        context_(context),
        functions_(std::move(functions)) {}

  absl::Status Launch(const xf_launch_args& args) const override;
  void Bind(const xf_launch_args& args, Calls& calls) const;

 private:
  const Context& context_;
  std::vector<hipFunction_t> functions_;
};

}  // namespace crossfuse::hip
