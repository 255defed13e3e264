// Ops whose lanes can share work. Each gives the bits that the scalar op would.
#pragma once

#include <string>

#include "simt/code.h"

namespace crossfuse::simt {

// From f32 to a 16-bit float. GPUs round two values at once, and leave them packed for a store.
Lanes NarrowInPairs(Code& code, DType dtype, const Lanes& values);

// f32 division by one divisor, as in a softmax or a quantization.
Lanes DivideAllBy(Code& code, const Dialect& dialect, const Numerics& numerics,
                  const Lanes& dividends, const std::string& divisor);

// Where each four positions are consecutive and aligned, and so are the words of one block.
Lanes PhiloxInBlocks(Code& code, const std::string& seed, const Lanes& positions);

}  // namespace crossfuse::simt
