// DLPack's names for Crossfuse's types and devices. It takes no header of DLPack's, whose versions
// differ.
#pragma once

#include <cstdint>
#include <optional>

#include "crossfuse/device.h"
#include "crossfuse/device_api/dtype.h"

namespace crossfuse {

inline uint8_t DLPackCode(DType dtype) {
  constexpr uint8_t kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4, kBool = 6;
  if (dtype == DType::kBool) return kBool;
  if (IsFloat(dtype)) return dtype == DType::kBF16 ? kBfloat : kFloat;
  return IsSignedInteger(dtype) ? kInt : kUInt;
}

inline std::optional<DType> FromDLPack(uint8_t code, int bits, int lanes) {
  for (DType dtype : kAllDTypes) {
    if (DLPackCode(dtype) == code && BitWidth(dtype) == bits && lanes == 1) return dtype;
  }
  return std::nullopt;
}

struct DLPackPlace {
  int32_t type = 0, index = 0;
  bool operator==(const DLPackPlace&) const = default;
};

// Null stands for the host. The type is 0 if the device's plugin names none.
DLPackPlace PlaceOf(const Device* device);
// Null for host memory, and else `device` if the place is that.
absl::StatusOr<Device*> FindHome(DLPackPlace place, Device* device);

}  // namespace crossfuse
