// Transcendental functions: inline for the common f32 ones, else calls of SLEEF or the C library.
#pragma once

#include "crossfuse/device_api/op.h"
#include "ir.h"

namespace crossfuse::cpu {

// Whether the op is emitted without a call. Such code returns a NaN operand's own payload.
bool HasInlineMath(const Target& target, Op op, DType dtype);

// The operands are f32 or f64, and all scalars or all vectors of one length.
Value* EmitMath(Ir& ir, Op op, llvm::ArrayRef<Value*> operands);

}  // namespace crossfuse::cpu
