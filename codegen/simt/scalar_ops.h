// The scalar types and ops as C expressions, with no undefined behaviour.
#pragma once

#include <string>
#include <vector>

#include "crossfuse/codegen/simt/dialect.h"
#include "crossfuse/device_api/op.h"

namespace crossfuse::simt {

// The type in a register, and in memory. The 16-bit floats are kept as their bits.
absl::string_view TypeName(DType dtype);
absl::string_view MemoryTypeName(DType dtype);
// The unsigned type that ToBits gives: u64 or u32.
absl::string_view BitsTypeName(DType dtype);

std::string Constant(const Literal& literal);
// The value's bytes, extended with zeros; and the value in the low bytes of `bits`.
std::string ToBits(DType dtype, const std::string& value);
std::string FromBits(DType dtype, const std::string& bits);

// `operands` are names, and `dtype` is the type of the last. Faults are the caller's to flag.
std::string Apply(const Dialect& dialect, Op op, DType dtype, DType result,
                  const std::vector<std::string>& operands);

// Sum, prod, min or max of two values. The 16-bit floats go through f32.
std::string Combine(const Dialect& dialect, Combiner combiner, DType dtype, const std::string& a,
                    const std::string& b);

}  // namespace crossfuse::simt
