// The pieces with which a task finds the keys that its queries need.
#pragma once

#include "schedule/attention/tiles.h"

namespace crossfuse::cpu {

// Call it while the section still has its softmax_dot.
void AddKeyRange(ChainBuilder& c);

}  // namespace crossfuse::cpu
