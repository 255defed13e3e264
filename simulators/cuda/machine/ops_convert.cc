// cvt, between every pair of number types.

#include <cfenv>
#include <cmath>
#include <limits>

#include "machine/decoder.h"
#include "machine/lanewise.h"

namespace crossfuse::cudasim {
namespace {

// Values out of range clamp. A NaN gives zero, or the sign bit alone if either type has 64 bits.
template <typename To, typename From>
To ToInteger(From a) {
  using Limits = std::numeric_limits<To>;
  if (std::isnan(a)) {
    return sizeof(To) == 8 || sizeof(From) == 8 ? static_cast<To>(1ull << (8 * sizeof(To) - 1)) : 0;
  }
  if (a <= static_cast<From>(Limits::min())) return Limits::min();
  return a >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<To>(a);
}

template <typename From>
Handler FloatToInteger(Type to) {
  return ForIntegerOrByte(to, LANEWISE([](From a) { return ToInteger<T>(a); }));
}

template <typename To>
Handler FromInteger(Type from) {
  return ForIntegerOrByte(from, LANEWISE([](T a) { return static_cast<To>(a); }));
}

// The last bit is set if the result is inexact, so that it can be rounded again.
template <typename T>
double ToOddDouble(T a) {
  if constexpr (sizeof(T) < 8) {
    return a;
  } else {
    return simulator::SumToOdd(static_cast<double>(a >> 32) * 0x1p32, static_cast<uint32_t>(a));
  }
}

void ConvertInteger(Decoder& d, Type to, Type from) {
  Register value = d.In(1, from);
  if (d.Take("sat")) {
    value = d.Compute(FromInteger<uint64_t>(from), {value});
    d.Emit(ForIntegerOrByte(to, LANEWISE([](uint64_t a, bool is_signed) -> T {
                              using Limits = std::numeric_limits<T>;
                              const __int128_t exact =
                                  is_signed ? __int128_t{static_cast<int64_t>(a)} : __int128_t{a};
                              return std::clamp<__int128_t>(exact, Limits::min(), Limits::max());
                            })),
           {d.Out(0, to), value, d.Constant(from.kind == Type::kSigned, kPred)});
  } else if (to.bits == 64) {
    d.Emit(FromInteger<uint64_t>(from), {d.Out(0, to), value});
  } else if (from.bits == 64) {
    d.Emit(ForIntegerOrByte(to, LANEWISE([](uint64_t a) { return static_cast<T>(a); })),
           {d.Out(0, to), value});
  } else {
    // Extends from the narrower type. The register may be wider than both, so a result narrower
    // than 32 bits is then extended by its own sign.
    if (from.bits < to.bits && to.bits < 32)
      value = d.Compute(FromInteger<uint32_t>(from), {value});
    d.Emit(FromInteger<uint32_t>(to.bits == 32 ? from : to), {d.Out(0, to), value});
  }
}

Handler TakeIntegerRounding(Decoder& d, Type type) {
  return d.TakeMatch<Handler>(
      {{"rni", ForFloat(type, LANEWISE([](T a) { return std::nearbyint(a); }))},
       {"rzi", ForFloat(type, LANEWISE([](T a) { return std::trunc(a); }))},
       {"rmi", ForFloat(type, LANEWISE([](T a) { return std::floor(a); }))},
       {"rpi", ForFloat(type, LANEWISE([](T a) { return std::ceil(a); }))}});
}

template <typename Format>
Handler Narrow(Type from, int rounding) {
  if (from == kF32 && rounding == FE_TONEAREST) {
    return Lanewise([](float a) { return Format::Nearest(a); });
  }
  return ForFloat(from, LANEWISE([](T a) { return simulator::RoundToHalf<Format>(a); }));
}

void ConvertFromInteger(Decoder& d, Type to, Type from) {
  const int rounding = TakeRounding(d);
  d.Take("ftz");
  const Register value = d.In(1, from);
  if (to.is_half()) {
    const Handler widen = ForIntegerOrByte(from, LANEWISE([](T a) { return ToOddDouble(a); }));
    EmitNarrowing(d, to, kF64, {d.Compute(widen, {value})}, rounding, d.Take("satfinite"));
    return;
  }
  const Register out = d.Out(0, to);
  if (rounding == FE_TONEAREST) {
    d.Emit(to == kF32 ? FromInteger<float>(from) : FromInteger<double>(from), {out, value});
  } else {
    // The host converts unsigned integers in several steps, which is right only when rounding to
    // nearest. A long double holds any of them exactly, and `volatile` keeps it in the sequence.
    const auto convert = [&]<typename To>() {
      return ForIntegerOrByte(from, LANEWISE([](T a) {
                                const volatile long double exact = a;
                                return a == 0 ? To{0} : static_cast<To>(exact);
                              }));
    };
    SetRounding(d.Emit(ForFloat(to, convert), {out, value}), rounding);
  }
  if (d.Take("sat")) d.Emit(Saturate(to), {out, out});
}

void ConvertFromFloat(Decoder& d, Type to, Type from) {
  const bool flush = d.Take("ftz");
  const int rounding = TakeRounding(d);
  Register value = d.FlushedIn(1, from, flush && from == kF32);
  if (from.is_half()) {
    value = WidenHalf(d, value, from, false);
    from = kF32;
  }
  if (const Handler round = TakeIntegerRounding(d, from)) value = d.Compute(round, {value});
  if (to.is_integer()) {
    d.Take("sat");
    d.Emit(from == kF32 ? FloatToInteger<float>(to) : FloatToInteger<double>(to),
           {d.Out(0, to), value});
  } else if (to.is_half()) {
    EmitNarrowing(d, to, from, {value, to.bits == 32 ? d.In(2, from) : 0}, rounding,
                  d.Take("satfinite"));
  } else {
    const Register out = d.Out(0, to);
    if (to == from) {
      d.EmitMove(out, value, to);
    } else {
      SetRounding(d.Emit(to == kF32 ? Lanewise([](double a) -> float { return a; })
                                    : Lanewise([](float a) -> double { return a; }),
                         {out, value}),
                  rounding);
    }
    if (flush && to == kF32) d.Emit(FlushSubnormal(kF32), {out, out});
    if (d.Take("sat")) d.Emit(Saturate(to), {out, out});
  }
}

// To the nearest, and away from zero on a tie. An infinity or a NaN only loses its last bits.
uint32_t RoundToTf32(uint32_t bits) {
  return (std::isfinite(std::bit_cast<float>(bits)) ? bits + 0x1000 : bits) & ~0x1fffu;
}

}  // namespace

Register EmitNarrowing(Decoder& d, Type to, Type from, std::array<Register, 2> values, int rounding,
                       bool finite) {
  const bool is_half = to.kind == Type::kHalf, saturate = d.Take("sat"), relu = d.Take("relu");
  const Register out = d.Out(0, to);
  for (int i = 0; i < to.bits / 16; ++i) {
    Register value = values[i];
    if (saturate) value = d.Compute(Saturate(from), {value});
    if (relu)
      value = d.Compute(ForFloat(from, LANEWISE([](T a) { return a <= 0 ? 0 : a; })), {value});
    values[i] = to.bits == 16 ? out : d.Temporary();
    SetRounding(d.Emit(is_half ? Narrow<Half>(from, rounding) : Narrow<Bfloat>(from, rounding),
                       {values[i], value}),
                rounding);
    if (finite) {
      d.Emit(
          Lanewise([](uint32_t h, uint32_t infinity) { return h - ((h & 0x7fff) == infinity); }),
          {values[i], values[i], d.Constant(is_half ? Half::kInfinity : Bfloat::kInfinity, kB32)});
    }
  }
  if (to.bits == 32) {
    d.Emit(Lanewise([](uint32_t high, uint32_t low) { return high << 16 | low; }),
           {out, values[0], values[1]});
  }
  return out;
}

Register WidenHalf(Decoder& d, Register halves, Type type, bool high) {
  if (high) halves = d.Compute(Lanewise([](uint32_t a) { return a >> 16; }), {halves});
  return d.Compute(type.kind == Type::kHalf ? Lanewise([](uint16_t a) { return Half::Widen(a); })
                                            : Lanewise([](uint32_t a) { return a << 16; }),
                   {halves});
}

bool DecodeConvert(Decoder& d) {
  if (d.opcode() != "cvt") return false;
  if (d.Take("tf32")) {
    if (!d.Take("rna") || !d.Take("f32")) d.Refuse();
    d.EmitSimple(Lanewise([](uint32_t a) { return RoundToTf32(a); }), kB32, {kF32});
    return true;
  }
  const Type to = d.TakeType(), from = d.TakeType();
  if (!from.is_integer()) {
    ConvertFromFloat(d, to, from);
  } else if (to.is_integer()) {
    ConvertInteger(d, to, from);
  } else {
    ConvertFromInteger(d, to, from);
  }
  return true;
}

}  // namespace crossfuse::cudasim
