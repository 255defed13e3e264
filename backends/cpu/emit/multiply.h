// The instructions of schedule/contraction/multiply.h.
#pragma once

#include "emit/ir.h"
#include "schedule/contraction/multiply.h"

namespace crossfuse::cpu {

// sums + a b. All three are registers of one size, and a and b hold their groups in any type.
Value* EmitMultiply(Ir& ir, const Multiply& multiply, Value* sums, Value* a, Value* b);

}  // namespace crossfuse::cpu
