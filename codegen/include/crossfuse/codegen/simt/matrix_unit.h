// A GPU's matrix instructions, as data. The examples are of NVIDIA's mma.sync.m16n8k16.
#pragma once

#include <string>
#include <vector>

#include "crossfuse/device_api/dtype.h"

namespace crossfuse::simt {

struct Offset {
  int row = 0, column = 0;

  friend Offset operator+(Offset a, Offset b) { return {a.row + b.row, a.column + b.column}; }
  friend bool operator==(Offset, Offset) = default;
};

// Which thread holds which elements of a matrix. Each bit of a thread's number, and of an element's
// number within its thread, moves so far in the matrix. An offset is a power of two along one side,
// or else nothing, and then the threads that differ in that bit hold the same elements. The sums,
// where lane 4g + t holds (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1), are:
//
//   threads = {{0, 2}, {0, 4}, {1, 0}, {2, 0}, {4, 0}}     elements = {{0, 1}, {8, 0}}
struct Distribution {
  std::vector<Offset> threads, elements;  // From the lowest bit.

  friend bool operator==(const Distribution&, const Distribution&) = default;
};

// One instruction by which the lanes of a subgroup do sums[m, n] += a[m, k] b[n, k] together.
struct MatrixUnit {
  std::string name;  // Part of an identifier.
  // The sums have the type that DotType gives.
  DType a_type = DType::kF16, b_type = DType::kF16;
  int m = 0, n = 0, k = 0;
  Distribution a, b, sums;
  // A statement on one line, with no semicolon at its end, that updates the variables c0, c1...
  // from a0, a1... and b0, b1... An operand of under 32 bits comes packed into u32s, with its first
  // element in the low bits.
  std::string instruction;
  bool tf32 = false;  // It keeps only 11 significant bits of its f32 operands.
};

// For an instruction's text: "a0, a1, a2", and "c0 = d[0]; c1 = d[1]; " from the pattern "d[$i]".
std::string ListRegisters(char letter, const Distribution& distribution, DType dtype);
std::string AssignSums(const Distribution& sums, const std::string& pattern);

}  // namespace crossfuse::simt
