// Drives the CUDA plugin through its C ABI, with kernels that the core would not write.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse::test {

using Arrays = std::vector<std::vector<double>>;  // One for each buffer.

struct Case {
  Kernel kernel;
  std::vector<int64_t> symbols;
  // Few units, so that small inputs reach the schedules that large ones get on a real GPU.
  std::string target = "sm_90,units=2";
  // If empty, every buffer is just large enough and holds integers from 0 to 6.
  Arrays inputs;
  bool force_wide_indices = false;
  int misalignment = 0;  // Buffers that are only read start so many elements into their memory.
  std::string variant;   // If empty, the plugin selects one.
};

struct Outcome {
  std::string variant;
  int device_kernels = 0;
  Arrays before, after;
};

// What `inputs` is if it is empty.
Arrays MakeInputs(const Case& c);

absl::StatusOr<Outcome> Launch(const Case& c);

// What the buffers hold after the example plugin's interpreter has run the kernel.
Arrays Interpret(const Kernel& kernel, const std::vector<int64_t>& symbols, const Arrays& before);

// Launches, expects the interpreter's result within a relative tolerance, and gives the variant.
std::string Check(const Case& c, double tolerance = 0);

// The variants that autotuning would time.
std::vector<std::string> Candidates(const Case& c);

}  // namespace crossfuse::test
