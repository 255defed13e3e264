// A scheduled kernel as source code, with what a plugin needs in order to launch it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/codegen/simt/dialect.h"
#include "crossfuse/codegen/simt/schedule.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse::simt {

// A parameter that the host computes from the symbols, once for each shape.
struct Uniform {
  enum class Kind : uint8_t {
    kValue,
    // With these two, a multiplication and a shift divide by `value`.
    kMultiplier,
    kShift,
  };
  Kind kind = Kind::kValue;
  bool wide = false;  // A u64, or else a u32.
  Expr value;
  friend bool operator==(const Uniform&, const Uniform&) = default;
};

struct DeviceKernel {
  std::string name;
  int threads = 0;
  int cluster = 1;
  Expr blocks;
  Expr dynamic_shared_bytes;
};

// A kernel reports a fault by storing 1 to a word of its own, so that the flag needs no atomics and
// can live in host memory.
inline constexpr int kIndexFaultWord = 0;
inline constexpr int kDivisionFaultWord = 1;
inline constexpr int kFaultWords = 2;

// The device kernels run in order. All take the same parameters: a pointer for each buffer, each
// scalar, a pointer to the workspace, a pointer to the fault words, and each uniform.
struct Program {
  std::string source;
  std::vector<DeviceKernel> kernels;
  std::vector<Uniform> uniforms;
  Expr workspace_bytes;
};

// `schedule` comes from ChooseSchedule or ParseSchedule for this kernel.
absl::StatusOr<Program> Generate(const Kernel& kernel, const Schedule& schedule,
                                 const Dialect& dialect);

uint64_t Evaluate(const Uniform& uniform, absl::Span<const int64_t> symbols);

}  // namespace crossfuse::simt
