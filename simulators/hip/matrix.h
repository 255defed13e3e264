// The matrix instructions, by the formulas of AMD's Matrix Instruction Calculator.
#pragma once

#include <span>

namespace crossfuse::hipsim {

// The prelude has the same numbers and members.
enum class Family { kCdna2, kCdna3, kRdna3, kRdna4 };
enum class Element { kF16, kBF16, kF32, kXF32, kF64, kI8, kU8 };

// One lane's part in D += A B, where D is 16 by 16.
struct MatrixCall {
  Family family;
  Element a_type, b_type;
  int k;
  int modifiers;  // Not 0 if the call asks to broadcast, swizzle or saturate.
  const void *a, *b;
  void* d;
};

// Throws a Fault if the calls are not those of a whole wave, or break a rule.
void Multiply(std::span<const MatrixCall* const> lanes);

}  // namespace crossfuse::hipsim
