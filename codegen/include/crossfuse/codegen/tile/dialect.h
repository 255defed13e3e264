// What differs between devices that have no threads: each core moves tiles into a scratchpad,
// computes on vectors there, and moves them out. The emitter writes C++17 that calls small
// functions, and a dialect is the text of those functions in the vendor's language. That text also
// defines the types i8 to i64, u8 to u64 and f32, and the macros XF_FUNCTION, XF_KERNEL and
// XF_GLOBAL, which precede a function, a kernel and the type of a pointer to device memory.
#pragma once

#include <memory>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace crossfuse::tile {

// The functions that every dialect defines: X(enumerator, name, result, parameters...).
//
// A core has four units that run at once: load, vector, store and scalar. An Address is a u32 that
// counts bytes in the scratchpad, and is a multiple of DeviceProperties::alignment. Memory is an
// XF_GLOBAL u8*. T is the unsigned type of an element's size.
#define XF_TILE_PRIMITIVES(X)                                                                      \
  X(kCore, "xf_core", I64)                                                                         \
  X(kCores, "xf_cores", I64)                                                                       \
  X(kToBits, "xf_bits_f32", U32, {F32, "x"})                                                       \
  X(kFromBits, "xf_from_bits_f32", F32, {U32, "x"})                                                \
  /* The first starts a kernel. The others enclose a run of steps; the end waits for all units. */ \
  X(kStart, "xf_start", Void)                                                                      \
  X(kBegin, "xf_begin", Void)                                                                      \
  X(kEnd, "xf_end", Void)                                                                          \
  /* A step uses one of two sides of the input and output buffers, to overlap its neighbours.   */ \
  /* Loads wait until that side's inputs have been used, vectors wait for the loads and for     */ \
  /* that side's last stores, and stores wait for the vectors.                                  */ \
  X(kBeforeLoads, "xf_before_loads", Void, {I32, "side"})                                          \
  X(kBeforeCompute, "xf_before_compute", Void, {I32, "side"})                                      \
  X(kBeforeStores, "xf_before_stores", Void, {I32, "side"})                                        \
  X(kAfterStores, "xf_after_stores", Void, {I32, "side"})                                          \
  /* The second unit waits for the first. */                                                       \
  X(kVectorToScalar, "xf_vector_to_scalar", Void)                                                  \
  X(kScalarToVector, "xf_scalar_to_vector", Void)                                                  \
  X(kVectorToLoad, "xf_vector_to_load", Void)                                                      \
  X(kLoadToVector, "xf_load_to_vector", Void)                                                      \
  /* The scalar unit. Its reads and writes of memory are ordered within a core. */                 \
  X(kGet, "xf_get<T>", T, {Address, "from"}, {I32, "i"})                                           \
  X(kSet, "xf_set<T>", Void, {Address, "to"}, {I32, "i"}, {T, "x"})                                \
  X(kRead, "xf_read<T>", T, {Memory, "from"})                                                      \
  X(kWrite, "xf_write<T>", Void, {Memory, "to"}, {T, "x"})                                         \
  /* `pitch` and `stride` are the bytes from one line to the next in the scratchpad and in      */ \
  /* memory, and a stride may have any value. The last loads into a line of zeros.              */ \
  X(kLoad, "xf_load<T>", Void, {Address, "to"}, {I32, "pitch"}, {Memory, "from"}, {I64, "stride"}, \
    {I32, "lines"}, {I32, "lanes"})                                                                \
  X(kStore, "xf_store<T>", Void, {Address, "from"}, {I32, "pitch"}, {Memory, "to"},                \
    {I64, "stride"}, {I32, "lines"}, {I32, "lanes"})                                               \
  X(kLoadPart, "xf_load_part<T>", Void, {Address, "to"}, {I32, "first"}, {Memory, "from"},         \
    {I32, "lanes"})                                                                                \
  /* The vector unit, where each call sees the results of those before it. T is u16 or u32, and */ \
  /* a copy is of whole granules.                                                               */ \
  X(kFill, "xf_fill<T>", Void, {Address, "to"}, {T, "x"}, {I32, "count"})                          \
  X(kGather, "xf_gather<T>", Void, {Address, "to"}, {Address, "from"}, {Address, "byte_offsets"},  \
    {I32, "count"})                                                                                \
  X(kCopy, "xf_copy", Void, {Address, "to"}, {Address, "from"}, {I32, "bytes"})                    \
  X(kAddScalar, "xf_vs_add_i32", Void, {Address, "to"}, {Address, "a"}, {I32, "b"}, {I32, "count"})

