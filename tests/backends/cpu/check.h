// Compares the plugin's results for a kernel with the interpreter's.
#pragma once

#include <string>
#include <vector>

#include "backends/cpu/harness.h"

namespace crossfuse::cpu_test {

// Runs each variant against an inaccessible page at either end of its buffers.
void CheckVariants(const Builder& b, const std::vector<std::string>& variants, double tolerance,
                   const std::string& target = "");

// Checks every candidate for autotuning. The first is select's, and must match the pattern.
void Check(const Builder& b, const std::string& pattern = "", double tolerance = 0,
           const std::string& target = "");

}  // namespace crossfuse::cpu_test
