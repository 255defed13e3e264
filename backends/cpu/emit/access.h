// Loads and stores of a kernel's buffers. No lane that is inactive or fails its guard is written,
// and nothing is read beyond the lowest and the highest element that an active lane needs.
#pragma once

#include "emit/point.h"

namespace crossfuse::cpu {

Value* EmitLoad(const Point& point, const Instr& load);

// Lanes that collide take effect one after another.
void EmitStores(const Point& point, absl::Span<const int> stores);

}  // namespace crossfuse::cpu
