// The outer form of a product. A register tile of 2 rows by 2 vectors is:
//
//   for k in the block:
//     b0, b1 = b[k, 0:16], b[k, 16:32]
//     x = broadcast a[0, k];  s00 += x*b0;  s01 += x*b1
//     x = broadcast a[1, k];  s10 += x*b0;  s11 += x*b1
//   sums[0:2, 0:32] (+)= s
#pragma once

#include <string>

#include "emit/ir.h"
#include "schedule/contraction/decompose.h"

namespace crossfuse::cpu {

// Adds a MicrokernelFunction, which covers its Block with such tiles.
void EmitMicrokernel(Ir& ir, const Microkernel& microkernel, const std::string& name);

}  // namespace crossfuse::cpu
