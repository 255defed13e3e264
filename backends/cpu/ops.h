// The scalar operations of op.h, on scalars or vectors.
#pragma once

#include <vector>

#include "crossfuse/device_api/kernel.h"
#include "ir.h"

namespace crossfuse::cpu {

// For each instruction, whether any NaN that it gives has 16 zero bits at its low end, as those
// that come from bf16 data or that the processor makes up do. Rounding such a value to bf16 needs
// no test for NaN.
std::vector<bool> FindShortNans(const Section& section, const Target& target);

// `from` is the type of the last operand and `to` the result's. Scalars are repeated to match
// vectors. Faults are the caller's to flag.
Value* EmitOp(Ir& ir, Op op, DType from, DType to, std::vector<Value*> operands,
              bool short_nans = false);

// Sum, prod, min or max. The result is ready sooner after `total` than after `x`.
Value* EmitCombine(Ir& ir, Combiner combiner, DType dtype, Value* total, Value* x);

}  // namespace crossfuse::cpu
