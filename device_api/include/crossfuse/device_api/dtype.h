// Element types, and single values of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace crossfuse {

// The numbers are part of the kernel format. A bool is stored as one byte, 0 or 1.
//
// No enum of an installed header is narrower than int. Clang expects the caller to extend a narrow
// argument to 32 bits, and GCC does so for bool and the integers but not for an enum class.
enum class DType {
  kBool = 1,
  kI8 = 2,
  kU8 = 3,
  kI16 = 4,
  kI32 = 5,
  kI64 = 6,
  kF16 = 7,
  kBF16 = 8,
  kF32 = 9,
  kF64 = 10,
};

inline constexpr DType kAllDTypes[] = {DType::kBool, DType::kI8,  DType::kU8,  DType::kI16,
                                       DType::kI32,  DType::kI64, DType::kF16, DType::kBF16,
                                       DType::kF32,  DType::kF64};

int BitWidth(DType dtype);  // In memory.
inline int ByteSize(DType dtype) { return BitWidth(dtype) / 8; }
bool IsFloat(DType dtype);
bool IsInteger(DType dtype);  // False for bool.
bool IsSignedInteger(DType dtype);

// The type that arithmetic on `dtype` is done in: f32 for the narrower floats, else itself.
DType ComputeType(DType dtype);

absl::string_view Name(DType dtype);  // "bool", "i8", "u8", "bf16", "f32" and so on.
std::optional<DType> ParseDType(absl::string_view name);

// One value, as the bytes that memory would hold, in the low end of `bits`.
struct Literal {
  DType dtype = DType::kI64;
  uint64_t bits = 0;

  // Both convert as Op::kCast does.
  static Literal FromInt(DType dtype, int64_t value);
  static Literal FromDouble(DType dtype, double value);
  // The ends of the type's order: the infinities, for a float.
  static Literal Lowest(DType dtype);
  static Literal Highest(DType dtype);

  int64_t AsInt() const;    // Exact for bool and the integers.
  double AsDouble() const;  // Exact for the floats.
  Literal CastTo(DType target) const;
  std::string ToString() const;  // The shortest text that reads back as the same value.

  friend bool operator==(const Literal&, const Literal&) = default;
};

}  // namespace crossfuse
