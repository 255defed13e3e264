#include "spirv.h"

#include <level_zero/ze_api.h>

#include <cstring>
#include <string_view>

#include "crossfuse/simulator/fault.h"

namespace crossfuse::zesim {
namespace {

// Numbers from the SPIR-V specification.
constexpr uint32_t kMagic = 0x07230203;
constexpr size_t kHeaderWords = 5;
enum Opcode {
  kOpEntryPoint = 15,
  kOpExecutionMode = 16,
  kOpCapability = 17,
  kOpTypeInt = 21,
  kOpTypeFloat = 22,
  kOpTypePointer = 32,
  kOpFunction = 54,
  kOpFunctionParameter = 55,
  kOpDecorate = 71,
};
constexpr uint32_t kCapabilityFloat64 = 10;
constexpr uint32_t kModeLocalSize = 17, kModeSubgroupSize = 35;
constexpr uint32_t kDecorationLinkage = 41;
constexpr uint32_t kStorageWorkgroup = 4;

[[noreturn]] void Refuse() {
  simulator::Fail(ZE_RESULT_ERROR_MODULE_BUILD_FAILURE, "the module is not well-formed SPIR-V");
}

}  // namespace

SpirvModule ReadSpirv(std::span<const uint32_t> words) {
  if (words.size() < kHeaderWords || words[0] != kMagic) Refuse();
  SpirvModule module;
  std::map<uint32_t, EntryPoint*> entry_points;  // By the function's id.
  std::map<uint32_t, Parameter> types;
  EntryPoint* current = nullptr;
  for (words = words.subspan(kHeaderWords); !words.empty(); words = words.subspan(words[0] >> 16)) {
    const size_t length = words[0] >> 16;
    if (length == 0 || length > words.size()) Refuse();
    const auto operand = [&](size_t i) {
      if (i + 1 >= length) Refuse();
      return words[i + 1];
    };
    switch (words[0] & 0xffff) {
      case kOpCapability: module.uses_doubles |= operand(0) == kCapabilityFloat64; break;
      case kOpEntryPoint: {
        operand(2);
        const auto* name = reinterpret_cast<const char*>(&words[3]);
        entry_points[operand(1)] = &module.kernels[{name, strnlen(name, 4 * (length - 3))}];
        break;
      }
      case kOpExecutionMode:
        if (!entry_points.contains(operand(0))) Refuse();
        if (operand(1) == kModeSubgroupSize) entry_points[operand(0)]->subgroup_size = operand(2);
        if (operand(1) == kModeLocalSize) {
          entry_points[operand(0)]->group_size = {operand(2), operand(3), operand(4)};
        }
        break;
      case kOpDecorate:
        if (operand(1) == kDecorationLinkage) {
          const std::string_view name(reinterpret_cast<const char*>(&words[3]), 4 * (length - 3));
          module.uses_xmx |= name.find("_matrix_mad_") != name.npos;
        }
        break;
      case kOpTypeInt:
      case kOpTypeFloat: types[operand(0)] = {Parameter::kValue, operand(1) / 8}; break;
      case kOpTypePointer:
        types[operand(0)] = {
            operand(1) == kStorageWorkgroup ? Parameter::kLocalPointer : Parameter::kGlobalPointer,
            8};
        break;
      case kOpFunction:
        current = entry_points.contains(operand(1)) ? entry_points[operand(1)] : nullptr;
        break;
      case kOpFunctionParameter:
        if (current != nullptr) current->parameters.push_back(types[operand(0)]);
        break;
      default: break;
    }
  }
  return module;
}

}  // namespace crossfuse::zesim
