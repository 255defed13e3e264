// MFMA and WMMA. The layouts are those that AMD's Matrix Instruction Calculator prints
// (github.com/ROCm/amd_matrix_instruction_calculator).
//
// In all of these instructions a lane has one column of D. So a is their B and b is their A, and a
// lane has one row of the sums, as it has one of a. Attention's weights then need not move.
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "crossfuse/device_api/kernel.h"
#include "dialect.h"

namespace crossfuse::hip {
namespace {

using absl::StrCat;
using simt::Distribution;
using simt::MatrixUnit;
using enum DType;

// Lane 16g + i has row i. The lists hold the columns that the bits of g stand for, and those of an
// element's number.
Distribution Rows(const std::vector<int>& groups, const std::vector<int>& elements) {
  Distribution d = {.threads = {{1, 0}, {2, 0}, {4, 0}, {8, 0}}};
  for (int columns : groups) d.threads.push_back({0, columns});
  for (int columns : elements) d.elements.push_back({0, columns});
  return d;
}

std::string VectorOf(absl::string_view element, int count) {
  return count == 1 ? std::string(element)
                    : StrCat(element, " __attribute__((ext_vector_type(", count, ")))");
}

// `call` has the name of a built-in function, and its arguments in terms of A, B and D.
MatrixUnit Unit(DType a, DType b, int k, const Distribution& operands, const Distribution& sums,
                absl::string_view operand_type, absl::string_view call) {
  MatrixUnit unit = {
      StrCat("mma_", Name(a), "_", Name(b), "_k", k), a, b, 16, 16, k, operands, operands, sums};
  const bool packed = ByteSize(a) < 4;
  const int count = 1 << operands.elements.size();
  const DType sum_type = DotType(a, b).value_or(a);
  unit.instruction = StrCat(
      "do { typedef ", packed ? VectorOf("u32", count * ByteSize(a) / 4) : VectorOf(Name(a), count),
      " Words; typedef ", operand_type, " Operand; typedef ",
      VectorOf(Name(sum_type), 1 << sums.elements.size()), " Sums; const Words x = {",
      simt::ListRegisters('b', operands, b), "}, y = {", simt::ListRegisters('a', operands, a),
      "}; const Operand A = __builtin_bit_cast(Operand, x), B = __builtin_bit_cast(Operand, y); ",
      "Sums D = {", simt::ListRegisters('c', sums, sum_type), "}; D = __builtin_amdgcn_", call,
      "; ", simt::AssignSums(sums, "D[$i]"), "} while (0)");
  return unit;
}

// Each quarter of a wave has a quarter of the terms.
MatrixUnit Mfma(DType dtype, int k, absl::string_view operand_type, absl::string_view name) {
  std::vector<int> own;
  for (int terms = 1; terms < k / 4; terms *= 2) own.push_back(terms);
  MatrixUnit unit = Unit(dtype, dtype, k, Rows({k / 4, k / 2}, own),
                         dtype == kF64 ? Rows({1, 2}, {4, 8}) : Rows({4, 8}, {1, 2}), operand_type,
                         StrCat("mfma_", name, "(A, B, D, 0, 0, 0)"));
  unit.tf32 = absl::EndsWith(name, "xf32");
  return unit;
}

std::vector<MatrixUnit> Cdna(int generation) {
  std::vector<MatrixUnit> units = {Mfma(kBF16, 16, VectorOf("i16", 4), "f32_16x16x16bf16_1k"),
                                   Mfma(kF64, 4, "f64", "f64_16x16x4f64"),
                                   generation == 2 ? Mfma(kI8, 16, "i32", "i32_16x16x16i8")
                                                   : Mfma(kI8, 32, "long", "i32_16x16x32_i8")};
  // That of CDNA 2 flushes subnormal numbers, which a product of f16 must not. It uses f32's.
  if (generation > 2) units.push_back(Mfma(kF16, 16, VectorOf("_Float16", 4), "f32_16x16x16f16"));
  if (generation == 3) units.push_back(Mfma(kF32, 8, VectorOf("f32", 2), "f32_16x16x8_xf32"));
  units.push_back(Mfma(kF32, 4, "f32", "f32_16x16x4f32"));
  return units;
}

// In RDNA 3 both halves of a wave have the same operands. In RDNA 4 they take turns at four 16-bit
// terms. To give each eight neighbours instead renumbers the terms of a and of b alike.
std::vector<MatrixUnit> Rdna(int generation) {
  const bool repeats = generation == 3;
  const Distribution operands = repeats ? Rows({0}, {1, 2, 4, 8}) : Rows({8}, {1, 2, 4});
  const Distribution sums = repeats ? Rows({1}, {2, 4, 8}) : Rows({8}, {1, 2, 4});
  const int count = repeats ? 16 : 8;
  const absl::string_view suffix = repeats ? "_w32" : "_w32_gfx12";
  // Left alone, the compiler reads so many of RDNA 3's wide operands ahead that it spills. The mask
  // lets arithmetic and accesses of global memory pass an instruction, and holds back those of LDS.
  const absl::string_view order = repeats ? "; __builtin_amdgcn_sched_barrier(0x76)" : "";
  std::vector<MatrixUnit> units;
  for (const auto& [dtype, element] : {std::pair(kF16, "_Float16"), {kBF16, "i16"}}) {
    units.push_back(Unit(dtype, dtype, 16, operands, sums, VectorOf(element, count),
                         StrCat("wmma_f32_16x16x16_", Name(dtype), suffix, "(A, B, D)", order)));
  }
  for (DType a : {kI8, kU8}) {
    for (DType b : {kI8, kU8}) {
      units.push_back(Unit(a, b, 16, operands, sums, VectorOf("i32", count / 4),
                           StrCat("wmma_i32_16x16x16_iu8", suffix, "(", b == kI8 ? "true" : "false",
                                  ", A, ", a == kI8 ? "true" : "false", ", B, D, false)")));
    }
  }
  return units;
}

}  // namespace

absl::Span<const MatrixUnit> MatrixUnits(absl::string_view architecture) {
  // By the start of the architecture's name.
  static const auto* const families = new std::vector{
      std::pair("gfx90a", Cdna(2)), std::pair("gfx94", Cdna(3)),  std::pair("gfx950", Cdna(4)),
      std::pair("gfx110", Rdna(3)), std::pair("gfx115", Rdna(3)), std::pair("gfx120", Rdna(4))};
  for (const auto& [prefix, units] : *families) {
    if (absl::StartsWith(architecture, prefix)) return units;
  }
  return {};
}

}  // namespace crossfuse::hip
