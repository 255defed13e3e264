// In the extension's functions a lane has one column of their second matrix and of the result. So a
// is that matrix and b is their first, and a lane has one row of the sums, as it has one of a.
// Attention's weights then need not move.
#include "matrix_units.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace crossfuse::level_zero {
namespace {

using absl::StrCat;
using simt::MatrixUnit;
using enum DType;

constexpr char kFunction[] = "_matrix_mad_k";

// Of each of b's eight rows, the lanes take neighbouring terms in turn.
MatrixUnit Unit(DType a, DType b, int lanes) {
  MatrixUnit unit = {StrCat("mma_", Name(a), "_", Name(b)), a, b, lanes, 8, 32 / ByteSize(a)};
  const int own = unit.k / lanes;
  for (int row = 1; row < lanes; row *= 2) unit.a.threads.push_back({row, 0});
  for (int term = 1; term < unit.k; term *= 2) {
    unit.a.elements.push_back({0, term});
    (term < own ? unit.b.elements : unit.b.threads).push_back({0, term});
  }
  unit.b.elements.insert(unit.b.elements.end(), {{1, 0}, {2, 0}, {4, 0}});
  unit.sums = {unit.a.threads, {{0, 1}, {0, 2}, {0, 4}}};

  const auto vector_of = [](DType dtype, const char* type) {
    return StrCat(dtype == kU8 ? "u" : "", type, 8);
  };
  const std::string rows = vector_of(b, lanes == 8 ? "int" : "short"), column = vector_of(a, "int");
  const std::string sums = IsFloat(a) ? "float8" : "int8";
  const std::string function = StrCat("intel_sub_group_", Name(b), "_", Name(a), kFunction, unit.k);
  // Not every ocloc declares the function.
  unit.instruction =
      StrCat("do { ", sums, " __attribute__((overloadable, convergent)) ", function, "(", rows,
             ", ", column, ", ", sums, "); const ", sums, " d = ", function, "(as_", rows, "((uint",
             64 / lanes, ")(", simt::ListRegisters('b', unit.b, b), ")), as_", column, "((uint8)(",
             simt::ListRegisters('a', unit.a, a), ")), (", sums, ")(",
             simt::ListRegisters('c', unit.sums, kF32), ")); ",
             simt::AssignSums(unit.sums, "d.s$i"), "} while (0)");
  return unit;
}

std::vector<MatrixUnit> AllUnits(int lanes) {
  return {Unit(kF16, kF16, lanes), Unit(kBF16, kBF16, lanes), Unit(kI8, kI8, lanes),
          Unit(kI8, kU8, lanes),   Unit(kU8, kI8, lanes),     Unit(kU8, kU8, lanes)};
}

}  // namespace

absl::Span<const MatrixUnit> MatrixUnits(int subgroup_width) {
  static const auto* const units = new std::vector{AllUnits(8), AllUnits(16)};
  if (subgroup_width > 16) return {};
  return (*units)[subgroup_width == 16];
}

bool UsesMatrixUnits(absl::string_view spirv) { return absl::StrContains(spirv, kFunction); }

}  // namespace crossfuse::level_zero
