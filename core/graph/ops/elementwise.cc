// Broadcasting, and the composites that work element by element.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "crossfuse/ops.h"

namespace crossfuse::ops {
namespace {

// Whether C's remainder has the opposite sign to the divisor, where Python's has the same.
Value OpposesDivisor(Graph& g, Value remainder, Value divisor) {
  Value differ = Apply(g, Op::kXor, {Less(g, remainder, 0), Less(g, divisor, 0)});
  return Apply(g, Op::kAnd, {Apply(g, Op::kNe, {remainder, 0}), differ});
}

// Applies `compute` to the widened x, and rounds its result.
template <typename Function>
Value Widened(Graph& g, Value x, Function compute) {
  return Convert(g, compute(Widen(g, x)), g.dtype(x));
}

Value OnePlusExpOfNegative(Graph& g, Value x) {
  return Add(g, 1, Apply(g, Op::kExp, {Apply(g, Op::kNeg, {x})}));
}

struct Float8Layout {
  int mantissa_bits, bias, largest;  // The last is a code. The next code is infinity or NaN.
};
constexpr int kFloat8Magnitude = 0x7f;  // Also the code of NaN.

Float8Layout LayoutOf(Float8 format) {
  return format == Float8::kE4M3FN ? Float8Layout{3, 7, 0x7e} : Float8Layout{2, 15, 0x7b};
}

}  // namespace

Value Operand::In(Graph& g, DType dtype) const {
  return value() ? *value() : g.Constant(std::get<Literal>(content_).CastTo(dtype));
}

Value Convert(Graph& g, Value x, DType dtype) { return g.dtype(x) == dtype ? x : g.Cast(x, dtype); }

Value Widen(Graph& g, Value x) { return Convert(g, x, ComputeType(g.dtype(x))); }

Value Full(Graph& g, const Shape& shape, Operand fill, DType dtype) {
  return BroadcastTo(g, Convert(g, fill.In(g, dtype), dtype), shape);
}

Value BroadcastTo(Graph& g, Value x, const Shape& shape) {
  if (g.node(x).shape == shape) return x;
  const int added = static_cast<int>(shape.size()) - g.rank(x);
  if (added < 0) {
    return g.Fail("broadcast", absl::StrCat(g.Describe(x), " does not fit rank ", shape.size()));
  }
  Dims dims(g.rank(x));
  std::iota(dims.begin(), dims.end(), added);
  return g.Broadcast(x, shape, dims);
}

Shape BroadcastShapes(const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  const Shape& other = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < other.size(); ++i) {
    Expr& size = shape[shape.size() - other.size() + i];
    if (size == 1) size = other[i];
  }
  return shape;
}

Value Apply(Graph& g, Op op, const std::vector<Operand>& operands) {
  Shape shape;
  std::optional<DType> dtype;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Value* value = operands[i].value();
    if (!value) continue;
    shape = BroadcastShapes(shape, g.shape(*value));
    if (!dtype && (op != Op::kSelect || i > 0)) dtype = g.dtype(*value);
  }
  if (!dtype) return g.Fail(Info(op).name, "numbers alone have no type");
  std::vector<Value> values;
  for (const Operand& operand : operands) {
    values.push_back(BroadcastTo(g, operand.In(g, *dtype), shape));
  }
  return g.Pointwise(op, std::move(values));
}

Value FloorDivide(Graph& g, Value a, Value b) {
  Value remainder = Apply(g, Op::kRem, {a, b});
  Value too_high = OpposesDivisor(g, remainder, b);
  Value quotient = Div(g, a, b);
  if (!IsFloat(g.dtype(a))) return Where(g, too_high, Sub(g, quotient, 1), quotient);

  // The rounded quotient may have crossed an integer. That of a - remainder is near the right one.
  Value near = Div(g, Sub(g, a, remainder), b);
  near = Where(g, too_high, Sub(g, near, 1), near);
  Value whole = Apply(g, Op::kFloor, {near});
  whole = Where(g, Less(g, 0.5, Sub(g, near, whole)), Add(g, whole, 1), whole);
  whole = Where(g, Equal(g, near, 0), Apply(g, Op::kCopysign, {0, quotient}), whole);
  return Where(g, Equal(g, b, 0), quotient, whole);
}

Value Remainder(Graph& g, Value a, Value b) {
  Value remainder = Apply(g, Op::kRem, {a, b});
  return Where(g, OpposesDivisor(g, remainder, b), Add(g, remainder, b), remainder);
}

