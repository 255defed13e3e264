R"library(
// The tile scheduler's functions (codegen/tile/dialect.h) in Ascend C, for the 910B's vector core.
// Where CANN has renamed a call, this uses the name that every release from 8.5 has.

#include "kernel_operator.h"
#define XF_FUNCTION __aicore__ inline
#define XF_KERNEL extern "C" __global__ __vector__
#define XF_GLOBAL __gm__
using namespace AscendC;
typedef int8_t i8; typedef int16_t i16; typedef int32_t i32; typedef int64_t i64;
typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef float f32;

XF_FUNCTION i64 xf_core() { return GetBlockIdx(); }
XF_FUNCTION i64 xf_cores() { return GetBlockNum(); }
XF_FUNCTION u32 xf_bits_f32(f32 x) { union { f32 f; u32 u; } v; v.f = x; return v.u; }
XF_FUNCTION f32 xf_from_bits_f32(u32 x) { union { f32 f; u32 u; } v; v.u = x; return v.f; }

// Events 0 and 1 are the two sides, and 2 is waited for at once.
template <HardEvent event>
XF_FUNCTION void xf_order() { SetFlag<event>(2); WaitFlag<event>(2); }
XF_FUNCTION void xf_start() { InitSocState(); }
XF_FUNCTION void xf_begin() {
  for (i32 side = 0; side < 2; ++side) SetFlag<HardEvent::V_MTE2>(side), SetFlag<HardEvent::MTE3_V>(side);
}
XF_FUNCTION void xf_end() {
  for (i32 side = 0; side < 2; ++side) WaitFlag<HardEvent::V_MTE2>(side), WaitFlag<HardEvent::MTE3_V>(side);
  PipeBarrier<PIPE_ALL>();
}
XF_FUNCTION void xf_before_loads(i32 side) { WaitFlag<HardEvent::V_MTE2>(side); }
XF_FUNCTION void xf_before_compute(i32 side) {
  xf_order<HardEvent::MTE2_V>();
  WaitFlag<HardEvent::MTE3_V>(side);
}
XF_FUNCTION void xf_before_stores(i32 side) {
  SetFlag<HardEvent::V_MTE2>(side);
  xf_order<HardEvent::V_MTE3>();
}
XF_FUNCTION void xf_after_stores(i32 side) { SetFlag<HardEvent::MTE3_V>(side); }
XF_FUNCTION void xf_vector_to_scalar() { xf_order<HardEvent::V_S>(); }
XF_FUNCTION void xf_scalar_to_vector() { xf_order<HardEvent::S_V>(); }
XF_FUNCTION void xf_vector_to_load() { xf_order<HardEvent::V_MTE2>(); }
XF_FUNCTION void xf_load_to_vector() { xf_order<HardEvent::MTE2_V>(); }
XF_FUNCTION void xf_next() { PipeBarrier<PIPE_V>(); }

template <typename T>
XF_FUNCTION LocalTensor<T> xf_at(u32 address, i32 count, TPosition position = TPosition::VECCALC) {
  return LocalTensor<T>(position, address, count);
}
template <typename T>
XF_FUNCTION GlobalTensor<T> xf_memory(XF_GLOBAL u8* address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer((XF_GLOBAL T*)address);
  return tensor;
}

template <typename T>
XF_FUNCTION T xf_get(u32 from, i32 i) { return xf_at<T>(from, i + 1).GetValue(i); }
template <typename T>
XF_FUNCTION void xf_set(u32 to, i32 i, T x) { xf_at<T>(to, i + 1).SetValue(i, x); }
// Not through the data cache, whose lines of 64 bytes would undo other cores' writes.
template <typename T>
XF_FUNCTION T xf_read(XF_GLOBAL u8* from) { return ReadGmByPassDCache((XF_GLOBAL T*)from); }
template <typename T>
XF_FUNCTION void xf_write(XF_GLOBAL u8* to, T x) {
  WriteGmByPassDCache((XF_GLOBAL T*)to, x);
  DataSyncBarrier<MemDsbT::DDR>();
}

