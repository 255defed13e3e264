// The scalar operations of op.h, on scalars or vectors.
#pragma once

#include <vector>

#include "crossfuse/device_api/kernel.h"
#include "emit/facts.h"
#include "emit/ir.h"

namespace crossfuse::cpu {

// `from` and `facts` are those of the last operand, and `to` is the result's type. Scalars are
// repeated to match vectors. Faults are the caller's to flag.
Value* EmitOp(Ir& ir, Op op, DType from, DType to, std::vector<Value*> operands, Facts facts = {});

// Philox of a scalar seed at the positions `first + offsets[i]`, computing each block of four words
// once. `first` is a multiple of 4, and the offsets are a permutation of 8, 12, 16... from 0.
Value* EmitPhiloxRun(Ir& ir, Value* seed, Value* first, llvm::ArrayRef<int64_t> offsets);

// Sum, prod, min or max. The result is ready sooner after `total` than after `x`.
Value* EmitCombine(Ir& ir, Combiner combiner, DType dtype, Value* total, Value* x);

}  // namespace crossfuse::cpu
