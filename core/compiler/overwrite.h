// Writing a result over an input that its kernel is the last to read, which saves the result's
// memory. It comes after fusion, so it never costs a launch.
#pragma once

#include "compiler/plan.h"

namespace crossfuse {

// Changes the launch so that it finds the elements of its buffer `input` in a buffer that it
// writes, and no longer takes `input`. Returns the slot of that buffer, or -1 if none will do.
int OverwriteInput(const Plan& plan, Launch& launch, int input);

}  // namespace crossfuse
