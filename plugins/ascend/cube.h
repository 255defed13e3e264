// The cube unit of the 910B and 910C. The figures are from Huawei's Ascend C manual, in
// github.com/cannmirror/asc-devkit under docs/zh/api/SIMD-API/基础API/矩阵计算（ISASI）:
//
//   the fractals Zz, Zn and Nz      矩阵计算分形介绍/关键分形格式详解.md
//   the types, and saturation       Mmad计算/Mmad.md
//   the sizes of L1, L0A and L0B    矩阵计算的搬入/L1-L0A-B内存结构介绍.md
//   the size of L0C                 矩阵计算的搬出/L0C-Buffer内存结构介绍.md
#pragma once

#include <algorithm>

#include "crossfuse/codegen/tile/matrix_unit.h"

namespace crossfuse::ascend {

// In Huawei's names the capital is the order of the fractals, and Z is row-major.
inline tile::MatrixUnit CubeUnit(DType operands) {
  using enum tile::Order;
  const int terms = 32 / ByteSize(operands);
  return {.operands = operands,
          .a = {16, terms, kRowMajor, kRowMajor},     // Zz
          .b = {terms, 16, kRowMajor, kColumnMajor},  // Zn
          .sums = {16, 16, kColumnMajor, kRowMajor},  // Nz
          .most_terms = IsFloat(operands) ? INT64_MAX : INT32_MAX / (128 * 128)};
}

// There is one for every two vector cores. The end of L1 is left to the vendor's own code.
inline tile::MatrixCores CubeCores(int vector_cores) {
  return {.count = std::max(vector_cores / 2, 1),
          .staging_bytes = 511 * 1024,
          .operand_bytes = 64 * 1024,
          .sum_bytes = 128 * 1024,
          .units = {CubeUnit(DType::kF16), CubeUnit(DType::kBF16), CubeUnit(DType::kF32),
                    CubeUnit(DType::kI8)}};
}

}  // namespace crossfuse::ascend
