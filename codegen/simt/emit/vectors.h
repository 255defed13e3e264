// Work that the lanes of a vector share: their accesses, and a few ops.
#pragma once

#include "simt/emit/part.h"

namespace crossfuse::simt {

// `width` elements are packed into what one load or store moves: four f16 are a u32x2.
c::Type PackedType(DType dtype, int width);
// Takes the values from number `first` on.
Value Pack(DType dtype, const Lanes& values, int first, int width);
Value Unpack(DType dtype, int width, const Value& packed, int element);
// The place in memory of `width` packed elements that start at `pointer`.
inline Value PackedAt(const Value& pointer, DType dtype, int width) {
  return c::Load(c::Reinterpret(PackedType(dtype, width), pointer));
}
// Gives zeros where `condition` fails.
Value LoadIf(c::Code& code, const Value& condition, const Value& place);

// Each of these gives the bits that the scalar op would.

// From f32 to a 16-bit float. GPUs round two values at once, and leave them packed for a store.
Lanes NarrowInPairs(c::Code& code, DType dtype, const Lanes& values);
// From 8-bit integers to f32. A GPU converts integers at an eighth of the rate at which it adds.
Lanes WidenBytes(c::Code& code, DType dtype, const Lanes& bytes);
// f32 division by one divisor, as in a softmax or a quantization.
Lanes DivideAllBy(c::Code& code, const Numerics& numerics, const Lanes& dividends,
                  const Value& divisor);
// Where each four positions are consecutive and aligned, and so are the words of one block.
Lanes PhiloxInBlocks(c::Code& code, const Value& seed, const Lanes& positions);

}  // namespace crossfuse::simt