// Those that a device with matrix units (matrix_unit.h) adds, together with the macro
// XF_MATRIX_KERNEL, which precedes a kernel for its matrix cores. Such a kernel calls only these,
// xf_start, xf_core and xf_cores. An Address counts bytes in the buffer that is meant.
#define XF_TILE_MATRIX_PRIMITIVES(X)                                                               \
  X(kMatrixBegin, "xf_matrix_begin", Void)                                                         \
  X(kMatrixEnd, "xf_matrix_end", Void)                                                             \
  /* The levels are 0 for the staging buffer, 1 for those of a and b, and 2 for the sums. The   */ \
  /* unit that fills a side first acquires it, and waits until it has been released. The unit   */ \
  /* that uses the side waits until it has been published.                                      */ \
  X(kAcquire, "xf_acquire", Void, {I32, "level"}, {I32, "side"})                                   \
  X(kPublish, "xf_publish", Void, {I32, "level"}, {I32, "side"})                                   \
  X(kRelease, "xf_release", Void, {I32, "level"}, {I32, "side"})                                   \
  /* Aligned block j of line i goes to block j * band + i. A stride may have any value.         */ \
  X(kStage, "xf_stage<T>", Void, {Address, "to"}, {I32, "band"}, {Memory, "from"},                 \
    {I64, "stride"}, {I32, "lines"}, {I32, "lanes"})                                               \
  /* From the staging buffer to that of a (0) or b (1), with steps in bytes. The first moves    */ \
  /* fractals. The second transposes squares, whose fractals then lie `split` bytes apart.      */ \
  X(kFeed, "xf_feed<T>", Void, {I32, "operand"}, {Address, "to"}, {I32, "to_step"},                \
    {Address, "from"}, {I32, "from_step"}, {I32, "count"})                                         \
  X(kFeedTransposed, "xf_feed_transposed<T>", Void, {I32, "operand"}, {Address, "to"},             \
    {I32, "to_step"}, {Address, "from"}, {I32, "from_step"}, {I32, "count"}, {I32, "split"})

// Each unit needs the first function below for its operands' type D, and the second for its sums'
// type S as both FROM and TO. With another TO, sums are cast as they are stored. A multiplication
// sees the results of those before it, and starts from zero if it is the `first`.
//
//   void xf_multiply_D(u32 sums, u32 a, u32 b, i32 rows, i32 columns, i32 terms, bool first)
//   void xf_store_sums_FROM_TO(u32 from, i32 down, i32 across, XF_GLOBAL u8* to, i64 stride,
//                              i32 rows, i32 columns)       with the bytes between two fractals
//
// The other functions of the vector unit are named after an op of op.h and the type D that their
// operands are held in. A tile holds bool and the integers up to i32 as i32, so the first line is
// required for D in i8, u8 and i16: from memory's form to i32, back, and an i32 wrapped to D's
// range. The rest are optional, and the scalar unit does what the vector unit cannot.
//
//   void xf_v_widen_D, xf_v_narrow_D, xf_v_wrap_D(u32 to, u32 a, i32 count)
//   void xf_v_OP_D(u32 to, u32 operand..., i32 count)                    also xf_v_cast_FROM_TO
//   void xf_vs_OP_D(u32 to, u32 a, D b, i32 count)
//   void xf_v_fold_OP_D(u32 to, u32 a, i32 pitch, i32 lines, i32 lanes)  up to a granule of lanes
//
// `count` is whole granules and `to` is no operand, except that fill, gather, add, mul, min and max
// take any count, and the last four may work in place. Each parameter that another function has
// after `count` receives a temporary of `count` 32-bit words.
class Dialect {
 public:
  // Each definition at the top level of `library` that has a name starting with xf_ goes into the
  // kernels that use it. Everything else goes into all. Comments start with //.
  explicit Dialect(absl::string_view library);

  // Names the first function that is missing, that has the wrong number of parameters, or that
  // starts with xf_v_ or xf_vs_ and is none of the above. The scheduler returns the same error.
  absl::Status status() const;

  struct Library;
  const Library& library() const { return *library_; }

 private:
  std::shared_ptr<const Library> library_;
};

}  // namespace crossfuse::tile
