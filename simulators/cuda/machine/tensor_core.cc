#include "machine/tensor_core.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace crossfuse::cudasim {
namespace {

constexpr int kFractionBits = 23, kBias = 127, kLeastExponent = 1 - kBias;
constexpr int kAlignedFractionBits = 25;
// Terms are never aligned to a lower exponent than this.
constexpr int kLeastAlignment = -133;
constexpr uint32_t kSign = 0x80000000, kInfinity = 0x7f800000, kNan = 0x7fffffff;

uint64_t ShiftRight(uint64_t bits, int count) {
  return count < 0 ? bits << -count : bits >> std::min(count, 63);
}

// The bits of sum * 2^scale, rounded toward zero, except that too much gives an infinity.
uint32_t Truncate(int64_t sum, int scale) {
  if (sum == 0) return 0;
  const uint32_t sign = sum < 0 ? kSign : 0;
  const uint64_t magnitude = std::abs(sum);
  const int top = static_cast<int>(std::bit_width(magnitude)) - 1;
  const int exponent = std::max(top + scale, kLeastExponent);
  if (exponent > kBias) return sign | kInfinity;
  const uint32_t significand = ShiftRight(magnitude, exponent - kFractionBits - scale);
  return sign | (((exponent - kLeastExponent) << kFractionBits) + significand);
}

uint32_t NotFiniteDot(std::span<const Unpacked> a, std::span<const Unpacked> b, double sum) {
  for (size_t k = 0; k < a.size(); ++k) sum += double{a[k].value} * b[k].value;
  return std::isnan(sum) ? kNan : sum < 0 ? kSign | kInfinity : kInfinity;
}

}  // namespace

Unpacked::Unpacked(float value, int least_exponent) : value(value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value) & ~kSign;
  const int own = std::max(static_cast<int>(bits >> kFractionBits) - kBias, kLeastExponent);
  exponent = bits >= kInfinity ? kNotFinite : std::max(own, least_exponent);
  significand = static_cast<int32_t>(ShiftRight(bits - ((own - kLeastExponent) << kFractionBits),
                                                std::max(least_exponent - own, 0)));
}

uint32_t FusedDot(std::span<const Unpacked> a, std::span<const Unpacked> b, float c) {
  const Unpacked addend(c, kLeastExponent);
  int largest = c == 0 ? kLeastAlignment : addend.exponent;
  for (size_t k = 0; k < a.size(); ++k) {
    const int exponent = a[k].exponent + b[k].exponent;
    const bool is_zero = a[k].significand == 0 || b[k].significand == 0;
    if (!is_zero || exponent > Unpacked::kNotFinite / 2) largest = std::max(largest, exponent);
  }
  if (largest > Unpacked::kNotFinite / 2) return NotFiniteDot(a, b, c);

  const int scale = largest - kAlignedFractionBits;
  const auto aligned = [&](bool negative, uint64_t magnitude, int own_scale) {
    const int64_t bits = magnitude == 0 ? 0 : ShiftRight(magnitude, scale - own_scale);
    return negative ? -bits : bits;
  };
  int64_t sum = aligned(c < 0, addend.significand, addend.exponent - kFractionBits);
  for (size_t k = 0; k < a.size(); ++k) {
    sum += aligned((a[k].value < 0) != (b[k].value < 0),
                   static_cast<uint64_t>(a[k].significand) * b[k].significand,
                   a[k].exponent + b[k].exponent - 2 * kFractionBits);
  }
  return Truncate(sum, scale);
}

}  // namespace crossfuse::cudasim