Value TruncDivide(Graph& g, Value a, Value b) {
  Value quotient = Div(g, a, b);
  return IsFloat(g.dtype(a)) ? Apply(g, Op::kTrunc, {quotient}) : quotient;
}

Value Power(Graph& g, Value x, double exponent) {
  if (exponent == 0) return Full(g, g.shape(x), 1, g.dtype(x));
  if (exponent == 1) return x;
  if (exponent == 2) return Mul(g, x, x);
  if (exponent == 3) return Mul(g, Mul(g, x, x), x);
  if (IsFloat(g.dtype(x))) {
    if (exponent == 0.5) return Apply(g, Op::kSqrt, {x});
    if (exponent == -0.5) return Apply(g, Op::kRsqrt, {x});
    if (exponent == -1) return Div(g, 1, x);
    if (exponent == -2) return Div(g, 1, Mul(g, x, x));
  }
  return Apply(g, Op::kPow, {x, exponent});
}

Value IsNan(Graph& g, Value x) { return Apply(g, Op::kNe, {x, x}); }

Value IsInf(Graph& g, Value x) {
  if (!IsFloat(g.dtype(x))) return Full(g, g.shape(x), false, DType::kBool);
  return Equal(g, Apply(g, Op::kAbs, {x}), std::numeric_limits<double>::infinity());
}

Value SignBit(Graph& g, Value x) {
  return Less(g, IsFloat(g.dtype(x)) ? Apply(g, Op::kCopysign, {1, x}) : x, 0);
}

Value Sign(Graph& g, Value x) {
  const DType dtype = g.dtype(x);
  if (dtype == DType::kBool) return x;
  return Sub(g, g.Cast(Less(g, 0, x), dtype), g.Cast(Less(g, x, 0), dtype));
}

Value Lerp(Graph& g, Value from, Value to, Value weight) {
  Value a = Widen(g, from), b = Widen(g, to), w = Widen(g, weight);
  // Starting from the nearer end makes both ends exact.
  Value near_start = Less(g, Apply(g, Op::kAbs, {w}), 0.5);
  Value factor = Where(g, near_start, w, Sub(g, w, 1));
  Value result = Apply(g, Op::kFma, {factor, Sub(g, b, a), Where(g, near_start, a, b)});
  return Convert(g, result, g.dtype(from));
}

Value NextAfter(Graph& g, Value x, Value goal) {
  const DType dtype = g.dtype(x);
  if (!IsFloat(dtype)) return g.Fail("next_after", "it takes only floats");
  const int width = BitWidth(dtype);
  const DType integer = width == 64 ? DType::kI64 : width == 32 ? DType::kI32 : DType::kI16;
  Value outwards = Apply(g, Op::kXor, {Less(g, x, goal), SignBit(g, x)});
  Value step = Where(g, outwards, Full(g, {}, 1, integer), -1);
  Value moved = Add(g, g.Bitcast(x, integer), step);
  Value sign = Apply(g, Op::kAnd, {g.Bitcast(goal, integer), Literal::Lowest(integer).AsInt()});
  moved = g.Bitcast(Where(g, Equal(g, x, 0), Add(g, sign, 1), moved), dtype);
  Value unordered = Apply(g, Op::kOr, {IsNan(g, x), IsNan(g, goal)});
  return Where(g, unordered, std::nan(""), Where(g, Equal(g, x, goal), goal, moved));
}

Value Gcd(Graph& g, Value a, Value b) {
  if (!IsInteger(g.dtype(a))) return g.Fail("gcd", "it takes only integers");
  a = Apply(g, Op::kAbs, {a});
  b = Apply(g, Op::kAbs, {b});
  // Euclid's method with the nearest multiple, whose longest runs shrink by 1 + sqrt(2) a step.
  for (int steps = BitWidth(g.dtype(a)) * 4 / 5 + 2; steps > 0; --steps) {
    Value done = Equal(g, b, 0), divisor = Where(g, done, 1, b);
    Value rest = Apply(g, Op::kAbs, {Apply(g, Op::kRem, {a, divisor})});
    a = Where(g, done, a, b);
    b = Apply(g, Op::kMin, {rest, Sub(g, divisor, rest)});
  }
  return a;
}

