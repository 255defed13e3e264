// The instructions that multiply and add in one, as data for the scheduler and the emitters.
#pragma once

#include <cstdint>

#include "crossfuse/device_api/dtype.h"
#include "schedule/target.h"

namespace crossfuse::cpu {

// One step takes the products of `group` neighbours along k. They are as wide as one lane of an
// accumulator, or as `fold` lanes, which are added up at the end.
struct Multiply {
  enum class Kind : uint8_t {
    kPlain,      // An FMA, or a multiplication and an addition.
    kBf16Pairs,  // vdpbf16ps or bfdot.
    kI16Pairs,   // vpdpwssd, or vpmaddwd and an addition.
    kBytes,      // vpdpbusd or usdot for an unsigned and a signed operand, else sdot or udot.
  };

  Kind kind = Kind::kPlain;
  int group = 1;
  DType a = DType::kF32, b = DType::kF32, sum = DType::kF32;
  // The instruction wants a b of the other signedness, so b is packed with its high bit flipped.
  // That adds 128 or -128, and so many times the sum of a is taken off again.
  bool biased = false;
  int fold = 1;
  int temporaries = 0;  // Registers for a product that is added by another instruction.

  friend bool operator==(const Multiply&, const Multiply&) = default;
};

// The fastest exact one for a dot of these types. The dot form, which memory bounds, does without
// those that need their operands rearranged or biased.
Multiply ChooseMultiply(const Target& target, DType a, DType b, bool dot_form);

}  // namespace crossfuse::cpu
