// The dot form of a product whose a is contiguous along its lines, and not along k. Two vectors of
// lines at a time, against two lines of b, it is:
//
//   for m, 32 at a time:
//     for k in the tile:
//       a0, a1 = f32(w[k, m:+16]), f32(w[k, m+16:+16])
//       x = broadcast b[0, k];  s00 += x*a0;  s01 += x*a1
//       x = broadcast b[1, k];  s10 += x*a0;  s11 += x*a1
//     sums[0:2, m:+32] += s
#pragma once

#include "emit/frame.h"

namespace crossfuse::cpu {

void EmitDotAcross(Frame& frame);

}  // namespace crossfuse::cpu
