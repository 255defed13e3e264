// What is known of a value from how it was computed, and makes an op on it cheaper.
#pragma once

#include <optional>
#include <vector>

#include "crossfuse/device_api/kernel.h"
#include "schedule/target.h"

namespace crossfuse::cpu {

struct Facts {
  // Any NaN has 16 zero bits at its low end, as those that come from bf16 data or that the
  // processor makes up do. Rounding such a value to bf16 needs no test for NaN.
  bool short_nans = false;
  // It is never above zero, so its exponential cannot overflow.
  bool not_positive = false;
  // It is a bf16 already, so rounding it to one changes nothing.
  bool fits_bf16 = false;
  // It is an i64 strictly within the range of i32, whose lanes are half as wide.
  bool fits_i32 = false;
  // It is a whole number of at most this magnitude, as a quantized weight is before it is scaled.
  std::optional<int> whole_limit;

  bool fits_f16() const { return whole_limit && *whole_limit <= 2048; }
};

// Whether the op is emitted without a call. Such code returns a NaN operand's own payload.
bool HasInlineMath(const Target& target, Op op, DType dtype);

// One entry for each instruction.
std::vector<Facts> FindFacts(const Section& section, const Target& target);

}  // namespace crossfuse::cpu
