// Conversions and pointwise ops on single elements.
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "crossfuse/internal/reference_parts.h"

namespace crossfuse::reference {
namespace {

// A 16-bit float with this many bits of fraction.
template <int kFraction>
struct Narrow {
  static constexpr int kTopExponent = (1 << (15 - kFraction)) - 1;
  static constexpr int kBias = kTopExponent / 2;
  static constexpr uint64_t kInfinity = uint64_t{kTopExponent} << kFraction;

  static double PowerOfTwo(int exponent) {
    return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
  }

  static double Decode(uint64_t bits) {
    const int exponent = static_cast<int>(bits >> kFraction) & kTopExponent;
    const int fraction = static_cast<int>(bits) & ((1 << kFraction) - 1);
    double magnitude = fraction == 0 ? INFINITY : NAN;
    if (exponent == 0) {
      magnitude = fraction * PowerOfTwo(1 - kBias - kFraction);
    } else if (exponent != kTopExponent) {
      magnitude = (fraction + (1 << kFraction)) * PowerOfTwo(exponent - kBias - kFraction);
    }
    return (bits & 0x8000) != 0 ? -magnitude : magnitude;
  }

  // Counts the value in units of its last place, so that a carry moves into the exponent.
  static uint64_t Encode(double value) {
    const uint64_t sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isnan(value)) return sign | kInfinity | (1 << (kFraction - 1));
    const double magnitude = std::fabs(value);
    const int exponent =
        std::max(static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023, 1 - kBias);
    if (exponent > kBias) return sign | kInfinity;
    const uint64_t units = std::llrint(magnitude * PowerOfTwo(kFraction - exponent));
    return sign | ((static_cast<uint64_t>(exponent + kBias - 1) << kFraction) + units);
  }
};
using Half = Narrow<10>;
using BFloat = Narrow<7>;

template <typename T>
T Saturate(double value) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(value)) return 0;
  if (value <= static_cast<double>(Limits::min())) return Limits::min();
  if (value >= -static_cast<double>(Limits::min())) return Limits::max();
  return static_cast<T>(value);
}

uint32_t Philox(uint64_t seed, uint64_t position) {
  const uint64_t block = position / 4;
  uint32_t key[2] = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)};
  uint32_t words[4] = {static_cast<uint32_t>(block), static_cast<uint32_t>(block >> 32), 0, 0};
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * words[2];
    words[0] = static_cast<uint32_t>(second >> 32) ^ words[1] ^ key[0];
    words[1] = static_cast<uint32_t>(second);
    words[2] = static_cast<uint32_t>(first >> 32) ^ words[3] ^ key[1];
    words[3] = static_cast<uint32_t>(first);
    key[0] += 0x9E3779B9;
    key[1] += 0xBB67AE85;
  }
  return words[position % 4];
}

uint64_t IntegerPower(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  if (exponent < 0) return exponent % 2 == 0 ? 1 : base;
  uint64_t power = 1;
  for (uint64_t square = base; exponent != 0; exponent /= 2, square *= square) {
    if (exponent % 2 == 1) power *= square;
  }
  return power;
}

// The result is right in its low bits, which is all that wrapping keeps.
uint64_t IntegerOp(Op op, DType dtype, int64_t a, int64_t b) {
  const uint64_t x = a, y = b;
  switch (op) {
    case Op::kAdd: return x + y;
    case Op::kSub: return x - y;
    case Op::kMul: return x * y;
    case Op::kDiv: return b == -1 ? 0 - x : a / b;
    case Op::kRem: return b == -1 ? 0 : a % b;
    case Op::kPow: return IntegerPower(a, b);
    case Op::kMin: return a < b ? a : b;
    case Op::kMax: return a > b ? a : b;
    case Op::kNeg: return 0 - x;
    case Op::kAbs: return a < 0 ? 0 - x : x;
    case Op::kEq: return a == b;
    case Op::kNe: return a != b;
    case Op::kLt: return a < b;
    case Op::kLe: return a <= b;
    case Op::kAnd: return x & y;
    case Op::kOr: return x | y;
    case Op::kXor: return x ^ y;
    case Op::kNot: return dtype == DType::kBool ? x ^ 1 : ~x;
    case Op::kShl: return y < BitWidth(dtype) ? x << y : 0;
    case Op::kShr: return a >> (y < BitWidth(dtype) ? y : 63);
    case Op::kPhilox: return Philox(x, y);
    default: return 0;
  }
}

