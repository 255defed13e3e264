// Complex arithmetic on pairs of reals. The inverse functions are Kahan's, from "Branch Cuts for
// Complex Elementary Functions", in which the sign of a zero picks the side of a cut.
#include <numbers>

#include "absl/strings/str_cat.h"
#include "graph/ops/term.h"

namespace crossfuse::ops {
namespace {

struct Pair {
  Term x, y;
};

Pair operator-(Pair z) { return {-z.x, -z.y}; }
Pair operator+(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }
Pair operator-(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }
Pair operator+(Pair z, double real) { return {z.x + real, z.y}; }
Pair operator*(Pair z, double real) { return {z.x * real, z.y * real}; }
Pair operator*(Pair a, Pair b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }
Pair TimesI(Pair z) { return {-z.y, z.x}; }
Pair OverI(Pair z) { return {z.y, -z.x}; }

// Smith's method, which squares nothing and so does not overflow early.
Pair operator/(Pair a, Pair b) {
  const Term is_flat = Abs(b.y) <= Abs(b.x), is_zero = Is(b.x, 0) & Is(b.y, 0);
  const Term large = If(is_flat, b.x, b.y), small = If(is_flat, b.y, b.x);
  const Term ratio = small / large, scale = 1 / (large + small * ratio);
  const Term x = If(is_flat, a.x + a.y * ratio, a.x * ratio + a.y);
  const Term y = If(is_flat, a.y - a.x * ratio, a.y * ratio - a.x);
  return {If(is_zero, a.x * kInfinity, x * scale), If(is_zero, a.y * kInfinity, y * scale)};
}

// A product in which a factor of zero wins over one that has overflowed.
Term Scale(Term size, Term factor) {
  return If(Is(factor, 0), Call(Op::kCopysign, size.Constant(1), size), size) * factor;
}

Pair Sqrt(Pair z) {
  const Term larger = Sqrt(Abs(z.x) * 0.5 + Call(Op::kHypot, z.x * 0.5, z.y * 0.5));
  const Term smaller = If(Is(larger, 0), 0, Abs(z.y) / larger * 0.5);
  const Term is_left = z.x < 0, is_infinite = Is(Abs(z.y), kInfinity);
  return {If(is_infinite, kInfinity, If(is_left, smaller, larger)),
          If(is_infinite, z.y, Call(Op::kCopysign, If(is_left, larger, smaller), z.y))};
}

Pair Exp(Pair z) {
  const Term size = Exp(z.x), vanishes = Is(z.x, -kInfinity);
  return {If(vanishes, 0, size * Cos(z.y)), If(vanishes, 0, Scale(size, Sin(z.y)))};
}

Pair Expm1(Pair z) {
  const Term half = Sin(z.y * 0.5);
  return {Call(Op::kExpm1, z.x) * Cos(z.y) - 2 * half * half, Exp(z.x) * Sin(z.y)};
}

Pair Log(Pair z) { return {Log(Call(Op::kHypot, z.x, z.y)), Call(Op::kAtan2, z.y, z.x)}; }

Pair Log1p(Pair z) {
  const Pair plain = Log(z + 1);
  const Term near = Call(Op::kLog1p, z.x * (z.x + 2) + z.y * z.y) * 0.5;
  return {If(Abs(z.x) + Abs(z.y) < 0.5, near, plain.x), plain.y};
}

Pair Pow(Pair z, Pair exponent) { return Exp(exponent * Log(z)); }

Pair Sinh(Pair z) {
  return {Scale(Cos(z.y), Call(Op::kSinh, z.x)), Scale(Call(Op::kCosh, z.x), Sin(z.y))};
}

Pair Cosh(Pair z) {
  return {Call(Op::kCosh, z.x) * Cos(z.y), Scale(Call(Op::kSinh, z.x), Sin(z.y))};
}

Pair Tanh(Pair z) {
  const Term x = Call(Op::kMin, Call(Op::kMax, z.x, -22), 22), sinh = Call(Op::kSinh, x);
  const Term tan = Call(Op::kTan, z.y), scaled = (1 + tan * tan) * sinh, bottom = 1 + scaled * sinh;
  return {scaled * Call(Op::kCosh, x) / bottom, tan / bottom};
}

Pair Asin(Pair z) {
  const Pair a = Sqrt(-z + 1), b = Sqrt(z + 1);
  return {Call(Op::kAtan2, z.x, a.x * b.x - a.y * b.y), Call(Op::kAsinh, a.x * b.y - a.y * b.x)};
}

Pair Acos(Pair z) {
  const Pair a = Sqrt(-z + 1), b = Sqrt(z + 1);
  return {2 * Call(Op::kAtan2, a.x, b.x), Call(Op::kAsinh, b.x * a.y - b.y * a.x)};
}

Pair Acosh(Pair z) {
  const Pair a = Sqrt(z + -1), b = Sqrt(z + 1);
  return {Call(Op::kAsinh, a.x * b.x + a.y * b.y), 2 * Call(Op::kAtan2, a.y, b.x)};
}

Pair Atanh(Pair z) { return (Log1p(z) - Log1p(-z)) * 0.5; }

std::optional<Pair> Compute(Op op, Pair z, Pair w) {
  switch (op) {
    case Op::kAdd: return z + w;
    case Op::kSub: return z - w;
    case Op::kMul: return z * w;
    case Op::kDiv: return z / w;
    case Op::kPow: return Pow(z, w);
    case Op::kNeg: return -z;
    case Op::kSqrt: return Sqrt(z);
    case Op::kRsqrt: return Pair{z.x.Constant(1), z.x.Constant(0)} / Sqrt(z);
    case Op::kExp: return Exp(z);
    case Op::kExp2: return Exp(z * std::numbers::ln2);
    case Op::kExpm1: return Expm1(z);
    case Op::kLog: return Log(z);
    case Op::kLog2: return Log(z) * std::numbers::log2e;
    case Op::kLog10: return Log(z) * std::numbers::log10e;
    case Op::kLog1p: return Log1p(z);
    case Op::kSin: return OverI(Sinh(TimesI(z)));
    case Op::kCos: return Cosh(TimesI(z));
    case Op::kTan: return OverI(Tanh(TimesI(z)));
    case Op::kSinh: return Sinh(z);
    case Op::kCosh: return Cosh(z);
    case Op::kTanh: return Tanh(z);
    case Op::kAsin: return Asin(z);
    case Op::kAcos: return Acos(z);
    case Op::kAtan: return OverI(Atanh(TimesI(z)));
    case Op::kAsinh: return OverI(Asin(TimesI(z)));
    case Op::kAcosh: return Acosh(z);
    case Op::kAtanh: return Atanh(z);
    default: return std::nullopt;
  }
}

}  // namespace

Complex ApplyComplex(Graph& g, Op op, const std::vector<Complex>& operands) {
  const absl::string_view name = Info(op).name;
  if (std::ssize(operands) != Info(op).arity) {
    return {g.Fail(name, absl::StrCat("it takes ", Info(op).arity, " operands")), {}};
  }
  const auto pair = [&](const Complex& z) {
    if (!IsFloat(g.dtype(z.real))) g.Fail(name, "the parts of a complex number are floats");
    return Pair{{&g, Widen(g, z.real)}, {&g, Widen(g, z.imag)}};
  };
  const Pair first = pair(operands.front());
  const std::optional<Pair> result = Compute(op, first, pair(operands.back()));
  if (!result) return {g.Fail(name, "it does not take complex numbers"), {}};
  const Shape shape = BroadcastShapes(g.shape(result->x.value), g.shape(result->y.value));
  const DType dtype = g.dtype(operands[0].real);
  return {Full(g, shape, result->x, dtype), Full(g, shape, result->y, dtype)};
}

}  // namespace crossfuse::ops
