// Rewrites the dots in which a tile would find nothing to reuse, so that the ordinary schedules
// take them. A depthwise convolution becomes a map, and its weight's gradient a row stage:
//
//   y[p, c] = dot[r](x[p + r, c], w[r, c])   =>   y[p, c] = fma(x[p + 1, c], w[1, c], x[p, c] w[0,
//   c]) g[r, c] = dot[p](x[p + r, c], e[p, c])   =>   g[r, c] = sum over p of x[p + r, c] e[p, c]
#pragma once

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::simt {

// Any other section comes back as it is. The choice depends on nothing but the section.
Section WithoutThinDots(Section section);

}  // namespace crossfuse::simt
