// The functions of cl_intel_subgroup_matrix_multiply_accumulate with eight rows, as OpenCL C.
#pragma once

namespace crossfuse::zesim {

// LANES is the GPU's narrowest sub-group, and only the functions for that width exist. A result is
// spoiled unless the whole sub-group makes the call.
inline constexpr char kXmxSource[] = R"(
#if LANES == 8
#define ROWS(u) u##int8
#define SHARE(a, lane) intel_sub_group_shuffle(as_uint8(a), lane)
#else
#define ROWS(u) u##short8
#define SHARE(a, lane) convert_uint8(as_ushort8(intel_sub_group_shuffle(as_uint4(a), lane)))
#endif

#define HALVES(x) select(as_float8(((x) & 0x7fff) << 13) * 0x1p112f, \
                         as_float8((x) << 13 | 0x70000000), ((x) & 0x7c00) == 0x7c00)
#define FROM_f16(x) as_float8(as_uint8(HALVES((x) & 0x7fff)) | ((x) & 0x8000) << 16)
#define FROM_bf16(x) as_float8((x) << 16)
#define FROM_i8(x) (as_int8((x) << 24) >> 24)
#define FROM_u8(x) as_int8((x) & 255)

// Lane j has all of b's column j, and its share of the terms of each of a's rows.
#define PRODUCT(first, second, K, Rows, Column, Sums, spoiled)                               \
  Sums __attribute__((overloadable))                                                         \
  intel_sub_group_##first##_##second##_matrix_mad_k##K(Rows a, Column b, Sums sums) {        \
    const uint bits = 256 / K, own = K / LANES;                                              \
    uint8 column = as_uint8(b);                                                              \
    _Pragma("unroll 1") for (uint k = 0; k < K; ++k) {                                       \
      const uint8 rows = SHARE(a, k / own) >> k % own * bits;                                \
      sums += FROM_##first(rows) * FROM_##second((uint8)(column.s0 >> k * bits % 32));       \
      if ((k + 1) * bits % 32 == 0) column = column.s12345670;                               \
    }                                                                                        \
    return sub_group_reduce_add(1) == LANES ? sums : (Sums)(spoiled);                        \
  }

PRODUCT(f16, f16, 16, ROWS(), int8, float8, NAN)
PRODUCT(bf16, bf16, 16, ROWS(), int8, float8, NAN)
PRODUCT(i8, i8, 32, ROWS(), int8, int8, INT_MIN)
PRODUCT(i8, u8, 32, ROWS(), uint8, int8, INT_MIN)
PRODUCT(u8, i8, 32, ROWS(u), int8, int8, INT_MIN)
PRODUCT(u8, u8, 32, ROWS(u), uint8, int8, INT_MIN)
)";

}  // namespace crossfuse::zesim
