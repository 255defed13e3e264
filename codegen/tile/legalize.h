// Rewrites a section into the few ops and combiners that a vector unit has, so that the emitter
// need not know the others, and less falls to the scalar unit. For example:
//
//   top, at = argmax of x, i1     becomes     top = max of x
//                                             at = min of (x == top ? i1 as an i32 : INT32_MAX)
//
// Afterwards the only combiners are sum, prod, min and max, and each stage has one result
// instruction. rsqrt, tanh and erf of f32 are made of basic ops. Unless `wide_positions`, positions
// and the random bits that follow from them are computed in i32. Dead code is gone.
#pragma once

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::tile {

Section Legalize(const Section& section, bool wide_positions, bool fast);

}  // namespace crossfuse::tile
