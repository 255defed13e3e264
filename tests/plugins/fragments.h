// Holds a plugin's table of a matrix unit to the simulator's instruction, which follows the
// vendor's formulas. Operands are dealt out to the lanes as the table says, and the sums are
// gathered so.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <functional>
#include <random>

#include "absl/strings/str_cat.h"
#include "crossfuse/codegen/simt/matrix_unit.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse::test {

inline DType SumType(const simt::MatrixUnit& unit) {
  return DotType(unit.a_type, unit.b_type).value();
}

// What follows a kernel's name. It needs the types u32, i32, f32 and f64, GLOBAL and LANE.
inline std::string KernelOf(const simt::MatrixUnit& unit) {
  std::string parameters, loads, stores;
  for (const auto& [name, d, dtype] : {std::tuple("a", &unit.a, unit.a_type),
                                       {"b", &unit.b, unit.b_type},
                                       {"c", &unit.sums, SumType(unit)}}) {
    const std::string type(ByteSize(dtype) < 4 ? "u32" : Name(dtype));
    const int count = (ByteSize(dtype) << d->elements.size()) / std::max(ByteSize(dtype), 4);
    absl::StrAppend(&parameters, parameters.empty() ? "" : ", ", "GLOBAL ", type, "* all_", name);
    stores.clear();
    for (int i = 0; i < count; ++i) {
      const std::string place = absl::StrCat("all_", name, "[LANE * ", count, " + ", i, "]");
      absl::StrAppend(&loads, type, " ", name, i, " = ", place, ";\n");
      absl::StrAppend(&stores, place, " = ", name, i, ";\n");
    }
  }
  return absl::StrCat("(", parameters, ") {\n", loads, unit.instruction, ";\n", stores, "}\n");
}

// Runs that kernel in one subgroup, on the bytes of a, b and the sums.
using RunUnit = std::function<void(std::string& a, std::string& b, std::string& sums)>;

inline std::string Deal(const std::vector<int>& matrix, int columns, const simt::Distribution& d,
                        DType dtype) {
  std::vector<simt::Offset> bits = d.elements;
  bits.insert(bits.end(), d.threads.begin(), d.threads.end());
  std::string bytes;
  for (int slot = 0; slot < 1 << bits.size(); ++slot) {
    simt::Offset at;
    for (size_t bit = 0; bit < bits.size(); ++bit) {
      if (slot >> bit & 1) at = at + bits[bit];
    }
    const Literal x = Literal::FromInt(dtype, matrix.at(at.row * columns + at.column));
    bytes.append(reinterpret_cast<const char*>(&x.bits), ByteSize(dtype));
  }
  return bytes;
}

inline bool Multiplies(const simt::MatrixUnit& unit, const RunUnit& run) {
  std::minstd_rand random(1);
  const auto fill = [&](int count, DType dtype) {
    std::vector<int> matrix(count);
    for (int& x : matrix) x = static_cast<int>(random() % 256) - (dtype == DType::kU8 ? 0 : 128);
    return matrix;
  };
  const std::vector<int> a = fill(unit.m * unit.k, unit.a_type);
  const std::vector<int> b = fill(unit.n * unit.k, unit.b_type);
  std::vector<int> sums = fill(unit.m * unit.n, SumType(unit));
  std::string all_a = Deal(a, unit.k, unit.a, unit.a_type);
  std::string all_b = Deal(b, unit.k, unit.b, unit.b_type);
  std::string all_sums = Deal(sums, unit.n, unit.sums, SumType(unit));
  run(all_a, all_b, all_sums);
  for (int i = 0; i < unit.m * unit.n; ++i) {
    for (int k = 0; k < unit.k; ++k)
      sums[i] += a[i / unit.n * unit.k + k] * b[i % unit.n * unit.k + k];
  }
  return all_sums == Deal(sums, unit.n, unit.sums, SumType(unit));
}

// The unit must multiply, and no longer do so if two bits of a lane's or an element's number change
// places in one table. The simulators' own tests show that lanes which must repeat others do.
inline void CheckTables(const simt::MatrixUnit& unit, const RunUnit& run) {
  using simt::Distribution, simt::MatrixUnit, simt::Offset;
  ASSERT_TRUE(Multiplies(unit, run)) << unit.name;
  for (const auto table : {&MatrixUnit::a, &MatrixUnit::b, &MatrixUnit::sums}) {
    for (const auto list : {&Distribution::threads, &Distribution::elements}) {
      for (size_t i = 0; i < (unit.*table.*list).size(); ++i) {
        for (size_t j = 0; j < i; ++j) {
          MatrixUnit wrong = unit;
          std::vector<Offset>& bits = wrong.*table.*list;
          if (bits[i] == Offset{}) continue;
          std::swap(bits[i], bits[j]);
          EXPECT_FALSE(Multiplies(wrong, run)) << unit.name << ", bits " << j << " and " << i;
        }
      }
    }
  }
}

}  // namespace crossfuse::test
