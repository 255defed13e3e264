// The tile scheduler: from a kernel description to source code for a device with a scratchpad.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/codegen/tile/dialect.h"
#include "crossfuse/codegen/tile/matrix_unit.h"
#include "crossfuse/device_api/artifact.h"

namespace crossfuse::tile {

struct DeviceProperties {
  int cores = 1;
  int scratch_bytes = 0;  // What a kernel may use of one core's scratchpad, from address 0.
  int alignment = 32;     // In bytes, of every operand and line in it: a power of two from 8.
  int granule = 64;       // Elements that the vector unit takes at once; at least `alignment`.
  int max_tile = 8192;    // In elements.
  // A plugin that has some declares kernel version 2, and answers QueryContractions' keys.
  MatrixCores matrix;
};

using plugin::DeviceKernel;

// A kernel reports a fault by writing its ticket to one of these u64 words.
inline constexpr int kIndexFaultWord = 0;
inline constexpr int kDivisionFaultWord = 1;
inline constexpr int kFaultWords = 2;

// No device kernel has more blocks than there are cores. The parameters are of 8 bytes each: a
// pointer for each buffer, each scalar, each symbol, the workspace, a pointer to the fault words,
// and a ticket.
struct Program : plugin::LaunchGeometry {
  std::string source;
  bool can_fault = false;
  int scratch_bytes = 0;  // The most that any of them uses.
  // How many instructions and accesses go element by element through the scalar unit.
  int scalar_loops = 0;
  int matrix_products = 0;  // The dots that run on the matrix cores.
};

// The variant key: every choice that depends on the sizes, such as
// "rows; tile lane=1 line=0 lanes=512 lines=8 covered=2". "Unsupported" if even the smallest
// tiles do not fit, and for a dot that does not suit the matrix cores.
absl::StatusOr<std::string> ChooseVariant(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                          const DeviceProperties& device, const Dialect& dialect);
// The same for the general extension. The key serves all sizes at which no axis is empty.
absl::StatusOr<std::string> GeneralVariant(const Kernel& kernel, absl::Span<const int64_t> typical,
                                           const DeviceProperties& device, const Dialect& dialect);

// The answers to the ABI's keys about products, and NotFound for the others.
absl::StatusOr<std::string> QueryContractions(absl::string_view key);

// Refuses a key that is malformed, or that is not of this kernel's form.
absl::StatusOr<Program> Generate(const Kernel& kernel, absl::string_view key,
                                 const DeviceProperties& device, const Dialect& dialect);

}  // namespace crossfuse::tile
