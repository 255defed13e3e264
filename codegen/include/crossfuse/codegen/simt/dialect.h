// What differs between the C-family languages of GPUs. The emitter writes the subset of C that
// CUDA, HIP and OpenCL C share, and takes the rest from here.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "crossfuse/device_api/dtype.h"

namespace crossfuse::simt {

class Dialect {
 public:
  virtual ~Dialect() = default;

  // Defines the types i8 to i64, u8 to u64, f32, f64, and u32x2 and u32x4 with members x, y, z and
  // w; and these macros:
  //   XF_FUNCTION           what precedes an inline device function
  //   XF_GLOBAL, XF_SHARED  the address spaces of pointers
  //   XF_RESTRICT           marks a pointer that has no alias
  //   XF_NO_UNROLL          what precedes a loop that should stay as it is
  virtual std::string Preamble() const = 0;

  // Everything before a kernel's parameter list. Its blocks have one dimension, and each
  // `cluster` consecutive ones form a cluster.
  virtual std::string KernelPrefix(absl::string_view name, int threads, int cluster) const = 0;

  // Statements that declare an array of u8 in shared memory, aligned to 16. The second has the size
  // that the launch gives it.
  virtual std::string DeclareShared(absl::string_view name, int64_t bytes) const = 0;
  virtual std::string DeclareDynamicShared(absl::string_view name) const = 0;
  // If the language passes that array to a kernel, the parameter. It comes last, and only in
  // kernels that have such an array.
  virtual std::optional<std::string> DynamicSharedParameter() const { return std::nullopt; }

  // The name for f32 or f64 of a function that C calls `name` for doubles. Also asked for rsqrt.
  virtual std::string MathFunction(absl::string_view name, DType dtype) const = 0;

  // The definition of a function whose name starts with xf_. These are required:
  //   u32 xf_thread(), xf_block()
  //   void xf_barrier()                               it also orders memory accesses
  //   u32 xf_shuffle(u32 x, u32 lane), xf_shuffle_xor(u32 x, u32 mask)
  //   u64 xf_ballot(bool)                             all threads of a block call these four
  //   T xf_mulhi_T(T, T)                              for u32 and u64
  //   T xf_compare_swap_T(XF_GLOBAL T*, T expected, T desired)
  //   U xf_bits_T(T), T xf_from_bits_T(U)             for f32 and f64
  //   f32 xf_widen_f16(u16), u16 xf_narrow_f16(f32)
  // and these, if the device has clusters:
  //   void xf_cluster_barrier()
  //   u32 xf_cluster_read(XF_SHARED u32*, u32 block)  that word of another block of the cluster
  // Any function of helpers.cc may be replaced by a faster one. If there is a
  //   void xf_atomic_C_T(XF_GLOBAL T*, T)
  // for combiner C and type T, then scatters use it in place of a compare-and-swap loop. If there
  // is a
  //   void xf_abort(const char* message)
  // then kernels keep the contract of the ABI's checks extension. One thread calls it, to publish
  // what that thread has written, print the message and stop the device. Functions must then be
  // able to have static variables, in global memory.
  virtual std::optional<std::string> Function(absl::string_view name) const = 0;
};

// For Dialect::Function: the one of `definitions`, each "TYPE NAME(...) {...}", that has this name.
std::optional<std::string> FindFunction(absl::Span<const absl::string_view> definitions,
                                        absl::string_view name);

}  // namespace crossfuse::simt