// std::lgamma writes a global, and so is not safe on several threads.
double LogGamma(double x) {
  int sign = 0;
  return lgamma_r(x, &sign);
}
long double LogGamma(long double x) {
  int sign = 0;
  return lgammal_r(x, &sign);
}

// T is wider than the type that is asked for, so that the library's error vanishes in rounding.
template <typename T>
T MathFunction(Op op, T x, T y) {
  switch (op) {
    case Op::kPow: return std::pow(x, y);
    case Op::kRsqrt: return 1 / std::sqrt(x);
    case Op::kExp: return std::exp(x);
    case Op::kExp2: return std::exp2(x);
    case Op::kExpm1: return std::expm1(x);
    case Op::kLog: return std::log(x);
    case Op::kLog2: return std::log2(x);
    case Op::kLog10: return std::log10(x);
    case Op::kLog1p: return std::log1p(x);
    case Op::kSin: return std::sin(x);
    case Op::kCos: return std::cos(x);
    case Op::kTan: return std::tan(x);
    case Op::kAsin: return std::asin(x);
    case Op::kAcos: return std::acos(x);
    case Op::kAtan: return std::atan(x);
    case Op::kAtan2: return std::atan2(x, y);
    case Op::kSinh: return std::sinh(x);
    case Op::kCosh: return std::cosh(x);
    case Op::kTanh: return std::tanh(x);
    case Op::kAsinh: return std::asinh(x);
    case Op::kAcosh: return std::acosh(x);
    case Op::kAtanh: return std::atanh(x);
    case Op::kErf: return std::erf(x);
    case Op::kErfc: return std::erfc(x);
    case Op::kLgamma: return LogGamma(x);
    case Op::kHypot: return std::hypot(x, y);
    default: return NAN;
  }
}

// A double has more than twice a float's bits, so rounding these twice is rounding them once.
double FloatOp(Op op, DType dtype, double x, double y, double z) {
  switch (op) {
    case Op::kAdd: return x + y;
    case Op::kSub: return x - y;
    case Op::kMul: return x * y;
    case Op::kDiv: return x / y;
    case Op::kRem: return std::fmod(x, y);
    case Op::kMin: return std::isnan(x) || x < y ? x : y;
    case Op::kMax: return std::isnan(x) || x > y ? x : y;
    case Op::kFloor: return std::floor(x);
    case Op::kCeil: return std::ceil(x);
    case Op::kTrunc: return std::trunc(x);
    case Op::kRound: return std::nearbyint(x);
    case Op::kSqrt: return std::sqrt(x);
    case Op::kFma:
      if (dtype == DType::kF64) return std::fma(x, y, z);
      return std::fma(static_cast<float>(x), static_cast<float>(y), static_cast<float>(z));
    default:
      if (dtype == DType::kF64) return static_cast<double>(MathFunction<long double>(op, x, y));
      return MathFunction<double>(op, x, y);
  }
}

template <typename T>
uint64_t Load(const void* elements, int64_t index) {
  T bits;
  std::memcpy(&bits, static_cast<const char*>(elements) + index * sizeof(T), sizeof(T));
  return bits;
}

template <typename T>
void Store(void* elements, int64_t index, T bits) {
  std::memcpy(static_cast<char*>(elements) + index * sizeof(T), &bits, sizeof(T));
}

}  // namespace

