// Runs a kernel description one position at a time, in doubles. It knows only the ops that the
// schedule tests use; they keep to small integers, so that any order of summing is exact.
#pragma once

#include <cstdint>
#include <vector>

#include "crossfuse/device_api/kernel.h"

namespace crossfuse::test {

using Arrays = std::vector<std::vector<double>>;  // One for each buffer.

// What the buffers hold afterwards. Stores happen in row-major order.
Arrays Interpret(const Kernel& kernel, const std::vector<int64_t>& symbols, const Arrays& before);

}  // namespace crossfuse::test
