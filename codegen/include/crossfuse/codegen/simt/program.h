// The SIMT scheduler: from a kernel description to source code for a device with threads.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "crossfuse/codegen/simt/dialect.h"
#include "crossfuse/codegen/simt/matrix_unit.h"
#include "crossfuse/device_api/artifact.h"

namespace crossfuse::simt {

inline constexpr int kBlockThreads = 256;  // The usual size of a block.

struct DeviceProperties {
  int subgroup_width = 32;  // The threads that can shuffle: a power of two from 8 to 64.
  int compute_units = 1;
  int max_threads = 1024;            // In a block. At least kBlockThreads.
  int max_cluster = 1;               // The blocks that can read each other's shared memory.
  int64_t shared_bytes = 48 * 1024;  // The most that a block can have. Every kernel fits 16 KiB.
  // The dialect's table, which must outlive this. With none, products use fused multiply-adds.
  absl::Span<const MatrixUnit> matrix_units;
  bool async_copies = false;  // Whether the dialect defines Intrinsic::kCommitCopies and its kin.
  int thread_words = 256;     // The 32-bit registers that one thread can count on.
};

// A kernel that is given no xf_check records reports a fault by storing 1 to a word of its own, so
// that the flag needs no atomics and can live in host memory.
inline constexpr int kIndexFaultWord = 0;
inline constexpr int kDivisionFaultWord = 1;
inline constexpr int kFaultWords = 2;

struct Program {
  std::string source;
  plugin::LaunchGeometry geometry;
};

// The variant key: every choice that depends on the sizes, the alignments or the device, such as
// "device units=132; map axis=1 lanes=4 widths=4,4 unroll=2". `symbols` and `alignments` are as in
// xf_select_args.
std::string ChooseVariant(const Kernel& kernel, absl::Span<const int64_t> symbols,
                          absl::Span<const int32_t> alignments, const DeviceProperties& device);
// One that is valid for all sizes at which no axis is empty, and suits the typical ones.
std::string GeneralVariant(const Kernel& kernel, absl::Span<const int64_t> typical,
                           absl::Span<const int32_t> alignments, const DeviceProperties& device);
// "Unsupported" if the key says that a section has no schedule. Generate refuses such a key too.
absl::Status CheckSupported(absl::string_view variant);
// Those that are worth timing against each other. The first is ChooseVariant's.
std::vector<std::string> CandidateVariants(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                           absl::Span<const int32_t> alignments,
                                           const DeviceProperties& device);
// Those that differ from one of these in a tile's size or the like, and are right wherever it is.
// Generate may refuse some of them.
absl::StatusOr<std::vector<std::string>> NeighbourVariants(const Kernel& kernel,
                                                           absl::string_view variant);
// The same for those that should need fewer registers, with the likeliest to stay fast first.
absl::StatusOr<std::vector<std::string>> LeanerVariants(const Kernel& kernel,
                                                        absl::string_view variant);

// Before a key, this asks for device kernels that may be started while the one before them runs.
// They begin with the dialect's `chain`. Their pointers are not marked as having no alias, since a
// compiler may then take what they only read to be constant, and load it ahead of that statement.
inline constexpr absl::string_view kChained = "chained; ";

// Refuses a key that is malformed, not of this kernel's form or for another width of subgroup. It
// answers "unsupported" if the program exceeds a limit of the device at any sizes.
absl::StatusOr<Program> Generate(const Kernel& kernel, absl::string_view variant,
                                 const DeviceProperties& device, const Dialect& dialect);

}  // namespace crossfuse::simt
