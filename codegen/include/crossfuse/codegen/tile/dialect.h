// What differs between devices that have no threads: each core moves tiles into a scratchpad,
// computes on vectors there, and moves them out. The emitter writes C++17 that calls small
// functions, and a dialect is the text of those functions in the vendor's language.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace crossfuse::tile {

// A core has four units that run at once: load, vector, store and scalar. A `u32` below is a byte
// address in the scratchpad, and a multiple of DeviceProperties::alignment. T is the unsigned type
// of an element's size. In a tile, bool and the integers up to i32 are held as i32.
//
// The library defines the types i8 to i64, u8 to u64 and f32; the macros XF_FUNCTION, XF_KERNEL and
// XF_GLOBAL, which precede a function, a kernel and the type of a pointer to device memory; and:
//
//   i64 xf_core(), xf_cores()
//   u32 xf_bits_f32(f32), f32 xf_from_bits_f32(u32)
//   void xf_start()                      first in a kernel
//   void xf_begin(), xf_end()            around a run of steps; the end waits for every unit
//
// A step uses one of two sides of the input and output buffers, so that it overlaps its neighbours:
//
//   void xf_before_loads(i32 side)       loads wait until that side's inputs have been used
//   void xf_before_compute(i32 side)     vectors wait for the loads, and that side's last stores
//   void xf_before_stores(i32 side)      stores wait for the vectors
//   void xf_after_stores(i32 side)
//   void xf_vector_to_scalar(), xf_scalar_to_vector(), xf_vector_to_load(), xf_load_to_vector()
//                                        the second unit waits for the first
//
// The scalar unit, and the loads and stores. `pitch` and `stride` are the bytes from one line to
// the next in the scratchpad and in memory, and a stride may have any value.
//
//   T xf_get<T>(u32, i32 i), void xf_set<T>(u32, i32 i, T)
//   T xf_read<T>(XF_GLOBAL u8*), void xf_write<T>(XF_GLOBAL u8*, T)      ordered within a core
//   void xf_load<T>(u32, i32 pitch, XF_GLOBAL u8*, i64 stride, i32 lines, i32 lanes)
//   void xf_store<T>(u32, i32 pitch, XF_GLOBAL u8*, i64 stride, i32 lines, i32 lanes)
//   void xf_load_part<T>(u32, i32 first, XF_GLOBAL u8*, i32 lanes)       into a line of zeros
//
// The vector unit. Each call sees the results of those before it.
//
//   void xf_fill<T>(u32 to, T, i32 count)                                for u16 and u32
//   void xf_gather<T>(u32 to, u32 from, u32 byte_offsets, i32 count)     for u16 and u32
//   void xf_copy(u32 to, u32 from, i32 bytes)                            whole granules
//   void xf_vs_add_i32(u32 to, u32 a, i32 b, i32 count)
//   void xf_v_widen_D, xf_v_narrow_D, xf_v_wrap_D(u32 to, u32 a, i32 count)
//       for D in i8, u8 and i16: from memory's form to i32, back, and an i32 wrapped to D's range
//
// The rest are optional, and the scalar unit does what the vector unit cannot. OP is a name of
// op.h, and D is the type that the operands are held in.
//
//   void xf_v_OP_D(u32 to, u32 operand..., i32 count)                    also xf_v_cast_FROM_TO
//   void xf_vs_OP_D(u32 to, u32 a, D b, i32 count)
//   void xf_v_fold_OP_D(u32 to, u32 a, i32 pitch, i32 lines, i32 lanes)  up to a granule of lanes
//
// `count` is whole granules and `to` is no operand, except that fill, gather, add, mul, min and max
// take any count, and the last four may work in place. Each parameter that a function has after
// `count` receives a temporary of `count` 32-bit words.
class Dialect {
 public:
  // Each definition at the top level of `library` that has a name starting with xf_ goes into the
  // kernels that use it. Everything else goes into all. Comments start with //.
  explicit Dialect(absl::string_view library);

  const std::string& preamble() const { return preamble_; }
  // The library's definition, or else the scheduler's own.
  std::optional<std::string> Function(absl::string_view name) const;

 private:
  void Read(absl::string_view library);

  std::string preamble_;
  std::map<std::string, std::string, std::less<>> functions_;
};

}  // namespace crossfuse::tile
