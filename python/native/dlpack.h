// The part of DLPack 1.x's binary interface that reads a tensor in place.
#pragma once

#include <cstdint>

namespace crossfuse::python::dlpack {

inline constexpr char kCapsuleName[] = "dlpack_exchange_api";
inline constexpr uint32_t kMajorVersion = 1;
inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kPinnedHost = 3;

enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

struct TensorView {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  uint8_t type_code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* sizes;
  int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeApi* older;
  void* owning_conversions[3];
  // May be null. On failure it returns non-zero with a Python exception set.
  int (*view)(void* object, TensorView* out);
};

}  // namespace crossfuse::python::dlpack
