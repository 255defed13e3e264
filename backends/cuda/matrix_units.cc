// mma.sync, as in "Matrix multiply-accumulate operation using mma instruction" of the PTX manual.
#include <vector>

#include "absl/strings/str_cat.h"
#include "dialect.h"

namespace crossfuse::cuda {
namespace {

using enum DType;

// Lane 4g + t has word t of rows g and g + 8, in each half of the terms. b has only row g.
simt::MatrixUnit Unit(DType a, DType b, absl::string_view types) {
  simt::MatrixUnit unit = {absl::StrCat("mma_", Name(a), "_", Name(b)), a, b, 16, 8};
  unit.k = 32 / ByteSize(a);
  unit.tf32 = a == kF32;
  // clang-format off
  unit.sums = {{{0, 2}, {0, 4}, {1, 0}, {2, 0}, {4, 0}}, {{0, 1}, {8, 0}}};
  if (unit.k == 8) {
    unit.a = {{{0, 1}, {0, 2}, {1, 0}, {2, 0}, {4, 0}}, {{8, 0}, {0, 4}}};
    unit.b = {{{0, 1}, {0, 2}, {1, 0}, {2, 0}, {4, 0}}, {{0, 4}}};
  } else if (unit.k == 16) {
    unit.a = {{{0, 2}, {0, 4}, {1, 0}, {2, 0}, {4, 0}}, {{0, 1}, {8, 0}, {0, 8}}};
    unit.b = {{{0, 2}, {0, 4}, {1, 0}, {2, 0}, {4, 0}}, {{0, 1}, {0, 8}}};
  } else {
    unit.a = {{{0, 4}, {0, 8}, {1, 0}, {2, 0}, {4, 0}}, {{0, 1}, {0, 2}, {8, 0}, {0, 16}}};
    unit.b = {{{0, 4}, {0, 8}, {1, 0}, {2, 0}, {4, 0}}, {{0, 1}, {0, 2}, {0, 16}}};
  }
  // clang-format on
  absl::StrAppend(&unit.instruction, R"(asm volatile("mma.sync.aligned.m16n8k)", unit.k,
                  ".row.col.", types,
                  R"( {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};")");
  for (int i = 0; i < 4; ++i) {
    absl::StrAppend(&unit.instruction, i == 0 ? " : " : ", ", IsFloat(a) ? "\"+f\"" : "\"+r\"",
                    "(c", i, ")");
  }
  for (const absl::string_view name : {"a0", "a1", "a2", "a3", "b0", "b1"}) {
    absl::StrAppend(&unit.instruction, name == "a0" ? " : " : ", ", "\"r\"(",
                    a == kF32 ? absl::StrCat("__float_as_uint(", name, ")") : name, ")");
  }
  unit.instruction += ")";
  return unit;
}

}  // namespace

absl::Span<const simt::MatrixUnit> MatrixUnits(int architecture) {
  static const auto* const units = new std::vector{
      Unit(kF16, kF16, "f32.f16.f16.f32"),   Unit(kBF16, kBF16, "f32.bf16.bf16.f32"),
      Unit(kF32, kF32, "f32.tf32.tf32.f32"), Unit(kI8, kI8, "s32.s8.s8.s32"),
      Unit(kI8, kU8, "s32.s8.u8.s32"),       Unit(kU8, kI8, "s32.u8.s8.s32"),
      Unit(kU8, kU8, "s32.u8.u8.s32"),
  };
  if (architecture < 80) return {};
  return *units;
}

}  // namespace crossfuse::cuda
