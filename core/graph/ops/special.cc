// Special functions. Kernels do not branch, so each computes all of its few pieces and picks one.
// A piece is a smooth remainder, from series.inc, times what carries the function's singularities.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "graph/ops/term.h"

namespace crossfuse::ops {
namespace {

using std::numbers::pi;
using std::numbers::sqrt2;

struct Series {
  double low, high;
  std::array<double, 44> terms;
};
#include "graph/ops/series.inc"

bool IsDouble(Term x) { return x.dtype() == DType::kF64; }

// The highest power's coefficient is last.
Term Polynomial(absl::Span<const double> coefficients, Term x) {
  Term sum = x.Constant(coefficients.back());
  for (size_t k = coefficients.size() - 1; k-- > 0;) sum = Call(Op::kFma, sum, x, coefficients[k]);
  return sum;
}

// Takes the terms that x's type can resolve, as powers, which need half the operations.
Term Sum(const Series& series, Term x) {
  const double least = std::ldexp(std::abs(series.terms[0]), IsDouble(x) ? -54 : -26);
  size_t count = series.terms.size();
  while (std::abs(series.terms[count - 1]) < least) --count;
  std::vector<double> powers(count), chebyshev(count + 1), previous(count + 1);
  chebyshev[0] = 1;
  for (size_t k = 0; k < count; ++k) {
    for (size_t i = 0; i <= k; ++i) powers[i] += series.terms[k] * chebyshev[i];
    for (size_t i = 0; i <= k + 1; ++i) {
      previous[i] = (i > 0 ? (k > 0 ? 2 : 1) * chebyshev[i - 1] : 0) - previous[i];
    }
    chebyshev.swap(previous);
  }
  const double width = series.high - series.low;
  return Polynomial(powers, Call(Op::kFma, x, 2 / width, -(series.high + series.low) / width));
}

// erfinv(x), given also 1 - x^2, which a caller can find without cancellation.
Term InverseErf(Term x, Term complement) {
  const Term w = -Log(complement), root = Sqrt(w);
  const Term tail = If(Is(complement, 0), kInfinity, Sum(kErfinvTail, 1 / Sqrt(root)) * root);
  return x * If(w < 8, Sum(kErfinvCenter, w), tail);
}

Term Erfinv(Term x) { return InverseErf(x, (1 - x) * (1 + x)); }
Term Erfcinv(Term x) { return InverseErf(1 - x, x * (2 - x)); }
Term Ndtri(Term p) { return InverseErf(2 * p - 1, 4 * p * (1 - p)) * sqrt2; }

Term ErfcxOfPositive(Term x) { return Sum(kErfcx, 4 / (x + 4)) / (x + 0.5); }

Term Erfcx(Term x) {
  const Term mirrored = ErfcxOfPositive(Abs(x));
  return If(x < 0, 2 * Exp(x * x) - mirrored, mirrored);
}

Term LogNdtr(Term x) {
  const Term t = x * (1 / sqrt2);
  const Term tail = Log(ErfcxOfPositive(-t) * 0.5) - t * t;
  return If(x < -1, tail, Call(Op::kLog1p, Call(Op::kErfc, t) * -0.5));
}

// Bessel functions of order 0 or 1.

template <int kOrder>
Term ScaledI(Term x) {
  const Term size = Abs(x), far = Sum(kOrder ? kI1Far : kI0Far, 1 / size) / Sqrt(size);
  if (kOrder == 0) return If(size <= 8, Sum(kI0Near, size), far);
  return Call(Op::kCopysign, If(size <= 8, Sum(kI1Near, size) * size / (1 + size), far), x);
}

template <int kOrder>
Term BesselI(Term x) {
  return Exp(Abs(x)) * ScaledI<kOrder>(x);
}

template <int kOrder, bool kScaled>
Term BesselK(Term x) {
  const Term square = x * x, log = If(x < 1, Log(x) - std::numbers::ln2, Log(x * 0.5));
  const Term near = kOrder ? Sum(kK1Near, square) / x + log * x * Sum(kI1OfSquare, square)
                           : Sum(kK0Near, square) - log * Sum(kI0OfSquare, square);
  const Term far = Sum(kOrder ? kK1Far : kK0Far, 1 / x) / Sqrt(x);
  const Term value = kScaled ? If(x <= 2, near * Exp(x), far) : If(x <= 2, near, far * Exp(-x));
  return If(Is(x, 0), kInfinity, value);
}

// Hankel's form for x above 5. Its phase is x less so many eighths of a turn, and is never rounded.
Term Wave(int order, int eighths, Term x) {
  const Term inverse = 1 / x, square = inverse * inverse, sin = Sin(x), cos = Cos(x);
  const double shift_cos = std::cos(eighths * pi / 4), shift_sin = std::sin(eighths * pi / 4);
  const Term p = Sum(order ? kP1 : kP0, square), q = Sum(order ? kQ1 : kQ0, square) * inverse;
  return (p * (cos * shift_cos + sin * shift_sin) - q * (sin * shift_cos - cos * shift_sin)) *
         Sqrt(inverse * (2 / pi));
}

Term J0(Term x) { return If(Abs(x) <= 5, Sum(kJ0Near, x * x), Wave(0, 1, Abs(x))); }

Term J1(Term x) {
  const Term far = Wave(1, 3, Abs(x));
  return If(Abs(x) <= 5, x * Sum(kJ1Near, x * x), If(x < 0, -far, far));
}

Term Y0(Term x) {
  const Term square = x * x;
  return If(x <= 5, Sum(kY0Near, square) + 2 / pi * Log(x) * Sum(kJ0Near, square), Wave(0, 3, x));
}

Term Y1(Term x) {
  const Term square = x * x, singular = Log(x) * x * Sum(kJ1Near, square) - 1 / x;
  const Term near = x * Sum(kY1Near, square) + 2 / pi * singular;
  return If(Is(x, 0), -kInfinity, If(x <= 5, near, Wave(1, 5, x)));
}

Term SphericalJ0(Term x) { return If(Is(x, 0), 1, If(Is(Abs(x), kInfinity), 0, Sin(x) / x)); }

Term AiryAi(Term x) {
  const Term root = Sqrt(Abs(x)), zeta = Abs(x) * root * (2.0 / 3), inverse = 1 / zeta;
  const Term square = inverse * inverse, phase = zeta - pi / 4;
  const Term wave = Sum(kAiryP, square) * Cos(phase) + Sum(kAiryQ, square) * inverse * Sin(phase);
  const Term far = If(x < 0, wave, Sum(kAiryDecay, inverse) * Exp(-zeta)) / Sqrt(root);
  return If(Is(x, kInfinity), kNan, If((-4 <= x) & (x <= 2), Sum(kAiryNear, x), far));
}

// The gamma function's relatives. Each adds its first terms one by one, and the rest by the
// Euler-Maclaurin formula.

constexpr double kBernoulli[] = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                 5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};  // B2, B4...
int FirstTerms(Term x) { return IsDouble(x) ? 12 : 5; }
int Corrections(Term x) { return IsDouble(x) ? 8 : 4; }
Term IsWhole(Term x) { return Is(x, Call(Op::kFloor, x)); }

Term Digamma(Term x) {
  const Term positive = If(x < 0, 1 - x, x), far = positive + FirstTerms(x), inverse = 1 / far;
  std::vector<double> coefficients = {0};
  for (int j = 0; j < Corrections(x); ++j) coefficients.push_back(kBernoulli[j] / (2 * j + 2));
  Term sum = Polynomial(coefficients, inverse * inverse) + inverse * 0.5;
  for (int k = FirstTerms(x); k-- > 0;) sum = sum + 1 / (k > 0 ? positive + k : positive);
  const Term value = Log(far) - sum;
  const Term tan = Call(Op::kTan, (x - Call(Op::kRound, x)) * pi);
  return If(x < 0, If(IsWhole(x), kNan, value - pi / tan), value);
}

// The sum of (q + k)^-s over all k >= 0, for q > 0. `power` raises to -s.
template <typename Power>
Term Hurwitz(Term s, Term q, Power power) {
  const Term far = q + FirstTerms(q), inverse = 1 / far, square = inverse * inverse;
  Term factor = s * inverse * 0.5, tail = far / (s - 1) + 0.5;
  for (int j = 0; j < Corrections(q); ++j) {
    tail = tail + factor * kBernoulli[j];
    factor =
        factor * ((s + (2 * j + 1)) * (s + (2 * j + 2)) / ((2 * j + 3) * (2 * j + 4))) * square;
  }
  const Term first = power(q), last = power(far);
  Term sum = If(Is(last, 0) & !Is(first, 0), 0, last * tail);  // The tail may have overflowed.
  for (int k = FirstTerms(q) - 1; k > 0; --k) sum = sum + power(q + k);
  return sum + first;
}

// For q below zero and a whole s, the terms below zero are the difference of two more such sums.
template <typename Power>
Term HurwitzAnywhere(Term s, Term q, Power power) {
  const Term fraction = q - Call(Op::kFloor, q), ceiling = Call(Op::kCeil, q);
  const Term above = Hurwitz(s, If(q < 0, fraction, q), power);
  const Term below = Hurwitz(s, ceiling - q, power) - Hurwitz(s, 1 - q, power);
  const Term both = If(IsWhole(s), If(IsWhole(s * 0.5), above + below, above - below), kNan);
  return If(q <= 0, If(IsWhole(q), kInfinity, both), above);
}

Term Trigamma(Term x) {
  const Term sin = Sin(x * pi);  // As PyTorch rounds it, which leaves the poles below zero finite.
  const Term sum =
      Hurwitz(x.Constant(2), If(x < 0.5, 1 - x, x), [](Term v) { return 1 / (v * v); });
  return If(x < 0.5, pi * pi / (sin * sin) - sum, If(Is(x, kInfinity), 0, sum));
}

Term WholePower(Term x, int exponent) {
  if (exponent == 1) return x;
  const Term even = WholePower(x * x, exponent / 2);
  return exponent % 2 ? even * x : even;
}

constexpr std::pair<absl::string_view, Term (*)(Term)> kFunctions[] = {
    {"erfinv", Erfinv},
    {"erfcinv", Erfcinv},
    {"erfcx", Erfcx},
    {"ndtri", Ndtri},
    {"log_ndtr", LogNdtr},
    {"digamma", Digamma},
    {"i0", BesselI<0>},
    {"i1", BesselI<1>},
    {"i0e", ScaledI<0>},
    {"i1e", ScaledI<1>},
    {"k0", BesselK<0, false>},
    {"k1", BesselK<1, false>},
    {"k0e", BesselK<0, true>},
    {"k1e", BesselK<1, true>},
    {"j0", J0},
    {"j1", J1},
    {"y0", Y0},
    {"y1", Y1},
    {"airy_ai", AiryAi},
    {"spherical_j0", SphericalJ0}};

Term WideFloat(Graph& g, absl::string_view op, Value x) {
  if (!IsFloat(g.dtype(x))) g.Fail(op, absl::StrCat("it takes floats, not ", g.Describe(x)));
  return {&g, Widen(g, x)};
}

}  // namespace

