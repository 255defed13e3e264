// The two 16-bit floating-point formats. The conversions from and to float have no branches, so
// that loops over them vectorize.

#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace crossfuse::simulator {

inline constexpr uint16_t kHalfNan = 0x7fff;

struct Half {
  static constexpr int kFractionBits = 10, kMinExponent = -14;
  static constexpr uint16_t kInfinity = 0x7c00;

  static float Widen(uint16_t h) {
    const uint32_t magnitude = (h & 0x7fffu) << 13;
    const uint32_t finite = magnitude + (112 << 23);
    const uint32_t small = std::bit_cast<uint32_t>(static_cast<float>(h & 0x3ff) * 0x1p-24f);
    const uint32_t bits = magnitude >= 0x0f800000   ? magnitude | 0x7f800000
                          : magnitude >= 0x00800000 ? finite
                                                    : small;
    return std::bit_cast<float>(bits | (h & 0x8000u) << 16);
  }

  static uint16_t Nearest(float f) {
    const uint32_t bits = std::bit_cast<uint32_t>(f), magnitude = bits & 0x7fffffff;
    // Floats just above one half are 2^-24 apart, as subnormal halves are.
    const uint32_t small = std::bit_cast<uint32_t>(std::fabs(f) + 0.5f) - 0x3f000000;
    const uint32_t normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const uint32_t h = magnitude < (113 << 23) ? small : std::min<uint32_t>(normal, kInfinity);
    return f != f ? kHalfNan : h | ((bits >> 16) & 0x8000);
  }
};

struct Bfloat {
  static constexpr int kFractionBits = 7, kMinExponent = -126;
  static constexpr uint16_t kInfinity = 0x7f80;

  static float Widen(uint16_t h) { return std::bit_cast<float>(uint32_t{h} << 16); }

  static uint16_t Nearest(float f) {
    const uint32_t bits = std::bit_cast<uint32_t>(f);
    return f != f ? kHalfNan : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
};

// Rounds once, in the host's current direction.
template <typename Format>
uint16_t RoundToHalf(double x) {
  if (x != x) return kHalfNan;
  const uint16_t sign = std::signbit(x) ? 0x8000 : 0;
  if (std::isinf(x)) return sign | Format::kInfinity;
  const int exponent = std::max(x == 0 ? INT32_MIN : std::ilogb(x), Format::kMinExponent);
  const int steps = std::fabs(std::nearbyint(std::ldexp(x, Format::kFractionBits - exponent)));
  const int bits = ((exponent - Format::kMinExponent) << Format::kFractionBits) + steps;
  if (bits < Format::kInfinity) return sign | bits;
  const bool rounds_outward = std::nearbyint(std::copysign(0.75, x)) != 0;
  return sign | (rounds_outward ? Format::kInfinity : Format::kInfinity - 1);
}

// a + b, with its last bit set if it is inexact, so that rounding it again to a narrower format
// gives what rounding the exact sum would.
inline double SumToOdd(double a, double b) {
  const double sum = a + b, b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);
  if (!std::isfinite(sum) || error == 0 || (std::bit_cast<uint64_t>(sum) & 1)) return sum;
  return std::nextafter(sum, error * INFINITY);
}

}  // namespace crossfuse::simulator