// One copy takes up to 4095 lines, and the gaps between them must fit in 32 bits without a sign.
XF_FUNCTION i32 xf_lines_at_once(i64 gap, i32 lines) {
  return gap < 0 || gap > 0xffffffff ? 1 : lines < 4095 ? lines : 4095;
}
template <typename T>
XF_FUNCTION void xf_load(u32 to, i32 pitch, XF_GLOBAL u8* from, i64 stride, i32 lines, i32 lanes) {
  const i32 bytes = lanes * (i32)sizeof(T), padded = (bytes + 31) / 32 * 32;
  for (i32 n; lines > 0; lines -= n, to += n * pitch, from += n * stride) {
    n = xf_lines_at_once(stride - bytes, lines);
    DataCopyPad(xf_at<T>(to, ((n - 1) * pitch + padded) / sizeof(T), TPosition::VECIN), xf_memory<T>(from),
                DataCopyExtParams(n, bytes, n == 1 ? 0 : stride - bytes, n == 1 ? 0 : (pitch - padded) / 32, 0),
                DataCopyPadExtParams<T>(false, 0, 0, 0));
  }
}
template <typename T>
XF_FUNCTION void xf_store(u32 from, i32 pitch, XF_GLOBAL u8* to, i64 stride, i32 lines, i32 lanes) {
  const i32 bytes = lanes * (i32)sizeof(T), padded = (bytes + 31) / 32 * 32;
  for (i32 n; lines > 0; lines -= n, from += n * pitch, to += n * stride) {
    n = xf_lines_at_once(stride - bytes, lines);
    DataCopyPad(xf_memory<T>(to), xf_at<T>(from, ((n - 1) * pitch + padded) / sizeof(T), TPosition::VECOUT),
                DataCopyExtParams(n, bytes, n == 1 ? 0 : (pitch - padded) / 32, n == 1 ? 0 : stride - bytes, 0));
  }
}
// The copy starts at a block's boundary, and pads both ends with zeros.
template <typename T>
XF_FUNCTION void xf_load_part(u32 to, i32 first, XF_GLOBAL u8* from, i32 lanes) {
  const i32 block = 32 / sizeof(T), left = first % block, right = (block - (first + lanes) % block) % block;
  DataCopyPad(xf_at<T>(to + (first - left) * sizeof(T), left + lanes + right, TPosition::VECIN), xf_memory<T>(from),
              DataCopyExtParams(1, lanes * sizeof(T), 0, 0, 0), DataCopyPadExtParams<T>(true, left, right, 0));
}

template <typename T>
XF_FUNCTION void xf_fill(u32 to, T x, i32 n) { Duplicate(xf_at<T>(to, n), x, n); xf_next(); }
// Gather counts its repeats of 64 elements in one byte.
template <typename T>
XF_FUNCTION void xf_gather(u32 to, u32 from, u32 offsets, i32 count) {
  for (i32 n; count > 0; count -= n, to += n * sizeof(T), offsets += n * 4) {
    n = count < 8192 ? count : 8192;
    Gather(xf_at<T>(to, n), xf_at<T>(from, 1), xf_at<u32>(offsets, n), 0, n);
  }
  xf_next();
}
XF_FUNCTION void xf_copy(u32 to, u32 from, i32 bytes) {
  DataCopy(xf_at<u8>(to, bytes), xf_at<u8>(from, bytes), bytes);
  xf_next();
}

#define XF_UNARY(Op, T, n) Op(xf_at<T>(to, n), xf_at<T>(a, n), n), PipeBarrier<PIPE_V>()
#define XF_BINARY(Op, T, n) Op(xf_at<T>(to, n), xf_at<T>(a, n), xf_at<T>(b, n), n), PipeBarrier<PIPE_V>()
#define XF_WITH_SCALAR(Op, T, b) Op(xf_at<T>(to, n), xf_at<T>(a, n), (T)(b), n), PipeBarrier<PIPE_V>()

