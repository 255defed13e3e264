// Transcendental functions: inline for the common f32 ones, else calls of SLEEF or the C library.
#pragma once

#include "crossfuse/device_api/op.h"
#include "emit/facts.h"
#include "emit/ir.h"

namespace crossfuse::cpu {

// The operands are f32 or f64, and all scalars or all vectors of one length.
Value* EmitMath(Ir& ir, Op op, llvm::ArrayRef<Value*> operands, Facts facts);

}  // namespace crossfuse::cpu