Value EncodeFloat8(Graph& g, Value x, Float8 format, bool saturate) {
  if (format == Float8::kE8M0FNU) {
    Value bits = g.Bitcast(Apply(g, Op::kAbs, {Convert(g, x, DType::kF32)}), DType::kI32);
    // The smallest power is a subnormal f32, so the step above it is half as many bits.
    Value tie = Where(g, Less(g, bits, 1 << 23), Full(g, {}, 1 << 21, DType::kI32), 1 << 22);
    Value finite = Apply(g, Op::kMin, {bits, 0xff << 23});
    return g.Cast(Apply(g, Op::kShr, {Add(g, finite, tie), 23}), DType::kU8);
  }
  const auto [mantissa_bits, bias, largest] = LayoutOf(format);
  const int dropped = 23 - mantissa_bits;
  Value wide = Convert(g, x, DType::kF32), size = Apply(g, Op::kAbs, {wide});
  Value bits = g.Bitcast(size, DType::kI32);

  // Adding just under half a step, and one more if the kept part is odd, rounds to nearest even.
  Value odd = Apply(g, Op::kAnd, {Apply(g, Op::kShr, {bits, dropped}), 1});
  Value rebiased = Add(g, bits, (bias - 127) * (1 << 23) + (1 << (dropped - 1)) - 1);
  Value normal = Apply(g, Op::kShr, {Add(g, rebiased, odd), dropped});
  Value steps = Mul(g, size, std::ldexp(1.0, bias - 1 + mantissa_bits));
  Value subnormal = g.Cast(Apply(g, Op::kRound, {steps}), DType::kI32);

  Value code = Where(g, Less(g, size, std::ldexp(1.0, 1 - bias)), subnormal, normal);
  code = Apply(g, Op::kMin, {code, saturate ? largest : largest + 1});
  code = Where(g, IsNan(g, wide), kFloat8Magnitude, code);
  Value sign = Apply(g, Op::kAnd, {Apply(g, Op::kShr, {g.Bitcast(wide, DType::kI32), 24}), 0x80});
  return g.Cast(Apply(g, Op::kOr, {code, sign}), DType::kU8);
}

Value DecodeFloat8(Graph& g, Value bits, Float8 format) {
  if (g.dtype(bits) != DType::kU8) {
    return g.Fail("decode_float8", absl::StrCat("takes u8, not ", g.Describe(bits)));
  }
  if (format == Float8::kE8M0FNU) {
    Value power =
        Apply(g, Op::kMax, {Apply(g, Op::kShl, {g.Cast(bits, DType::kI32), 23}), 1 << 22});
    return Where(g, Equal(g, bits, 0xff), std::nan(""), g.Bitcast(power, DType::kF32));
  }
  // Put the fields where an f16 has them. Only the bias then differs.
  const Float8Layout layout = LayoutOf(format);
  Value code = g.Cast(bits, DType::kI16), size = Apply(g, Op::kAnd, {code, kFloat8Magnitude});
  Value half = Apply(g, Op::kOr,
                     {Apply(g, Op::kShl, {Sub(g, code, size), 8}),
                      Apply(g, Op::kShl, {size, 10 - layout.mantissa_bits})});
  Value value = Mul(g, Widen(g, g.Bitcast(half, DType::kF16)), std::ldexp(1.0, 15 - layout.bias));
  return Where(g, Equal(g, size, kFloat8Magnitude), std::nan(""), value);
}

Value Relu(Graph& g, Value x) { return Where(g, Less(g, x, 0), 0, x); }

Value Sigmoid(Graph& g, Value x) {
  return Widened(g, x, [&](Value v) { return Div(g, 1, OnePlusExpOfNegative(g, v)); });
}

Value Silu(Graph& g, Value x) {
  return Widened(g, x, [&](Value v) { return Div(g, v, OnePlusExpOfNegative(g, v)); });
}

Value Gelu(Graph& g, Value x) {
  return Widened(g, x, [&](Value v) {
    Value half = Mul(g, v, 0.5);
    return Mul(g, half, Add(g, 1, Apply(g, Op::kErf, {Mul(g, v, std::numbers::sqrt2 / 2)})));
  });
}

Value GeluTanh(Graph& g, Value x) {
  return Widened(g, x, [&](Value v) {
    Value half = Mul(g, v, 0.5);
    Value cubic = Add(g, v, Mul(g, 0.044715, Power(g, v, 3)));
    Value inner = Mul(g, std::numbers::sqrt2 * std::numbers::inv_sqrtpi, cubic);
    return Mul(g, half, Add(g, 1, Apply(g, Op::kTanh, {inner})));
  });
}

}  // namespace crossfuse::ops
