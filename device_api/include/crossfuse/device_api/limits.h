// The largest tensors that Crossfuse takes, and what a device takes of the kernel language.
#pragma once

#include <cstdint>
#include <map>

#include "crossfuse/device_api/dtype.h"

namespace crossfuse {

inline constexpr int kMaxRank = 16;
// Of a value, and of the memory that a buffer spans.
inline constexpr double kMaxElements = 0x1p56;

// All that the compiler knows of a device. The default describes the least that a plugin can be.
struct Capabilities {
  uint32_t kernel_version = 1;  // The newest version of the kernel format that it reads.
  int max_arguments = 64;       // A kernel's buffers, symbols and scalars together.
  bool host_memory = false;     // Its kernels work directly on host memory.
  bool library_matmul = false;  // It may accept a matmul for its vendor's library.
  // Its answers to XF_QUERY_CONTRACTION_ROWS, by the operands' type.
  std::map<DType, int64_t> contraction_rows;
  int64_t dequantized_rows = 0, scores_rows = 0;
  bool contraction_pads = false;      // XF_QUERY_CONTRACTION_PADS
  bool contraction_pairs = false;     // XF_QUERY_CONTRACTION_PAIRS
  bool contraction_stages = true;     // XF_QUERY_CONTRACTION_STAGES
  int64_t contraction_norm_rows = 0;  // XF_QUERY_CONTRACTION_NORM_ROWS
  int64_t contraction_panel = 0;      // XF_QUERY_CONTRACTION_PANEL
};

}  // namespace crossfuse
