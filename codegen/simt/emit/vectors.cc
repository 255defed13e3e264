#include "simt/emit/vectors.h"

#include <cmath>

namespace crossfuse::simt {
namespace {

Value FromWords(c::Type type, const Lanes& words) {
  if (words.size() == 1) return c::Cast(type, words[0]);
  return c::Call({words.size() == 2 ? Intrinsic::kWords2 : Intrinsic::kWords4}, words);
}

}  // namespace

c::Type PackedType(DType dtype, int width) {
  if (width == 1) return c::MemoryTypeOf(dtype);
  const int bits = width * BitWidth(dtype);
  return bits <= 32 ? c::Unsigned(bits) : c::Unsigned(32, bits / 32);
}

Value Pack(DType dtype, const Lanes& values, int first, int width) {
  if (width == 1) return At(values, first);
  const int size = BitWidth(dtype);
  Lanes words;
  for (int element = 0; element < width; ++element) {
    const Value bits = c::ToBits(dtype, At(values, first + element));
    if (const int shift = element * size % 32; shift != 0) {
      words.back() = words.back() | (bits << shift);
    } else {
      words.push_back(c::Cast(c::kU32, bits));
      if (size == 64) words.push_back(c::Cast(c::kU32, bits >> 32));
    }
  }
  return FromWords(PackedType(dtype, width), words);
}

Value Unpack(DType dtype, int width, const Value& packed, int element) {
  if (width == 1) return dtype == DType::kBool ? packed != 0 : packed;
  const int bit = element * BitWidth(dtype);
  const Value word = packed.type().is_scalar() ? packed : c::Lane(packed, bit / 32);
  if (BitWidth(dtype) < 64) return c::FromBits(dtype, word >> bit % 32);
  return c::FromBits(dtype, (c::Cast(c::kU64, c::Lane(packed, bit / 32 + 1)) << 32) | word);
}

Value LoadIf(c::Code& code, const Value& condition, const Value& place) {
  return code.LetIf(condition, place, FromWords(place.type(), Lanes(place.type().lanes, 0)));
}

Lanes NarrowInPairs(c::Code& code, DType dtype, const Lanes& values) {
  Lanes lanes;
  for (int lane = 0; lane < values.size(); ++lane) {
    const Value pair =
        code.Let(c::Call({Intrinsic::kNarrowPair, dtype}, {values[lane & ~1], values[lane | 1]}));
    lanes.push_back(code.Let(Unpack(dtype, 2, pair, lane % 2)));
  }
  return lanes;
}

// A byte in the low bits of 2^23 adds its value to that.
Lanes WidenBytes(c::Code& code, DType dtype, const Lanes& bytes) {
  const Value bias = c::Constant(c::kU32, dtype == DType::kI8 ? 0x4b000080 : 0x4b000000);
  Lanes lanes;
  for (const Value& byte : bytes) {
    lanes.push_back(code.Let(c::FromBits(DType::kF32, c::ToBits(dtype, byte) ^ bias) -
                             c::FromBits(DType::kF32, bias)));
  }
  return lanes;
}

// A product with the rounded reciprocal, corrected once by its residual, is the correctly rounded
// quotient unless something overflows or underflows. A vector in which something might is divided
// in the ordinary way, which costs a reciprocal and a branch for each lane.
Lanes DivideAllBy(c::Code& code, const Numerics& numerics, const Lanes& dividends,
                  const Value& divisor) {
  constexpr DType kF32 = DType::kF32;
  const auto within = [&](const Value& x, int exponent) {
    const auto power = [&](int n) { return c::Constant(Literal::FromDouble(kF32, std::exp2(n))); };
    const Value size = c::Call({Op::kAbs, kF32}, {x});
    return (size >= power(-exponent)) & (size <= power(exponent));
  };
  const Value reciprocal = code.Let(1 / divisor);
  Value safe = code.Let(within(divisor, 30));
  Lanes quotients;
  for (const Value& dividend : dividends) {
    Value quotient = code.Let(dividend * reciprocal);
    if (!numerics.fast) {
      const Value residual = code.Let(c::Call({Op::kFma, kF32}, {-divisor, quotient, dividend}));
      const Value corrected = code.Let(c::Call({Op::kFma, kF32}, {residual, reciprocal, quotient}));
      // The correction loses the sign of a zero.
      quotient = c::Apply(Op::kCopysign, kF32, kF32, {corrected, quotient});
      safe = code.Let(safe & (within(dividend, 90) | (dividend == 0)));
    }
    quotients.push_back(code.Variable(quotient));
  }
  code.If(~safe, [&] {
    for (int i = 0; i < dividends.size(); ++i) code.Assign(quotients[i], dividends[i] / divisor);
  });
  for (Value& quotient : quotients) quotient = code.Let(quotient);
  return quotients;
}

Lanes PhiloxInBlocks(c::Code& code, const Value& seed, const Lanes& positions) {
  Lanes lanes;
  for (int lane = 0; lane < positions.size(); ++lane) {
    const Value block = code.Let(c::Call({Intrinsic::kPhiloxBlock}, {seed, positions[lane & ~3]}));
    lanes.push_back(code.Let(c::Cast(c::kI32, c::Lane(block, lane % 4))));
  }
  return lanes;
}

}  // namespace crossfuse::simt