std::vector<absl::string_view> SpecialFunctions() {
  std::vector<absl::string_view> names;
  for (const auto& [name, function] : kFunctions) names.push_back(name);
  return names;
}

Value Special(Graph& g, absl::string_view name, Value x) {
  for (const auto& [known, function] : kFunctions) {
    if (known == name) return Convert(g, function(WideFloat(g, name, x)).value, g.dtype(x));
  }
  return g.Fail(name, "there is no such special function");
}

Value Polygamma(Graph& g, int order, Value x) {
  if (order < 0 || order > 170) return g.Fail("polygamma", "the order is not between 0 and 170");
  if (order == 0) return Special(g, "digamma", x);
  const Term q = WideFloat(g, "polygamma", x);
  if (order == 1) return Convert(g, Trigamma(q).value, g.dtype(x));
  double scale = 1;
  for (int k = 2; k <= order; ++k) scale *= -k;
  const auto power = [order](Term v) { return WholePower(1 / v, order + 1); };
  return Convert(g, (HurwitzAnywhere(q.Constant(order + 1), q, power) * scale).value, g.dtype(x));
}

Value Zeta(Graph& g, Value s, Value q) {
  const Term exponent = WideFloat(g, "zeta", s), negated = -exponent;
  const auto power = [&](Term v) { return Call(Op::kPow, v, negated); };
  const Term sum = HurwitzAnywhere(exponent, WideFloat(g, "zeta", q), power);
  return Convert(g, If(Is(exponent, 1), kInfinity, If(exponent < 1, kNan, sum)).value, g.dtype(s));
}

}  // namespace crossfuse::ops
