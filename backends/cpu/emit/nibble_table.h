// A function of four bits has sixteen values, which fill one register of AVX-512. So whatever
// dequantizes an int4 weight, with all its roundings, is done once for each scale:
//
//   w = bf16((f32(byte & 15) - 8) * scale)     becomes     table = bf16((0..15 - 8) * scale)
//                                                          w = permute(table, byte)
#pragma once

#include <optional>

#include "emit/point.h"

namespace crossfuse::cpu {

// Instructions. All else that `value` needs is the same in all lanes, and along the innermost loop.
struct NibbleTable {
  int32_t code, value;
};

// The table that computes the most of this operand of the dot form.
std::optional<NibbleTable> FindNibbleTable(Frame& frame, int32_t operand);

// Sets the table's value at the point.
void LookUp(const NibbleTable& table, Point& point);

}  // namespace crossfuse::cpu
