// What differs between the C-family languages of GPUs, as a table. The emitter writes the subset of
// C that CUDA, HIP and OpenCL C share, and takes the rest from here. The examples are CUDA's.
#pragma once

#include <string>
#include <vector>

#include "crossfuse/codegen/c/intrinsics.h"

namespace crossfuse::simt {

// A dialect that defines no shuffle and no ballot has them emulated in so much shared memory, which
// DeviceProperties::shared_bytes must leave out. Its subgroups may then have any width.
inline constexpr int kExchangeBytes = 8 * 1024;

// Generate checks the whole table before it writes anything, and names what is missing.
struct Dialect {
  std::string preamble;  // Optional: pragmas, and macros that `definitions` use.

  // The types that become i64, u32x2 and u32x4. The last two have members x, y, z and w.
  std::string i64, u32x2, u32x4;  // "long long", "uint2", "uint4"
  std::string function;           // Precedes an inline device function.
  std::string global, shared;     // Optional: the address spaces of pointers.
  std::string no_alias;           // "__restrict__"
  std::string f32_suffix;         // Optional: the "f" of expf. C's math must include rsqrt.

  // What precedes the name of a device kernel whose blocks have one dimension of $threads. Where
  // each $blocks consecutive ones form a cluster, the second follows it.
  std::string kernel;   // "extern \"C\" __global__ void __launch_bounds__($threads)"
  std::string cluster;  // Optional: "__cluster_dims__($blocks, 1, 1)"

  // The declarations of an array in shared memory, of $bytes or of the size that the launch gives.
  // Without the second, a device kernel that needs such an array takes it as its last parameter.
  std::string shared_array;          // "__shared__ __align__(16) u8 $name[$bytes];"
  std::string dynamic_shared_array;  // Optional: "extern __shared__ __align__(16) u8 $name[];"

  // Optional: a statement that waits for the kernel before, and lets the one after begin.
  std::string chain;

  std::vector<c::Definition> definitions;

  std::string f64 = "double";  // If this is empty, kernels that use f64 are "unsupported".
  // Memory has no addresses, so a kernel takes each buffer as a handle and an offset.
  bool handles = false;
  // The compiler gets barriers wrong under the branch in which a block picks its section. Code that
  // has one then gets a device kernel of its own.
  bool separate_barriers = false;
};

}  // namespace crossfuse::simt