XF_FUNCTION void xf_v_add_f32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Add, f32, n); }
XF_FUNCTION void xf_v_sub_f32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Sub, f32, n); }
XF_FUNCTION void xf_v_mul_f32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Mul, f32, n); }
XF_FUNCTION void xf_v_div_f32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Div, f32, n); }
XF_FUNCTION void xf_v_min_f32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Min, f32, n); }
XF_FUNCTION void xf_v_max_f32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Max, f32, n); }
XF_FUNCTION void xf_v_exp_f32(u32 to, u32 a, i32 n) { XF_UNARY(Exp, f32, n); }
XF_FUNCTION void xf_v_log_f32(u32 to, u32 a, i32 n) { XF_UNARY(Ln, f32, n); }
XF_FUNCTION void xf_v_sqrt_f32(u32 to, u32 a, i32 n) { XF_UNARY(Sqrt, f32, n); }
XF_FUNCTION void xf_vs_add_f32(u32 to, u32 a, f32 b, i32 n) { XF_WITH_SCALAR(Adds, f32, b); }
XF_FUNCTION void xf_vs_sub_f32(u32 to, u32 a, f32 b, i32 n) { XF_WITH_SCALAR(Adds, f32, -b); }
XF_FUNCTION void xf_vs_mul_f32(u32 to, u32 a, f32 b, i32 n) { XF_WITH_SCALAR(Muls, f32, b); }
XF_FUNCTION void xf_vs_min_f32(u32 to, u32 a, f32 b, i32 n) { XF_WITH_SCALAR(Mins, f32, b); }
XF_FUNCTION void xf_vs_max_f32(u32 to, u32 a, f32 b, i32 n) { XF_WITH_SCALAR(Maxs, f32, b); }

XF_FUNCTION void xf_v_add_i32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Add, i32, n); }
XF_FUNCTION void xf_v_sub_i32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Sub, i32, n); }
XF_FUNCTION void xf_v_mul_i32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Mul, i32, n); }
XF_FUNCTION void xf_v_min_i32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Min, i32, n); }
XF_FUNCTION void xf_v_max_i32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Max, i32, n); }
XF_FUNCTION void xf_vs_add_i32(u32 to, u32 a, i32 b, i32 n) { XF_WITH_SCALAR(Adds, i32, b); }
XF_FUNCTION void xf_vs_mul_i32(u32 to, u32 a, i32 b, i32 n) { XF_WITH_SCALAR(Muls, i32, b); }
XF_FUNCTION void xf_vs_shl_i32(u32 to, u32 a, i32 b, i32 n) { XF_WITH_SCALAR(ShiftLeft, u32, (u32)b < 32 ? b : 32); }
XF_FUNCTION void xf_vs_shr_i32(u32 to, u32 a, i32 b, i32 n) { XF_WITH_SCALAR(ShiftRight, i32, (u32)b < 32 ? b : 31); }
XF_FUNCTION void xf_shift_in_zeros(u32 to, u32 a, i32 b, i32 n) { XF_WITH_SCALAR(ShiftRight, u32, b); }
XF_FUNCTION void xf_v_neg_i32(u32 to, u32 a, i32 n) { xf_vs_mul_i32(to, a, -1, n); }
XF_FUNCTION void xf_v_abs_i32(u32 to, u32 a, i32 n) { xf_v_neg_i32(to, a, n), xf_v_max_i32(to, to, a, n); }

// The logical ops exist only for 16 bits, and there is no exclusive or.
XF_FUNCTION void xf_v_and_i32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(And, u16, 2 * n); }
XF_FUNCTION void xf_v_or_i32(u32 to, u32 a, u32 b, i32 n) { XF_BINARY(Or, u16, 2 * n); }
XF_FUNCTION void xf_v_not_i32(u32 to, u32 a, i32 n) { XF_UNARY(Not, u16, 2 * n); }
XF_FUNCTION void xf_v_xor_i32(u32 to, u32 a, u32 b, i32 n, u32 both) {
  xf_v_or_i32(to, a, b, n), xf_v_and_i32(both, a, b, n), xf_v_sub_i32(to, to, both, n);
}

