// The inputs of a kernel that is under test, and the checks on its results.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/harness.h"

namespace crossfuse::cpu_test {

// Buffers that end with the last element that the kernel uses. They hold small integers, in
// [0, 5) if they are i64.
std::vector<Memory> MakeBuffers(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                bool guard_end);

// The contents of every buffer after the example plugin's interpreter has run the kernel.
std::vector<std::vector<double>> Expected(const Kernel& kernel, const std::vector<int64_t>& symbols,
                                          const std::vector<Memory>& buffers);

// The first element that differs by more than the tolerance, or -1. It is relative above 1.
int64_t FirstDifference(const Memory& got, const std::vector<double>& want, double tolerance);

// The greatest distance in ULPs of f32 results from the rounded values of a function.
struct WorstError {
  int64_t ulps = 0;
  float argument = 0;
};
WorstError CompareUlps(const Memory& arguments, const Memory& results, double (*function)(double));

}  // namespace crossfuse::cpu_test
