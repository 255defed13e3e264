// The dot form of a product, for a section whose stages are dots over its inner axes that share
// their first operand. Two rows at a time, against two lines of b, it is:
//
//   for m in the first half of the tile, with m' in the second:
//     for k, 16 at a time:
//       a0, a1 = f32(w[m, k:+16]), f32(w[m', k:+16])
//       s00 += a0*b[0, k:+16];  s01 += a0*b[1, k:+16];  s10 += ...;  s11 += ...
//     sums[0:2, m], sums[0:2, m'] += fold(s)
#pragma once

#include "emit/frame.h"

namespace crossfuse::cpu {

void EmitDotRows(Frame& frame);

}  // namespace crossfuse::cpu