// These work on the bits, which keeps a NaN's.
XF_FUNCTION void xf_v_neg_f32(u32 to, u32 a, i32 n) { xf_vs_add_i32(to, a, (i32)0x80000000u, n); }
XF_FUNCTION void xf_v_abs_f32(u32 to, u32 a, i32 n) { xf_vs_shl_i32(to, a, 1, n), xf_shift_in_zeros(to, to, 1, n); }
XF_FUNCTION void xf_v_copysign_f32(u32 to, u32 a, u32 b, i32 n, u32 sign) {
  xf_shift_in_zeros(sign, b, 31, n), xf_vs_shl_i32(sign, sign, 31, n);
  xf_v_abs_f32(to, a, n), xf_v_or_i32(to, to, sign, n);
}

// A comparison gives one bit for each element, and Select, which takes only floats, spreads them.
XF_FUNCTION void xf_spread(u32 to, u32 mask, u32 where_set, i32 n) {
  xf_next();
  xf_fill<u32>(to, where_set, n);
  Select(xf_at<f32>(to, n), xf_at<u8>(mask, n / 8), xf_at<f32>(to, n), xf_from_bits_f32(1 - where_set),
         SELMODE::VSEL_TENSOR_SCALAR_MODE, n);
  xf_next();
}
template <typename T>
XF_FUNCTION void xf_compare(u32 to, u32 a, u32 b, CMPMODE mode, u32 where_set, i32 n, u32 mask) {
  Compare(xf_at<u8>(mask, n / 8), xf_at<T>(a, n), xf_at<T>(b, n), mode, n);
  xf_spread(to, mask, where_set, n);
}
XF_FUNCTION void xf_v_eq_f32(u32 to, u32 a, u32 b, i32 n, u32 t) { xf_compare<f32>(to, a, b, CMPMODE::EQ, 1, n, t); }
XF_FUNCTION void xf_v_ne_f32(u32 to, u32 a, u32 b, i32 n, u32 t) { xf_compare<f32>(to, a, b, CMPMODE::EQ, 0, n, t); }
XF_FUNCTION void xf_v_lt_f32(u32 to, u32 a, u32 b, i32 n, u32 t) { xf_compare<f32>(to, a, b, CMPMODE::LT, 1, n, t); }
XF_FUNCTION void xf_v_le_f32(u32 to, u32 a, u32 b, i32 n, u32 t) { xf_compare<f32>(to, a, b, CMPMODE::LE, 1, n, t); }
// Integers have only equality.
XF_FUNCTION void xf_v_eq_i32(u32 to, u32 a, u32 b, i32 n, u32 t) { xf_compare<i32>(to, a, b, CMPMODE::EQ, 1, n, t); }
XF_FUNCTION void xf_v_ne_i32(u32 to, u32 a, u32 b, i32 n, u32 t) { xf_compare<i32>(to, a, b, CMPMODE::EQ, 0, n, t); }
XF_FUNCTION void xf_v_lt_i32(u32 to, u32 a, u32 b, i32 n, u32 t) { xf_v_min_i32(to, a, b, n), xf_v_ne_i32(to, to, b, n, t); }
XF_FUNCTION void xf_v_le_i32(u32 to, u32 a, u32 b, i32 n, u32 t) { xf_v_min_i32(to, a, b, n), xf_v_eq_i32(to, to, a, n, t); }

