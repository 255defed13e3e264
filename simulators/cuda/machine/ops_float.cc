// Floating-point arithmetic. Rounded instructions are exact. The .approx ones are computed more
// accurately than a GPU computes them, so their last bits differ from a GPU's.

#include <cfenv>
#include <cmath>

#include "machine/decoder.h"
#include "machine/lanewise.h"

namespace crossfuse::cudasim {
namespace {

template <typename T>
constexpr T kSignBit = T{1} << (8 * sizeof(T) - 1);

// The mode is the instruction's `immediate`.
void WithRounding(Warp& warp, const Instruction& instruction, Mask lanes) {
  std::fesetround(static_cast<int>(instruction.immediate));
  instruction.inner(warp, instruction, lanes);
  std::fesetround(FE_TONEAREST);
}

// A number wins over a NaN, and -0 is less than +0.
template <typename T>
T Minimum(T a, T b) {
  const T either = std::bit_cast<T>(std::bit_cast<Cell<T>>(a) | std::bit_cast<Cell<T>>(b));
  return a == b ? either : (a < b || std::isnan(b)) ? a : b;
}

template <typename T>
T Maximum(T a, T b) {
  return -Minimum(-a, -b);
}

// Unlike the host's exp2, this vectorizes. Its relative error before the last rounding is 1e-11.
float Exp2(float x) {
  constexpr double kShifter = 0x1.8p52;
  const double clamped = x < -160 ? -160 : x > 130 ? 130 : x;
  const double shifted = clamped + kShifter;
  const double t = (clamped - (shifted - kShifter)) * M_LN2;
  double sum = 1.0 / 362880;
  for (double c : {1.0 / 40320, 1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, .5, 1., 1.}) {
    sum = sum * t + c;
  }
  return sum * std::bit_cast<double>((std::bit_cast<uint64_t>(shifted) + 1023) << 52);
}

// The .approx.ftz.f64 instructions see and produce only a double's upper word.
double UpperWord(double x) {
  return x != x ? std::bit_cast<double>(uint64_t{kCanonicalNan} << 32)
                : std::bit_cast<double>(std::bit_cast<uint64_t>(x) >> 32 << 32);
}

struct Operation {
  Handler handler = nullptr;
  int sources = 0;  // Zero for an opcode that is not arithmetic.
};

// With .NaN, a NaN wins over a number.
template <bool kMaximum>
Handler TakeExtremum(Decoder& d, Type type) {
  return ForFloat(type, [nan_wins = d.Take("NaN")]<typename T>() {
    constexpr auto kPick = kMaximum ? Maximum<T> : Minimum<T>;
    if (!nan_wins) return Lanewise([](T a, T b) { return kPick(a, b); });
    return Lanewise([](T a, T b) -> T { return std::isunordered(a, b) ? NAN : kPick(a, b); });
  });
}

Operation TakeOperation(Decoder& d, Type type, bool flush) {
  const std::string_view op = d.opcode();
  const bool approximate = d.Take("approx");
  if (op == "add") return {ForFloat(type, LANEWISE([](T a, T b) { return a + b; })), 2};
  if (op == "sub") return {ForFloat(type, LANEWISE([](T a, T b) { return a - b; })), 2};
  if (op == "mul") return {ForFloat(type, LANEWISE([](T a, T b) { return a * b; })), 2};
  if (op == "fma" || op == "mad") {
    return {ForFloat(type, LANEWISE([](T a, T b, T c) { return std::fma(a, b, c); })), 3};
  }
  if (op == "min") return {TakeExtremum<false>(d, type), 2};
  if (op == "max") return {TakeExtremum<true>(d, type), 2};
  if (op == "neg") return {ForCell(type, LANEWISE([](T a) { return a ^ kSignBit<T>; })), 1};
  if (op == "abs") return {ForCell(type, LANEWISE([](T a) { return a & ~kSignBit<T>; })), 1};
  if (op == "copysign") {
    return {
        ForCell(type, LANEWISE([](T a, T b) { return (a & kSignBit<T>) | (b & ~kSignBit<T>); })),
        2};
  }
  if (op == "div" && approximate) {
    // It multiplies by a reciprocal, which is zero for the largest divisors.
    return {Lanewise([](float a, float b) {
              return std::fabs(b) > 0x1p126f ? a * std::copysign(0.f, b) : a / b;
            }),
            2};
  }
  if (op == "div") {
    d.Take("full");
    return {ForFloat(type, LANEWISE([](T a, T b) { return a / b; })), 2};
  }
  if (approximate && flush && type == kF64) {
    if (op == "rcp") return {Lanewise([](double a) { return UpperWord(1 / UpperWord(a)); }), 1};
    if (op == "rsqrt") {
      return {Lanewise([](double a) { return UpperWord(1 / std::sqrt(UpperWord(a))); }), 1};
    }
  }
  if (op == "rcp") return {ForFloat(type, LANEWISE([](T a) { return 1 / a; })), 1};
  if (op == "sqrt") return {ForFloat(type, LANEWISE([](T a) { return std::sqrt(a); })), 1};
  if (op == "rsqrt") {
    return {ForFloat(type, LANEWISE([](T a) -> T { return 1 / std::sqrt(double{a}); })), 1};
  }
  if (op == "ex2") {
    return {type == kF32 ? Lanewise([](float a) { return Exp2(a); })
                         : Lanewise([](double a) { return std::exp2(a); }),
            1};
  }
  if (op == "lg2") return {Lanewise([](float a) { return std::log2(a); }), 1};
  if (op == "sin") return {Lanewise([](float a) { return std::sin(a); }), 1};
  if (op == "cos") return {Lanewise([](float a) { return std::cos(a); }), 1};
  if (op == "tanh") return {ForFloat(type, LANEWISE([](T a) { return std::tanh(a); })), 1};
  return {};
}

// 16-bit arithmetic is done in double, one half of a pair at a time, and rounded once.
void DecodeHalfArithmetic(Decoder& d, Type type, bool flush) {
  if (d.opcode() == "neg" || d.opcode() == "abs") {
    const Register a = d.FlushedIn(1, type, flush);
    d.Emit(d.opcode() == "neg" ? Lanewise([](uint32_t x) { return x ^ 0x80008000; })
                               : Lanewise([](uint32_t x) { return x & 0x7fff7fff; }),
           {d.Out(0, type), a});
    return;
  }
  Operation operation = TakeOperation(d, kF64, false);
  if (d.opcode() == "fma") {
    operation.handler =
        Lanewise([](double a, double b, double c) { return simulator::SumToOdd(a * b, c); });
  }
  if (d.operand_count() != operation.sources + 1) d.Refuse();
  d.Take("rn");
  const int halves = type.bits / 16;
  std::array<Register, 2> results = {};
  for (int half = 0; half < halves; ++half) {
    Register in[3] = {};
    for (int i = 0; i < operation.sources; ++i) {
      in[i] = d.Compute(Lanewise([](float a) -> double { return a; }),
                        {WidenHalf(d, d.FlushedIn(i + 1, type, flush), type, half == 1)});
    }
    results[halves - 1 - half] = d.Compute(operation.handler, {in[0], in[1], in[2]});
  }
  const Register out = EmitNarrowing(d, type, kF64, results, FE_TONEAREST, /*finite=*/false);
  if (flush) d.Emit(FlushSubnormal(type), {out, out});
}

// Two floats in a 64-bit register, from sm_100 on.
void DecodeFloatPair(Decoder& d) {
  const bool flush = d.Take("ftz");
  const int rounding = TakeRounding(d);
  const Operation operation = TakeOperation(d, kF32, flush);
  Register halves[2];
  for (int half = 0; half < 2; ++half) {
    Register in[3] = {};
    for (int i = 0; i < operation.sources; ++i) {
      in[i] = d.Compute(Lanewise([](uint64_t a, uint32_t shift) -> uint32_t { return a >> shift; }),
                        {d.In(i + 1, kB64), d.Constant(32 * half, kB32)});
      if (flush) d.Emit(FlushSubnormal(kF32), {in[i], in[i]});
    }
    halves[half] = d.Temporary();
    SetRounding(d.Emit(operation.handler, {halves[half], in[0], in[1], in[2]}), rounding);
    if (flush) d.Emit(FlushSubnormal(kF32), {halves[half], halves[half]});
  }
  d.Emit(Lanewise([](uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }),
         {d.Out(0, kB64), halves[0], halves[1]});
}

Handler TakeTest(Decoder& d, Type type) {
  return d.TakeMatch<Handler>(
      {{"finite", ForFloat(type, LANEWISE([](T a) { return std::isfinite(a); }))},
       {"infinite", ForFloat(type, LANEWISE([](T a) { return std::isinf(a); }))},
       {"number", ForFloat(type, LANEWISE([](T a) { return a == a; }))},
       {"notanumber", ForFloat(type, LANEWISE([](T a) { return a != a; }))},
       {"normal", ForFloat(type, LANEWISE([](T a) { return std::isnormal(a) || a == 0; }))},
       {"subnormal",
        ForFloat(type, LANEWISE([](T a) { return std::fpclassify(a) == FP_SUBNORMAL; }))}});
}

template <uint32_t kExponent>
Handler FlushHalves() {
  return Lanewise([](uint32_t a) {
    const bool low = a & kExponent, high = a >> 16 & kExponent;
    return a & ((low ? 0xffff : 0x8000) | (high ? 0xffff0000 : 0x80000000));
  });
}

}  // namespace

int TakeRounding(Decoder& d) {
  return d.TakeMatch(
      {{"rn", FE_TONEAREST}, {"rz", FE_TOWARDZERO}, {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD}},
      FE_TONEAREST);
}

void SetRounding(Instruction& instruction, int rounding) {
  if (rounding == FE_TONEAREST) return;
  instruction.inner = std::exchange(instruction.handler, WithRounding);
  instruction.immediate = rounding;
}

Handler FlushSubnormal(Type type) {
  if (type == kF32) return Lanewise([](uint32_t a) { return a & 0x7f800000 ? a : a & 0x80000000; });
  if (type == kF64) return Lanewise([](uint64_t a) { return a << 1 >> 53 ? a : a >> 63 << 63; });
  if (type.kind == Type::kHalf) return FlushHalves<Half::kInfinity>();
  return type.kind == Type::kBfloat ? FlushHalves<Bfloat::kInfinity>() : nullptr;
}

Handler Saturate(Type type) {
  return ForFloat(type, LANEWISE([](T a) -> T { return a > 1 ? 1 : a > 0 ? a : 0; }));
}

Handler TakeFloatComparison(Decoder& d, Type type) {
#define COMPARISON(modifier, test) \
  if (d.Take(modifier)) return ForFloat(type, LANEWISE([](T a, T b) -> bool { return test; }))
  COMPARISON("eq", a == b);
  COMPARISON("ne", std::islessgreater(a, b));
  COMPARISON("lt", a < b);
  COMPARISON("le", a <= b);
  COMPARISON("gt", a > b);
  COMPARISON("ge", a >= b);
  COMPARISON("equ", !std::islessgreater(a, b));
  COMPARISON("neu", a != b);
  COMPARISON("ltu", !(a >= b));
  COMPARISON("leu", !(a > b));
  COMPARISON("gtu", !(a <= b));
  COMPARISON("geu", !(a < b));
  COMPARISON("num", !std::isunordered(a, b));
  COMPARISON("nan", std::isunordered(a, b));
#undef COMPARISON
  return nullptr;
}

bool DecodeFloat(Decoder& d) {
  if (d.Take("f32x2")) {
    DecodeFloatPair(d);
    return true;
  }
  const std::string_view op = d.opcode();
  const std::optional<Type> peeked = d.PeekType();
  if (!peeked || peeked->is_integer() || peeked == kPred || op == "mov" || op == "selp" ||
      op == "setp" || op == "set" || op == "slct") {
    return false;
  }
  const Type type = d.TakeType();
  if (op == "testp") {
    d.Emit(TakeTest(d, type), {d.Out(0, kPred), d.In(1, type)});
    return true;
  }
  const bool flush = d.Take("ftz");
  if (type.is_half()) {
    DecodeHalfArithmetic(d, type, flush);
    return true;
  }
  const Operation operation = TakeOperation(d, type, flush);
  // From sm_100 on, min and max may have a third source.
  const bool folds = (op == "min" || op == "max") && d.operand_count() == 4;
  if (d.operand_count() != operation.sources + folds + 1) d.Refuse();
  Register in[3] = {};
  for (size_t i = 1; i < d.operand_count(); ++i) in[i - 1] = d.FlushedIn(i, type, flush);
  if (folds) in[1] = d.Compute(operation.handler, {in[1], in[2]});
  const Register out = d.Out(0, type);
  SetRounding(d.Emit(operation.handler, {out, in[0], in[1], in[2]}), TakeRounding(d));
  if (flush) d.Emit(FlushSubnormal(type), {out, out});
  if (d.Take("sat")) d.Emit(Saturate(type), {out, out});
  return true;
}

}  // namespace crossfuse::cudasim
