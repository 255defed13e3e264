#include "schedule/contraction/multiply.h"

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::cpu {

Multiply ChooseMultiply(const Target& target, DType a, DType b, bool dot_form) {
  using enum DType;
  using enum Multiply::Kind;
  const DType sum = DotType(a, b).value();
  if (a == kBF16 && target.has_bf16_dot && !dot_form) return {kBf16Pairs, 2, a, b, sum};
  if (sum == kI32 && target.isa == Target::Isa::kNeon) {
    if (a == b ? target.has_dotprod : target.has_i8mm) return {kBytes, 4, a, b, sum};
    if (target.has_dotprod && !dot_form) return {kBytes, 4, a, a, sum, /*biased=*/true};
  }
  if (sum != kI32 || target.isa == Target::Isa::kNeon) {
    return {.a = sum, .b = sum, .sum = sum, .temporaries = !target.has_fma()};
  }
  if (!target.has_vnni || dot_form || (a == kU8 && b == kU8)) {
    return {kI16Pairs, 2, kI16, kI16, sum, /*biased=*/false, /*fold=*/1, !target.has_vnni};
  }
  return {kBytes, 4, a, a == kI8 ? kU8 : kI8, sum, /*biased=*/a == b};
}

}  // namespace crossfuse::cpu
