// Reads a section's dots as batched matrix products, sums[batch, m, n] = a[batch, m, k] b[batch, k,
// n]. Each role is any number of axes, which count as one in row-major order:
//
//   parallel i0 < 4, i1 < 128, i2 < 12, i3 < 64, local i4 < 768       m = (i0, i1), of 512
//   dot of x[i0, i1, i4] and w[i2, i3, i4] over i4               =>   n = (i2, i3), of 768
//                                                                     k = (i4)
#pragma once

#include <vector>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

// Vectors go along a shorter axis only for want of another.
inline constexpr int kShortestVector = 8;

struct ProductRoles {
  struct Dot {
    int stage = 0;
    int32_t a = 0, b = 0;
  };

  std::vector<int> batch, m, n;
  std::vector<Dot> dots;
};

// Whether every dot is a plain one that removes only local axes, and needs no stage's result.
bool DotsAreProducts(const Section& section);

// With `swap`, a is the second operand of the first dot.
ProductRoles ReadProducts(const Section& section, bool swap);

// The last of a dot's axes along which one of its loads has vectors, or -1.
int DenseTermAxis(const Section& section, const Stage& dot);

}  // namespace crossfuse
