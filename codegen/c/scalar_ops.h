// The ops of op.h as values of the C IR, with no undefined behaviour.
#pragma once

#include "c/ir.h"

namespace crossfuse::c {

Value Constant(const Literal& literal);

// The element's bytes, extended with zeros; and the element in the low bytes of `bits`.
Value ToBits(DType dtype, const Value& element);
Value FromBits(DType dtype, const Value& bits);

// `dtype` is the type of the last operand. An operand may be used twice, so give it a name first.
// Faults are the caller's to flag.
Value Apply(Op op, DType dtype, DType result, absl::Span<const Value> operands);

// Sum, prod, min or max of two elements. The 16-bit floats go through f32.
Value Combine(Combiner combiner, DType dtype, const Value& a, const Value& b);

}  // namespace crossfuse::c
