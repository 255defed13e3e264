#include "crossfuse/device_api/dtype.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>

namespace crossfuse {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

uint16_t ToBFloat16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

uint16_t ToFloat16(float value) {
  const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7e00;
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  // Count in units of the last place. A carry out of the significand lands in the exponent.
  const int exponent = magnitude == 0 ? -14 : std::max(std::ilogb(magnitude), -14);
  const int units = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + units);
}

double FromFloat16(uint64_t bits) {
  const int exponent = static_cast<int>((bits >> 10) & 31);
  const int fraction = static_cast<int>(bits & 1023);
  double magnitude = std::ldexp(exponent ? 1024 + fraction : fraction, std::max(exponent, 1) - 25);
  if (exponent == 31) magnitude = fraction ? std::numeric_limits<double>::quiet_NaN() : kInfinity;
  return bits & 0x8000 ? -magnitude : magnitude;
}

Literal FromFloat(DType dtype, float value) {
  if (dtype == DType::kF16) return {dtype, ToFloat16(value)};
  if (dtype == DType::kBF16) return {dtype, ToBFloat16(value)};
  return {dtype, std::bit_cast<uint32_t>(value)};
}

template <typename Int>
Int Saturate(double value) {
  constexpr double kLimit = -static_cast<double>(std::numeric_limits<Int>::min());
  if (std::isnan(value)) return 0;
  if (value >= kLimit) return std::numeric_limits<Int>::max();
  return value <= -kLimit ? std::numeric_limits<Int>::min() : static_cast<Int>(value);
}

enum class Family { kBool, kSigned, kUnsigned, kFloat };

struct DTypeInfo {
  absl::string_view name;
  int bits;
  Family family;
};

constexpr DTypeInfo Info(DType dtype) {
  switch (dtype) {
    case DType::kBool: return {"bool", 8, Family::kBool};
    case DType::kI8: return {"i8", 8, Family::kSigned};
    case DType::kU8: return {"u8", 8, Family::kUnsigned};
    case DType::kI16: return {"i16", 16, Family::kSigned};
    case DType::kI32: return {"i32", 32, Family::kSigned};
    case DType::kI64: return {"i64", 64, Family::kSigned};
    case DType::kF16: return {"f16", 16, Family::kFloat};
    case DType::kBF16: return {"bf16", 16, Family::kFloat};
    case DType::kF32: return {"f32", 32, Family::kFloat};
    case DType::kF64: return {"f64", 64, Family::kFloat};
  }
  return {"?", 0, Family::kBool};
}

}  // namespace

int BitWidth(DType dtype) { return Info(dtype).bits; }
bool IsFloat(DType dtype) { return Info(dtype).family == Family::kFloat; }
bool IsSignedInteger(DType dtype) { return Info(dtype).family == Family::kSigned; }
bool IsInteger(DType dtype) {
  return IsSignedInteger(dtype) || Info(dtype).family == Family::kUnsigned;
}

DType ComputeType(DType dtype) {
  return IsFloat(dtype) && BitWidth(dtype) < 32 ? DType::kF32 : dtype;
}

absl::string_view Name(DType dtype) { return Info(dtype).name; }

std::optional<DType> ParseDType(absl::string_view name) {
  for (DType dtype : kAllDTypes) {
    if (Name(dtype) == name) return dtype;
  }
  return std::nullopt;
}

Literal Literal::FromInt(DType dtype, int64_t value) {
  if (dtype == DType::kBool) return {dtype, value != 0};
  if (dtype == DType::kF64) return {dtype, std::bit_cast<uint64_t>(static_cast<double>(value))};
  if (IsFloat(dtype)) return FromFloat(dtype, static_cast<float>(value));
  return {dtype, static_cast<uint64_t>(value) & (~uint64_t{0} >> (64 - BitWidth(dtype)))};
}

Literal Literal::FromDouble(DType dtype, double value) {
  if (dtype == DType::kBool) return {dtype, value != 0};
  if (dtype == DType::kF64) return {dtype, std::bit_cast<uint64_t>(value)};
  if (IsFloat(dtype)) return FromFloat(dtype, static_cast<float>(value));
  const bool wide = dtype == DType::kI64 || dtype == DType::kU8;
  return FromInt(dtype, wide ? Saturate<int64_t>(value) : Saturate<int32_t>(value));
}

Literal Literal::Lowest(DType dtype) {
  if (IsFloat(dtype)) return FromDouble(dtype, -kInfinity);
  return {dtype, IsSignedInteger(dtype) ? uint64_t{1} << (BitWidth(dtype) - 1) : 0};
}

Literal Literal::Highest(DType dtype) {
  if (IsFloat(dtype)) return FromDouble(dtype, kInfinity);
  return FromInt(dtype, static_cast<int64_t>(Lowest(dtype).bits - 1));
}

int64_t Literal::AsInt() const {
  if (IsFloat(dtype)) return Saturate<int64_t>(AsDouble());
  const int unused = IsSignedInteger(dtype) ? 64 - BitWidth(dtype) : 0;
  return static_cast<int64_t>(bits << unused) >> unused;
}

double Literal::AsDouble() const {
  switch (dtype) {
    case DType::kF16: return FromFloat16(bits);
    case DType::kBF16: return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
    case DType::kF32: return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case DType::kF64: return std::bit_cast<double>(bits);
    default: return static_cast<double>(AsInt());
  }
}

Literal Literal::CastTo(DType target) const {
  if (target == dtype) return *this;
  return IsFloat(dtype) ? FromDouble(target, AsDouble()) : FromInt(target, AsInt());
}

std::string Literal::ToString() const {
  if (dtype == DType::kBool) return bits ? "true" : "false";
  if (!IsFloat(dtype)) return std::to_string(AsInt());
  const double value = AsDouble();
  char text[32];
  char* end = text;
  for (int digits = 1; digits <= 17; ++digits) {
    end = std::to_chars(text, std::end(text), value, std::chars_format::general, digits).ptr;
    double read = 0;
    std::from_chars(text, end, read);
    if (std::isnan(value) || FromDouble(dtype, read) == *this) {
      end = std::to_chars(text, std::end(text), read).ptr;  // 100, not 1e+02.
      break;
    }
  }
  return std::string(text, end);
}

}  // namespace crossfuse
