// Distributions made from Philox's bits.
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "crossfuse/ops.h"

namespace crossfuse::ops {
namespace {

int Precision(DType dtype) {
  switch (dtype) {
    case DType::kBF16: return 8;
    case DType::kF16: return 11;
    case DType::kF32: return 24;
    default: return 53;
  }
}

// Hands out an element's words of 32 bits, of which it owns `count` consecutive ones.
class Words {
 public:
  Words(Graph& g, Value seed, const Shape& shape, int count) : g_(g), seed_(seed) {
    first_ = g.Reshape(g.Iota({Product(shape)}, 0), shape);
    if (count > 1) first_ = Mul(g, first_, count);
  }

  static int Needed(DType dtype) { return Precision(dtype) > 32 ? 2 : 1; }

  // A multiple of 2^-precision in [0, 1), in ComputeType. Rounding to `dtype` cannot make it 1.
  Value Fraction(DType dtype) {
    const int precision = Precision(dtype);
    Value bits = Next();
    if (Needed(dtype) == 2) {
      Value high = Apply(g_, Op::kShl, {g_.Cast(bits, DType::kI64), 32});
      Value low = Apply(g_, Op::kAnd, {g_.Cast(Next(), DType::kI64), int64_t{0xffffffff}});
      bits = Apply(g_, Op::kOr, {high, low});
    }
    bits = Apply(g_, Op::kAnd, {bits, (int64_t{1} << precision) - 1});
    return Mul(g_, g_.Cast(bits, ComputeType(dtype)), std::ldexp(1.0, -precision));
  }

 private:
  Value Next() {
    const int word = used_++;
    return Apply(g_, Op::kPhilox, {seed_, word == 0 ? first_ : Add(g_, first_, word)});
  }

  Graph& g_;
  Value seed_, first_;
  int used_ = 0;
};

}  // namespace

Value Uniform(Graph& g, Value seed, const Shape& shape, DType dtype) {
  if (!IsFloat(dtype)) return g.Fail("uniform", absl::StrCat("cannot draw ", Name(dtype)));
  return Convert(g, Words(g, seed, shape, Words::Needed(dtype)).Fraction(dtype), dtype);
}

Value Normal(Graph& g, Value seed, const Shape& shape, DType dtype) {
  if (!IsFloat(dtype)) return g.Fail("normal", absl::StrCat("cannot draw ", Name(dtype)));
  // The Box-Muller transform.
  const DType wide = ComputeType(dtype);
  Words words(g, seed, shape, 2 * Words::Needed(wide));
  Value logarithm = Apply(g, Op::kLog, {Sub(g, 1, words.Fraction(wide))});
  Value radius = Apply(g, Op::kSqrt, {Mul(g, logarithm, -2)});
  Value angle = Mul(g, words.Fraction(wide), 2 * std::numbers::pi);
  return Convert(g, Mul(g, radius, Apply(g, Op::kCos, {angle})), dtype);
}

}  // namespace crossfuse::ops
