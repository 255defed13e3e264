// A dot over a small window that makes few outputs from it, such as a depthwise convolution, has no
// matrix to multiply by. It is written out as a map instead. Each position of that map computes
// several neighbours, which share the loads of their overlapping windows and of the weights:
//
//   parallel x c, local s < 3                 parallel X c
//   y[x, c] = dot[s](a[x + s, c], w[s, c])    a0, a1, a2, a3 = a[2*X + 0, c], ... a[2*X + 3, c]
//                                             y[2*X, c]     = a0*w0 + a1*w1 + a2*w2
//                                             y[2*X + 1, c] = a1*w0 + a2*w1 + a3*w2
#pragma once

#include "crossfuse/device_api/kernel.h"
#include "schedule/target.h"

namespace crossfuse::cpu {

bool IsStencil(const Section& section);

// The map. Its body is in an order that needs few registers, if a step takes one of each value.
Section UnrollStencil(const Target& target, const Section& section);

}  // namespace crossfuse::cpu
