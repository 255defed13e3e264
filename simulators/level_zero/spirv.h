// What a driver must know of a SPIR-V module in order to check its use.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace crossfuse::zesim {

struct Parameter {
  enum Kind { kValue, kGlobalPointer, kLocalPointer };
  Kind kind = kValue;
  size_t size = 0;
};

struct EntryPoint {
  std::vector<Parameter> parameters;
  std::vector<uint32_t> group_size;  // If the kernel requires one.
  uint32_t subgroup_size = 0;        // Likewise.
};

struct SpirvModule {
  bool uses_doubles = false, uses_xmx = false;
  std::map<std::string, EntryPoint> kernels;
};

// Throws a Fault if the words are not SPIR-V.
SpirvModule ReadSpirv(std::span<const uint32_t> words);

}  // namespace crossfuse::zesim
