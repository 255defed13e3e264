// The SIMT scheduler: from a kernel description to source code for a device with threads.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/codegen/simt/dialect.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse::simt {

inline constexpr int kBlockThreads = 256;  // The usual size of a block.

struct DeviceProperties {
  int subgroup_width = 32;  // The threads that can shuffle: a power of two from 8 to 64.
  int compute_units = 1;
  int max_threads = 1024;            // In a block. At least kBlockThreads.
  int max_cluster = 1;               // The blocks that can read each other's shared memory.
  int64_t shared_bytes = 48 * 1024;  // The most that a block can have. Every kernel fits 16 KiB.
};

// A parameter that the host computes from the symbols, once for each shape.
struct Uniform {
  enum class Kind {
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
  int64_t shared_bytes = 0;  // What its source declares.
};

// A kernel reports a fault by storing 1 to a word of its own, so that the flag needs no atomics and
// can live in host memory.
inline constexpr int kIndexFaultWord = 0;
inline constexpr int kDivisionFaultWord = 1;
inline constexpr int kFaultWords = 2;

// The device kernels run in order. All take the same parameters: a pointer for each buffer, each
// scalar, a pointer to the workspace, a pointer to the fault words, perhaps a pointer to the
// xf_check records, and each uniform.
struct Program {
  std::string source;
  std::vector<DeviceKernel> kernels;
  std::vector<Uniform> uniforms;
  Expr workspace_bytes;
  bool takes_checks = false;  // If that pointer is not null, the fault words are left alone.
};

// The variant key: every choice that depends on the sizes, the alignments or the device, such as
// "subgroup=32 units=132; map axis=1 lanes=4 unroll=2 widths=4,4". `symbols` and `alignments` are
// as in xf_select_args.
std::string ChooseVariant(const Kernel& kernel, absl::Span<const int64_t> symbols,
                          absl::Span<const int32_t> alignments, const DeviceProperties& device);
// Those that are worth timing against each other. The first is ChooseVariant's.
std::vector<std::string> CandidateVariants(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                           absl::Span<const int32_t> alignments,
                                           const DeviceProperties& device);
// Refuses a key that was chosen for another width of subgroup.
absl::Status CheckVariant(const Kernel& kernel, absl::string_view variant,
                          const DeviceProperties& device);

// Refuses a key that is malformed, or that is not of this kernel's form. Since the program follows
// from these alone, an artifact need hold nothing but the vendor's own binary, and loading
// generates the program again.
absl::StatusOr<Program> Generate(const Kernel& kernel, absl::string_view variant,
                                 const Dialect& dialect);

// "Unsupported" if the program exceeds a limit of the device, whatever the symbols' values.
absl::Status CheckLimits(const Program& program, const DeviceProperties& device);

uint64_t Evaluate(const Uniform& uniform, absl::Span<const int64_t> symbols);

}  // namespace crossfuse::simt
