// The arithmetic of sm_90's tensor cores, which is not IEEE's.

#pragma once

#include <cstdint>
#include <span>

namespace crossfuse::cudasim {

// A float as the tensor core sees it: significand * 2^(exponent - 23). A subnormal is not
// normalized, so it has its format's least exponent and a significand below 2^23.
struct Unpacked {
  static constexpr int kNotFinite = 1 << 10;

  float value;
  int32_t significand;  // Without the sign.
  int exponent;

  Unpacked() = default;
  Unpacked(float value, int least_exponent);
};

// The bits of c + a[0] * b[0] + a[1] * b[1] + ..., for factors of up to 11 significant bits.
//
// The products are exact. All terms are then aligned to the largest exponent among them and cut off
// 25 bits after the point, added at once, and the sum is cut off to an f32. So 1 + 2^-24 + 2^-24 is
// exact, where a chain of additions gives 1, but 1 + 1.75 * 2^-24 gives 1, where one rounds up.
uint32_t FusedDot(std::span<const Unpacked> a, std::span<const Unpacked> b, float c);

}  // namespace crossfuse::cudasim
