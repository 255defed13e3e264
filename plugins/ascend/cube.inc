R"library(
// The tile scheduler's matrix functions for the 910B's cube core. Pipe MTE2 fills L1, MTE1 fills
// L0A and L0B, M multiplies into L0C, and FIX stores from there. A fractal has 512 bytes.

#define XF_MATRIX_KERNEL extern "C" __global__ __cube__

// Each side is an event, in both directions.
XF_FUNCTION void xf_acquire(i32 level, i32 side) {
  if (level == 0) WaitFlag<HardEvent::MTE1_MTE2>(side);
  if (level == 1) WaitFlag<HardEvent::M_MTE1>(side);
  if (level == 2) WaitFlag<HardEvent::FIX_M>(side);
}
XF_FUNCTION void xf_publish(i32 level, i32 side) {
  if (level == 0) SetFlag<HardEvent::MTE2_MTE1>(side), WaitFlag<HardEvent::MTE2_MTE1>(side);
  if (level == 1) SetFlag<HardEvent::MTE1_M>(side), WaitFlag<HardEvent::MTE1_M>(side);
  if (level == 2) SetFlag<HardEvent::M_FIX>(side), WaitFlag<HardEvent::M_FIX>(side);
}
XF_FUNCTION void xf_release(i32 level, i32 side) {
  if (level == 0) SetFlag<HardEvent::MTE1_MTE2>(side);
  if (level == 1) SetFlag<HardEvent::M_MTE1>(side);
  if (level == 2) SetFlag<HardEvent::FIX_M>(side);
}
XF_FUNCTION void xf_matrix_begin() {
  for (i32 i = 0; i < 6; ++i) xf_release(i / 2, i % 2);
}
XF_FUNCTION void xf_matrix_end() {
  for (i32 i = 0; i < 6; ++i) xf_acquire(i / 2, i % 2);
  PipeBarrier<PIPE_ALL>();
}

// One copy takes a stride of 1 to 65,535 elements.
template <typename T>
XF_FUNCTION void xf_stage(u32 to, i32 band, XF_GLOBAL u8* from, i64 stride, i32 lines, i32 lanes) {
  const i64 step = stride / (i64)sizeof(T);
  const i32 n = step < 1 || step > 65535 ? 1 : lines, block = 32 / sizeof(T);
  for (; lines > 0; lines -= n, to += n * 32, from += n * stride) {
    DataCopy(xf_at<T>(to, ((lanes - 1) / block * band + n) * block, TPosition::A1), xf_memory<T>(from),
             Nd2NzParams(1, n, lanes, 0, n == 1 ? lanes : step, band, 1, 0));
  }
}

template <typename T>
XF_FUNCTION LocalTensor<T> xf_operand(i32 operand, u32 address, i32 bytes) {
  return xf_at<T>(address, bytes / sizeof(T), operand == 0 ? TPosition::A2 : TPosition::B2);
}
template <typename T>
XF_FUNCTION void xf_load_fractals(i32 operand, u32 to, i32 to_step, u32 from, i32 from_step, i32 n, bool transpose) {
  LoadData(xf_operand<T>(operand, to, (n - 1) * to_step + 512),
           xf_at<T>(from, ((n - 1) * from_step + 512) / sizeof(T), TPosition::A1),
           LoadData2DParams(0, n, from_step / 512, 0, to_step / 512 - 1, transpose, 0));
}
template <typename T>
XF_FUNCTION void xf_feed(i32 operand, u32 to, i32 to_step, u32 from, i32 from_step, i32 n) {
  xf_load_fractals<T>(operand, to, to_step, from, from_step, n, false);
}
// Only with 16 bits is a square one fractal. Otherwise it is two.
template <typename T>
XF_FUNCTION void xf_feed_transposed(i32 operand, u32 to, i32 to_step, u32 from, i32 from_step, i32 n, i32 split) {
  if constexpr (sizeof(T) == 2) {
    xf_load_fractals<T>(operand, to, to_step, from, from_step, n, true);
  } else {
    LoadDataWithTranspose(xf_operand<T>(operand, to, (n - 1) * to_step + split + 512),
                          xf_at<T>(from, ((n - 1) * from_step + 1024) / sizeof(T), TPosition::A1),
                          LoadData2dTransposeParams(0, n, from_step / 1024, to_step / 512 - 1, split / 512 - 1));
  }
}

