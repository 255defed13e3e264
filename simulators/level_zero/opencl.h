// Runs SPIR-V on an OpenCL runtime for the CPU, which is opened when the first module is built.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "spirv.h"

struct _cl_program;
struct _cl_kernel;

namespace crossfuse::zesim {

struct Argument {
  Parameter::Kind kind;
  size_t size;    // Of the value, or of the local array.
  uint64_t bits;  // The value or the pointer. The runtime can address all of the host's memory.
};

// Each function throws a Fault if the runtime refuses.
class HostProgram {
 public:
  // Unless `xmx_lanes` is 0, it may call the matrix functions for sub-groups of that size.
  HostProgram(std::span<const uint32_t> spirv, const char* options, uint32_t xmx_lanes);
  ~HostProgram();
  HostProgram(const HostProgram&) = delete;

  // Returns when the kernel has ended.
  void Run(const std::string& kernel, std::span<const Argument> arguments,
           std::array<size_t, 3> groups, std::array<size_t, 3> group_size);

 private:
  _cl_program* program_ = nullptr;
  std::map<std::string, _cl_kernel*> kernels_;
};

}  // namespace crossfuse::zesim