uint64_t LoadBits(const void* elements, int byte_size, int64_t index) {
  switch (byte_size) {
    case 1: return Load<uint8_t>(elements, index);
    case 2: return Load<uint16_t>(elements, index);
    case 4: return Load<uint32_t>(elements, index);
    default: return Load<uint64_t>(elements, index);
  }
}

void StoreBits(void* elements, int byte_size, int64_t index, uint64_t bits) {
  switch (byte_size) {
    case 1: return Store<uint8_t>(elements, index, bits);
    case 2: return Store<uint16_t>(elements, index, bits);
    case 4: return Store<uint32_t>(elements, index, bits);
    default: return Store<uint64_t>(elements, index, bits);
  }
}

int64_t ToInt(DType dtype, uint64_t bits) {
  switch (dtype) {
    case DType::kI8: return static_cast<int8_t>(bits);
    case DType::kI16: return static_cast<int16_t>(bits);
    case DType::kI32: return static_cast<int32_t>(bits);
    default: return static_cast<int64_t>(bits);
  }
}

double ToDouble(DType dtype, uint64_t bits) {
  switch (dtype) {
    case DType::kF16: return Half::Decode(bits);
    case DType::kBF16: return BFloat::Decode(bits);
    case DType::kF32: return std::bit_cast<float>(static_cast<uint32_t>(bits));
    default: return std::bit_cast<double>(bits);
  }
}

uint64_t FromInt(DType dtype, int64_t value) {
  switch (dtype) {
    case DType::kBool: return value != 0;
    case DType::kI8:
    case DType::kU8: return static_cast<uint8_t>(value);
    case DType::kI16: return static_cast<uint16_t>(value);
    case DType::kI32: return static_cast<uint32_t>(value);
    case DType::kI64: return value;
    case DType::kF64: return FromDouble(dtype, static_cast<double>(value));
    default: return FromDouble(dtype, static_cast<float>(value));
  }
}

uint64_t FromDouble(DType dtype, double value) {
  switch (dtype) {
    case DType::kBool: return value != 0;
    case DType::kF16: return Half::Encode(static_cast<float>(value));
    case DType::kBF16: return BFloat::Encode(static_cast<float>(value));
    case DType::kF32: return std::bit_cast<uint32_t>(static_cast<float>(value));
    case DType::kF64: return std::bit_cast<uint64_t>(value);
    case DType::kU8:
    case DType::kI64: return FromInt(dtype, Saturate<int64_t>(value));
    default: return FromInt(dtype, Saturate<int32_t>(value));
  }
}

std::optional<uint64_t> Apply(Op op, DType dtype, DType result, const Operands& operands) {
  const uint64_t a = operands[0], b = operands[1];
  if (op == Op::kSelect) return a != 0 ? b : operands[2];
  if (op == Op::kBitcast || (op == Op::kCast && dtype == result)) return a;
  if (!IsFloat(dtype)) {
    if (op == Op::kCast) return FromInt(result, ToInt(dtype, a));
    if ((op == Op::kDiv || op == Op::kRem) && b == 0) return std::nullopt;
    return FromInt(result, IntegerOp(op, dtype, ToInt(dtype, a), ToInt(dtype, b)));
  }
  const auto sign = [&] { return uint64_t{1} << (BitWidth(dtype) - 1); };
  const double x = ToDouble(dtype, a), y = ToDouble(dtype, b);
  switch (op) {
    case Op::kCast: return FromDouble(result, x);
    case Op::kNeg: return a ^ sign();
    case Op::kAbs: return a & ~sign();
    case Op::kCopysign: return (a & ~sign()) | (b & sign());
    case Op::kEq: return x == y;
    case Op::kNe: return x != y;
    case Op::kLt: return x < y;
    case Op::kLe: return x <= y;
    default:
      return FromDouble(
          dtype, FloatOp(op, dtype, x, y, op == Op::kFma ? ToDouble(dtype, operands[2]) : 0));
  }
}

}  // namespace crossfuse::reference
