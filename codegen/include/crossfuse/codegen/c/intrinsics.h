// The functions that generated C code calls, and the form in which a dialect defines them.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "crossfuse/device_api/op.h"

namespace crossfuse::c {

// X(enumerator, name, who defines it, whether it is pure, its types, result, parameters...).
//
// A dialect must define each kRequired intrinsic, may replace a kPortable one by something faster,
// and defines a kOptional one if the device can do it. An intrinsic that has types is one function
// for each: T is then that type in a register, where f16 and bf16 are kept as u16, and U is u32 or
// u64 to match. In C it is called xf_NAME, or xf_NAME_TYPE.
#define XF_INTRINSICS(X)                                                                          \
  X(kThread, "thread", kRequired, true, kNone, kU32)                                              \
  X(kBlock, "block", kRequired, true, kNone, kU32)                                                \
  /* All threads of a block call these four together. The barrier also orders memory accesses. */ \
  X(kBarrier, "barrier", kRequired, false, kNone, kVoid)                                          \
  X(kShuffle, "shuffle", kOptional, false, kNone, kU32, {kU32, "x"}, {kU32, "lane"})              \
  X(kShuffleXor, "shuffle_xor", kOptional, false, kNone, kU32, {kU32, "x"}, {kU32, "mask"})       \
  X(kBallot, "ballot", kOptional, false, kNone, kU64, {kBool, "vote"})                            \
  /* For devices with clusters. The second reads that word of another block of the cluster. */    \
  X(kClusterBarrier, "cluster_barrier", kOptional, false, kNone, kVoid)                           \
  X(kClusterRead, "cluster_read", kOptional, false, kNone, kU32, {Shared(kU32), "p"},             \
    {kU32, "block"})                                                                              \
  X(kClusterRead2, "cluster_read2", kOptional, false, kNone, kU32x2, {Shared(kU8), "p"},          \
    {kU32, "block"})                                                                              \
  X(kClusterRead4, "cluster_read4", kOptional, false, kNone, kU32x4, {Shared(kU8), "p"},          \
    {kU32, "block"})                                                                              \
  /* Copies that go on in the background, and write zeros unless they are wanted. A thread   */   \
  /* commits those that it has started as a group, and waits until `pending` groups, at most */   \
  /* 6, are left. Other threads see the data after a barrier that follows the wait.          */   \
  X(kCopyAsync4, "copy_async4", kOptional, false, kNone, kVoid, {Shared(kU8), "to"},              \
    {ReadOnly(Global(kU8)), "from"}, {kBool, "wanted"})                                           \
  X(kCopyAsync8, "copy_async8", kOptional, false, kNone, kVoid, {Shared(kU8), "to"},              \
    {ReadOnly(Global(kU8)), "from"}, {kBool, "wanted"})                                           \
  X(kCopyAsync16, "copy_async16", kOptional, false, kNone, kVoid, {Shared(kU8), "to"},            \
    {ReadOnly(Global(kU8)), "from"}, {kBool, "wanted"})                                           \
  X(kCommitCopies, "commit_copies", kOptional, false, kNone, kVoid)                               \
  X(kAwaitCopies, "await_copies", kOptional, false, kNone, kVoid, {kI32, "pending"})              \
  /* One access of 16 bytes, for a compiler that may cut a plain one into words. */               \
  X(kLoadShared4, "load_shared4", kOptional, false, kNone, kU32x4, {Shared(kU8), "p"})            \
  /* 32 lanes load two or four tiles of 8 x 8 u16s. Lane 8t + r gives row r of tile t, and */     \
  /* lane 4r + w gets word w of row r of each tile, or of its transpose.                   */     \
  X(kLoadTiles2, "load_tiles2", kOptional, false, kNone, kU32x2, {Shared(kU8), "row"})            \
  X(kLoadTiles4, "load_tiles4", kOptional, false, kNone, kU32x4, {Shared(kU8), "row"})            \
  X(kLoadTransposed2, "load_transposed2", kOptional, false, kNone, kU32x2, {Shared(kU8), "row"})  \
  X(kLoadTransposed4, "load_transposed4", kOptional, false, kNone, kU32x4, {Shared(kU8), "row"})  \
  /* For a device with an f32 matrix unit. It rounds to the nearest TF32. */                      \
  X(kRoundTF32, "round_tf32", kOptional, true, kNone, kF32, {kF32, "x"})                          \
  X(kMulHigh32, "mulhi_u32", kRequired, true, kNone, kU32, {kU32, "a"}, {kU32, "b"})              \
  X(kMulHigh64, "mulhi_u64", kRequired, true, kNone, kU64, {kU64, "a"}, {kU64, "b"})              \
  X(kToBits, "bits", kRequired, true, kFloats, U, {T, "x"})                                       \
  X(kFromBits, "from_bits", kRequired, true, kFloats, T, {U, "x"})                                \
  X(kWidenF16, "widen_f16", kRequired, true, kNone, kF32, {kU16, "x"})                            \
  X(kNarrowF16, "narrow_f16", kRequired, true, kNone, kU16, {kF32, "x"})                          \
  X(kWidenBF16, "widen_bf16", kPortable, true, kNone, kF32, {kU16, "x"})                          \
  X(kNarrowBF16, "narrow_bf16", kPortable, true, kNone, kU16, {kF32, "x"})                        \
  X(kNarrowPair, "narrow_pair", kPortable, true, kHalves, kU32, {kF32, "low"}, {kF32, "high"})    \
  /* On two 16-bit floats at once, each rounded once. A dialect that has it has the next too. */  \
  X(kFmaPair, "fma_pair", kOptional, true, kHalves, kU32, {kU32, "a"}, {kU32, "b"}, {kU32, "c"})  \
  /* Byte i is the one of a's four and then b's that hexadecimal digit i of `order` names. */     \
  X(kPermuteBytes, "permute_bytes", kOptional, true, kNone, kU32, {kU32, "a"}, {kU32, "b"},       \
    {kU32, "order"})                                                                              \
  /* These two round towards zero and saturate, and NaN gives 0. */                               \
  X(kToI32, "to_i32", kPortable, true, kFloats, kI32, {T, "x"})                                   \
  X(kToI64, "to_i64", kPortable, true, kFloats, kI64, {T, "x"})                                   \
  /* Of a count. It may be an ULP off, and the result for 0 is not used. */                       \
  X(kRoughReciprocal, "rough_reciprocal", kPortable, true, kFloats, T, {T, "x"})                  \
  /* As exp2, but a subnormal result may be 0. */                                                 \
  X(kRoughExp2, "rough_exp2", kOptional, true, kNone, kF32, {kF32, "x"})                          \
  /* It gives x, which the compiler must have computed by then and not put off until its use. */  \
  X(kPin, "pin", kOptional, false, kFloats, T, {T, "x"})                                          \
  X(kPhiloxBlock, "philox_block", kPortable, true, kNone, kU32x4, {kI64, "seed"},                 \
    {kI64, "position"})                                                                           \
  X(kWords2, "words2", kPortable, true, kNone, kU32x2, {kU32, "x"}, {kU32, "y"})                  \
  X(kWords4, "words4", kPortable, true, kNone, kU32x4, {kU32, "x"}, {kU32, "y"}, {kU32, "z"},     \
    {kU32, "w"})                                                                                  \
  /* The 16 bytes that start so many bytes into `low`. */                                         \
  X(kRealign, "realign", kPortable, true, kNone, kU32x4, {kU32x4, "low"}, {kU32x4, "high"},       \
    {kU32, "bytes"})                                                                              \
  /* A hint that the byte will soon be loaded. */                                                 \
  X(kPrefetch, "prefetch", kPortable, false, kNone, kVoid, {ReadOnly(Global(kU8)), "p"})          \
  /* Of a word that others may be swapping. It is only a first guess for one of the next two. */  \
  X(kPeek32, "peek_u32", kPortable, false, kNone, kU32, {Global(kU32), "p"})                      \
  X(kPeek64, "peek_u64", kPortable, false, kNone, kU64, {Global(kU64), "p"})                      \
  /* These two store x if they find `old`, and return what they found. */                         \
  X(kCompareSwap32, "compare_swap_u32", kRequired, false, kNone, kU32, {Global(kU32), "p"},       \
    {kU32, "old"}, {kU32, "x"})                                                                   \
  X(kCompareSwap64, "compare_swap_u64", kOptional, false, kNone, kU64, {Global(kU64), "p"},       \
    {kU64, "old"}, {kU64, "x"})                                                                   \
  /* Where one of these three is missing, a scatter loops over a compare-and-swap. */             \
  X(kAtomicSum, "atomic_sum", kOptional, false, kAll, kVoid, {Global(T), "p"}, {T, "x"})          \
  X(kAtomicMin, "atomic_min", kOptional, false, kAll, kVoid, {Global(T), "p"}, {T, "x"})          \
  X(kAtomicMax, "atomic_max", kOptional, false, kAll, kVoid, {Global(T), "p"}, {T, "x"})          \
  /* With this, kernels keep the contract of the ABI's checks extension. One thread calls it, */  \
  /* to publish what that thread has written, print the message and stop the device.          */  \
  /* Functions must then be able to have static variables, in global memory.                  */  \
  X(kAbort, "abort", kOptional, false, kNone, kVoid, {kText, "message"})                          \
  /* Fills the xf_check record of the check that failed, and aborts if that has a message. */     \
  X(kReport, "report", kPortable, false, kNone, kVoid, {Global(kU32), "faults"},                  \
    {Global(kI64), "checks"}, {kU32, "failed"}, {kI64, "value"}, {kU64, "size"})

enum class Intrinsic {
#define XF_ENUMERATE(intrinsic, ...) intrinsic,
  XF_INTRINSICS(XF_ENUMERATE)
#undef XF_ENUMERATE
};

// An intrinsic, or an op of op.h on operands named a, b and c. Min, max, philox and the integer
// div, rem, pow, shl and shr are portable. A math function that no dialect defines is C's own,
// and so is the division of f32.
struct Function {
  std::variant<Intrinsic, Op> id;
  std::optional<DType> dtype;

  std::string name() const;  // In C, such as xf_sqrt_f32.
};

// One row of a dialect. The printer writes the signature around the body:
//
//   {{Intrinsic::kShuffle}, "return __shfl_sync(~0u, x, lane);"}
//   -> XF_FUNCTION u32 xf_shuffle(u32 x, u32 lane) { return __shfl_sync(~0u, x, lane); }
struct Definition {
  Function function;
  std::string body;
  std::vector<Function> uses;  // Those that the body calls, which are then defined before it.
};

}  // namespace crossfuse::c
