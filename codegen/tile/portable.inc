R"library(
// The scheduler's own device functions, in the form that dialect.h describes.

#define XF_RESTRICT
#define XF_NO_UNROLL
struct u32x4 { u32 x, y, z, w; };

XF_FUNCTION i64 xf_floor_div(i64 a, i64 b) { return b == 0 ? 0 : a >= 0 ? a / b : ~(~a / b); }
XF_FUNCTION i64 xf_floor_mod(i64 a, i64 b) { return a - xf_floor_div(a, b) * b; }
XF_FUNCTION u32 xf_mulhi_u32(u32 a, u32 b) { return (u32)((u64)a * b >> 32); }

// Narrows the lanes [first, end) to those where value + lane * slope >= 0.
XF_FUNCTION void xf_clip(i64& first, i64& end, i64 value, i64 slope) {
  if (slope > 0) first = xf_max_i64(first, -xf_floor_div(value, slope));
  if (slope < 0) end = xf_min_i64(end, xf_floor_div(value, -slope) + 1);
  if (slope == 0 && value < 0) end = 0;
}

// Writes l * line_step + w * lane_step for each lane w of each line l: one aligned block by the
// scalar unit, and the rest by doubling.
XF_FUNCTION void xf_ramp(u32 to, i32 lines, i32 pitch, i32 line_step, i32 lane_step, i32 block) {
  for (i32 lane = 0; lane < block; ++lane) xf_set<u32>(to, lane, lane * lane_step);
  xf_scalar_to_vector();
  for (i32 n = block; n < pitch; n *= 2) {
    xf_vs_add_i32(to + n * 4, to, n * lane_step, xf_min_i32(n, pitch - n));
  }
  for (i32 n = 1; n < lines; n *= 2) {
    xf_vs_add_i32(to + n * pitch * 4, to, n * line_step, xf_min_i32(n, lines - n) * pitch);
  }
}
)library"
