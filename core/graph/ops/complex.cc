// Complex arithmetic on pairs of reals. The inverse functions are Kahan's, from "Branch Cuts for
// Complex Elementary Functions", in which the sign of a zero picks the side of a cut.
// Infinities and NaNs follow annex G of the C standard.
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

Pair Choose(Term condition, Pair a, Pair b) {
  return {If(condition, a.x, b.x), If(condition, a.y, b.y)};
}

Term WithSign(Term size, Term sign) { return Call(Op::kCopysign, size, sign); }
Term IsInfinite(Term x) { return Is(Abs(x), kInfinity); }
// Beside such a number 1 is nothing in any type, and its square may overflow.
Term IsHuge(Pair z) { return (1e18 < Abs(z.x)) | (1e18 < Abs(z.y)); }

// A product in which a factor of zero wins over an infinity or a NaN.
Term Scale(Term size, Term factor) {
  return If(Is(factor, 0), WithSign(size.Constant(1), size), size) * factor;
}

// The same for a size that grows as share * exp(|x|). It may overflow where the product does not.
Term Grow(Term size, Term factor, Term x, double share) {
  const Term root = Exp(Abs(x) * 0.25);
  Term late = factor * WithSign(x.Constant(share), size);
  for (int i = 0; i < 4; ++i) late = Scale(root, late);
  return If(IsInfinite(size), late, Scale(size, factor));
}

// An infinity stays one when it is turned by an angle that has no cosine.
Term Turned(Term x, Term angle, Term real) {
  return If(IsInfinite(x), If(Abs(angle) < kInfinity, real, kInfinity), real);
}

Pair Sqrt(Pair z) {
  // Neither the sum overflows, nor does a subnormal number lose a bit.
  const Term is_huge = IsHuge(z), before = If(is_huge, z.x.Constant(0.125), 8);
  const Term sum = Abs(z.x) * before + Call(Op::kHypot, z.x * before, z.y * before);
  const Term larger = Sqrt(sum) * If(is_huge, z.x.Constant(2), 0.25);
  const Term smaller = If(Is(larger, 0), 0, Abs(z.y) / larger * 0.5), is_left = z.x < 0;
  return Choose(IsInfinite(z.y), {Abs(z.y), z.y},
                {If(is_left, smaller, larger), WithSign(If(is_left, larger, smaller), z.y)});
}

Pair Exp(Pair z) {
  const Term size = Exp(z.x), vanishes = Is(z.x, -kInfinity);
  return {If(vanishes, 0, Turned(z.x, z.y, Grow(size, Cos(z.y), z.x, 1))),
          If(vanishes, 0, Grow(size, Sin(z.y), z.x, 1))};
}

Pair Expm1(Pair z) {
  const Term half = Sin(z.y * 0.5);
  return {Call(Op::kExpm1, z.x) * Cos(z.y) - 2 * half * half, Exp(z.x) * Sin(z.y)};
}

Pair Log(Pair z) {
  const Term is_huge = IsHuge(z), scale = If(is_huge, z.x.Constant(0.5), 1);
  const Term log = Log(Call(Op::kHypot, z.x * scale, z.y * scale));
  return {If(is_huge, log + std::numbers::ln2, log), Call(Op::kAtan2, z.y, z.x)};
}

Pair Log1p(Pair z) {
  const Pair plain = Log(z + 1);
  const Term near = Call(Op::kLog1p, z.x * (z.x + 2) + z.y * z.y) * 0.5;
  return {If(Abs(z.x) + Abs(z.y) < 0.5, near, plain.x), plain.y};
}

Pair Pow(Pair z, Pair exponent) { return Exp(exponent * Log(z)); }

// Either factor may be the zero that wins.
Term TimesSinh(Term factor, Term x) {
  const Term sinh = Call(Op::kSinh, x);
  return If(Is(x, 0), Scale(factor, sinh), Grow(sinh, factor, x, 0.5));
}
Term TimesCosh(Term factor, Term x) { return Grow(Call(Op::kCosh, x), factor, x, 0.5); }

Pair Sinh(Pair z) { return {Turned(z.x, z.y, TimesSinh(Cos(z.y), z.x)), TimesCosh(Sin(z.y), z.x)}; }
Pair Cosh(Pair z) { return {Turned(z.x, z.y, TimesCosh(Cos(z.y), z.x)), TimesSinh(Sin(z.y), z.x)}; }

Pair Tanh(Pair z) {
  const Term x = Call(Op::kMin, Call(Op::kMax, z.x, -22), 22), sinh = Call(Op::kSinh, x);
  const Term tan = Call(Op::kTan, z.y), scaled = (1 + tan * tan) * sinh, bottom = 1 + scaled * sinh;
  const Term real = scaled * Call(Op::kCosh, x) / bottom, zero = z.x.Constant(0);
  return Choose(IsInfinite(z.x), {WithSign(z.x.Constant(1), z.x), WithSign(zero, tan)},
                {If(Is(z.x, 0), z.x, real), If(Is(z.y, 0), z.y, tan / bottom)});
}

Pair Asin(Pair z) {
  const Pair a = Sqrt(-z + 1), b = Sqrt(z + 1);
  const Term real = If(Is(z.x, 0), z.x, Call(Op::kAtan2, z.x, a.x * b.x - a.y * b.y));
  return Choose(IsHuge(z),
                {Call(Op::kAtan2, z.x, Abs(z.y)), WithSign(Log(z).x + std::numbers::ln2, z.y)},
                {real, Call(Op::kAsinh, a.x * b.y - a.y * b.x)});
}

Pair Acosh(Pair z) {
  const Pair a = Sqrt(z + -1), b = Sqrt(z + 1);
  const Term right_angle = WithSign(z.x.Constant(std::numbers::pi / 2), If(Is(z.y, z.y), z.y, 1));
  return Choose(IsHuge(z), Log(z) + std::numbers::ln2,
                {Call(Op::kAsinh, a.x * b.x + a.y * b.y),
                 If(Is(z.x, 0), right_angle, 2 * Call(Op::kAtan2, a.y, b.x))});
}

Pair Acos(Pair z) {
  const Pair turned = Acosh(z);
  return {Abs(turned.y), -WithSign(turned.x, z.y)};
}

Pair Atanh(Pair z) {
  const Pair near = (Log1p(z) - Log1p(-z)) * 0.5;
  const Term half = Call(Op::kHypot, z.x * 0.5, z.y * 0.5);
  const Term fading =
      If(IsInfinite(half), WithSign(z.x.Constant(0), z.x), z.x / half / half * 0.25);
  const Term right_angle = WithSign(z.x.Constant(std::numbers::pi / 2), z.y);
  return Choose(IsHuge(z), {fading, If(Is(z.y, z.y) & Is(half, half), right_angle, kNan)},
                {If(Is(z.x, 0), z.x, near.x), near.y});
}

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
    case Op::kSin: return TimesI(Sinh(OverI(z)));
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