template <typename T>
XF_FUNCTION void xf_select(u32 to, u32 c, u32 a, u32 b, i32 n, u32 mask) {
  CompareScalar(xf_at<u8>(mask, n / 8), xf_at<i32>(c, n), (i32)0, CMPMODE::EQ, n);
  xf_next();
  Select(xf_at<T>(to, n), xf_at<u8>(mask, n / 8), xf_at<T>(b, n), xf_at<T>(a, n), SELMODE::VSEL_TENSOR_TENSOR_MODE, n);
  xf_next();
}
XF_FUNCTION void xf_v_select_f32(u32 to, u32 c, u32 a, u32 b, i32 n, u32 t) { xf_select<f32>(to, c, a, b, n, t); }
XF_FUNCTION void xf_v_select_i32(u32 to, u32 c, u32 a, u32 b, i32 n, u32 t) { xf_select<f32>(to, c, a, b, n, t); }
XF_FUNCTION void xf_v_select_f16(u32 to, u32 c, u32 a, u32 b, i32 n, u32 t) { xf_select<half>(to, c, a, b, n, t); }
XF_FUNCTION void xf_v_select_bf16(u32 to, u32 c, u32 a, u32 b, i32 n, u32 t) { xf_select<half>(to, c, a, b, n, t); }

template <typename From, typename To>
XF_FUNCTION void xf_cast(u32 to, u32 a, RoundMode mode, i32 n) {
  Cast(xf_at<To>(to, n), xf_at<From>(a, n), mode, n);
  xf_next();
}
XF_FUNCTION void xf_v_cast_f16_f32(u32 to, u32 a, i32 n) { xf_cast<half, f32>(to, a, RoundMode::CAST_NONE, n); }
XF_FUNCTION void xf_v_cast_f32_f16(u32 to, u32 a, i32 n) { xf_cast<f32, half>(to, a, RoundMode::CAST_RINT, n); }
XF_FUNCTION void xf_v_cast_bf16_f32(u32 to, u32 a, i32 n) { xf_cast<bfloat16_t, f32>(to, a, RoundMode::CAST_NONE, n); }
XF_FUNCTION void xf_v_cast_f32_bf16(u32 to, u32 a, i32 n) { xf_cast<f32, bfloat16_t>(to, a, RoundMode::CAST_RINT, n); }
XF_FUNCTION void xf_v_cast_i32_f32(u32 to, u32 a, i32 n) { xf_cast<i32, f32>(to, a, RoundMode::CAST_RINT, n); }
XF_FUNCTION void xf_v_cast_f32_i32(u32 to, u32 a, i32 n) { xf_cast<f32, i32>(to, a, RoundMode::CAST_TRUNC, n); }
XF_FUNCTION void xf_v_cast_i64_f32(u32 to, u32 a, i32 n) { xf_cast<i64, f32>(to, a, RoundMode::CAST_RINT, n); }
XF_FUNCTION void xf_v_cast_f32_i64(u32 to, u32 a, i32 n) { xf_cast<f32, i64>(to, a, RoundMode::CAST_TRUNC, n); }
XF_FUNCTION void xf_v_cast_i32_i64(u32 to, u32 a, i32 n) { xf_cast<i32, i64>(to, a, RoundMode::CAST_NONE, n); }

// A cast from float to float loses the sign of a zero.
XF_FUNCTION void xf_to_whole(u32 to, u32 a, RoundMode mode, i32 n, u32 t) {
  xf_cast<f32, f32>(to, a, mode, n), xf_v_copysign_f32(to, to, a, n, t);
}
XF_FUNCTION void xf_v_floor_f32(u32 to, u32 a, i32 n, u32 t) { xf_to_whole(to, a, RoundMode::CAST_FLOOR, n, t); }
XF_FUNCTION void xf_v_ceil_f32(u32 to, u32 a, i32 n, u32 t) { xf_to_whole(to, a, RoundMode::CAST_CEIL, n, t); }
XF_FUNCTION void xf_v_trunc_f32(u32 to, u32 a, i32 n, u32 t) { xf_to_whole(to, a, RoundMode::CAST_TRUNC, n, t); }
XF_FUNCTION void xf_v_round_f32(u32 to, u32 a, i32 n, u32 t) { xf_to_whole(to, a, RoundMode::CAST_RINT, n, t); }