// With one row, the unit would read a as a plain vector. It orders its own sums only from ten
// fractals on.
template <typename T, typename Sum>
XF_FUNCTION void xf_mmad(u32 sums, u32 a, u32 b, i32 rows, i32 columns, i32 terms, bool first) {
  const i32 square = sizeof(T) == 1 ? 32 : 16, line = (terms + square - 1) / square * square * sizeof(T);
  const i32 m = (rows + 15) / 16 * 16, n = (columns + 15) / 16 * 16;
  MmadParams product(rows == 1 ? 16 : rows, columns, terms, 0, false, first);
  product.kDirectionAlign = sizeof(T) == 4;
  Mmad(xf_at<Sum>(sums, m * n, TPosition::CO1), xf_operand<T>(0, a, m * line), xf_operand<T>(1, b, n * line), product);
  if ((rows / 16) * (columns / 16) < 10) PipeBarrier<PIPE_M>();
}
XF_FUNCTION void xf_multiply_f16(u32 c, u32 a, u32 b, i32 m, i32 n, i32 k, bool first) { xf_mmad<half, f32>(c, a, b, m, n, k, first); }
XF_FUNCTION void xf_multiply_bf16(u32 c, u32 a, u32 b, i32 m, i32 n, i32 k, bool first) { xf_mmad<bfloat16_t, f32>(c, a, b, m, n, k, first); }
XF_FUNCTION void xf_multiply_f32(u32 c, u32 a, u32 b, i32 m, i32 n, i32 k, bool first) { xf_mmad<f32, f32>(c, a, b, m, n, k, first); }
XF_FUNCTION void xf_multiply_i8(u32 c, u32 a, u32 b, i32 m, i32 n, i32 k, bool first) { xf_mmad<i8, i32>(c, a, b, m, n, k, first); }

// One copy takes a stride that is positive and fits in 32 bits. A row of a fractal has 64 bytes.
template <typename Sum, typename T>
XF_FUNCTION void xf_fixpipe(u32 from, i32 down, i32 across, XF_GLOBAL u8* to, i64 stride, i32 rows, i32 columns, QuantMode_t cast) {
  const i64 step = stride / (i64)sizeof(T);
  const i32 n = step < 1 || step > 0xffffffff ? 1 : rows;
  for (i32 row = 0; row < rows; row += n, to += n * stride) {
    FixpipeParamsV220 copy(columns, n, across / 64, n == 1 ? columns : step, false);
    copy.quantPre = cast;
    Fixpipe(xf_memory<T>(to), xf_at<Sum>(from + row / 16 * down + row % 16 * 64, (columns - 1) / 16 * across / 4 + n * 16, TPosition::CO1), copy);
  }
}
XF_FUNCTION void xf_store_sums_f32_f32(u32 from, i32 down, i32 across, XF_GLOBAL u8* to, i64 stride, i32 m, i32 n) {
  xf_fixpipe<f32, f32>(from, down, across, to, stride, m, n, QuantMode_t::NoQuant);
}
XF_FUNCTION void xf_store_sums_f32_f16(u32 from, i32 down, i32 across, XF_GLOBAL u8* to, i64 stride, i32 m, i32 n) {
  xf_fixpipe<f32, half>(from, down, across, to, stride, m, n, QuantMode_t::F322F16);
}
XF_FUNCTION void xf_store_sums_f32_bf16(u32 from, i32 down, i32 across, XF_GLOBAL u8* to, i64 stride, i32 m, i32 n) {
  xf_fixpipe<f32, bfloat16_t>(from, down, across, to, stride, m, n, QuantMode_t::F322BF16);
}
XF_FUNCTION void xf_store_sums_i32_i32(u32 from, i32 down, i32 across, XF_GLOBAL u8* to, i64 stride, i32 m, i32 n) {
  xf_fixpipe<i32, i32>(from, down, across, to, stride, m, n, QuantMode_t::NoQuant);
}
)library"