// Bytes convert only to and from half, which holds them exactly. Narrowing casts saturate.
template <typename T, typename Through>
XF_FUNCTION void xf_widen(u32 to, u32 a, i32 n, u32 t) {
  xf_cast<T, Through>(t, a, RoundMode::CAST_NONE, n), xf_cast<Through, i32>(to, t, RoundMode::CAST_RINT, n);
}
template <typename T>
XF_FUNCTION void xf_to_bytes(u32 to, u32 a, i32 n, u32 t, u32 u) {
  xf_v_cast_i32_f32(t, a, n), xf_v_cast_f32_f16(u, t, n), xf_cast<half, T>(to, u, RoundMode::CAST_RINT, n);
}
XF_FUNCTION void xf_v_widen_i8(u32 to, u32 a, i32 n, u32 t) { xf_widen<i8, half>(to, a, n, t); }
XF_FUNCTION void xf_v_widen_u8(u32 to, u32 a, i32 n, u32 t) { xf_widen<u8, half>(to, a, n, t); }
XF_FUNCTION void xf_v_widen_i16(u32 to, u32 a, i32 n, u32 t) { xf_widen<i16, f32>(to, a, n, t); }
XF_FUNCTION void xf_v_narrow_i8(u32 to, u32 a, i32 n, u32 t, u32 u) { xf_to_bytes<i8>(to, a, n, t, u); }
XF_FUNCTION void xf_v_narrow_u8(u32 to, u32 a, i32 n, u32 t, u32 u) { xf_to_bytes<u8>(to, a, n, t, u); }
XF_FUNCTION void xf_v_narrow_i16(u32 to, u32 a, i32 n) { xf_cast<i32, i16>(to, a, RoundMode::CAST_NONE, n); }
XF_FUNCTION void xf_v_wrap_i8(u32 to, u32 a, i32 n) { xf_vs_shl_i32(to, a, 24, n), xf_vs_shr_i32(to, to, 24, n); }
XF_FUNCTION void xf_v_wrap_u8(u32 to, u32 a, i32 n) { xf_vs_shl_i32(to, a, 24, n), xf_shift_in_zeros(to, to, 24, n); }
XF_FUNCTION void xf_v_wrap_i16(u32 to, u32 a, i32 n) { xf_vs_shl_i32(to, a, 16, n), xf_vs_shr_i32(to, to, 16, n); }

// Each line is one repeat, of which a call has at most 255.
template <i32 extreme>  // The minimum for -1, the sum for 0 and the maximum for 1.
XF_FUNCTION void xf_fold(u32 to, u32 a, i32 pitch, i32 lines, i32 lanes) {
  for (i32 n; lines > 0; lines -= n, to += n * 4, a += n * pitch) {
    n = lines < 248 ? lines : 248;
    const LocalTensor<f32> results = xf_at<f32>(to, n), values = xf_at<f32>(a, (n - 1) * pitch / 4 + lanes);
    if constexpr (extreme < 0) WholeReduceMin(results, values, lanes, n, 1, 1, pitch / 32, ReduceOrder::ORDER_ONLY_VALUE);
    if constexpr (extreme == 0) WholeReduceSum(results, values, lanes, n, 1, 1, pitch / 32);
    if constexpr (extreme > 0) WholeReduceMax(results, values, lanes, n, 1, 1, pitch / 32, ReduceOrder::ORDER_ONLY_VALUE);
  }
  xf_next();
}
XF_FUNCTION void xf_v_fold_add_f32(u32 to, u32 a, i32 pitch, i32 h, i32 w) { xf_fold<0>(to, a, pitch, h, w); }
XF_FUNCTION void xf_v_fold_min_f32(u32 to, u32 a, i32 pitch, i32 h, i32 w) { xf_fold<-1>(to, a, pitch, h, w); }
XF_FUNCTION void xf_v_fold_max_f32(u32 to, u32 a, i32 pitch, i32 h, i32 w) { xf_fold<1>(to, a, pitch, h, w); }
)library"
