// Composite operations: functions over a Graph's primitives.
//
// They broadcast as NumPy does but never promote, so tensor operands have one type. Unless one says
// otherwise, it computes f16 and bf16 in f32 and rounds once at the end. Mistakes go to the graph's
// status, as those of its own methods do.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "crossfuse/graph.h"

namespace crossfuse::ops {

// A value, or a number that takes the type of the values beside it.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(Value value) : content_(value) {}
  Operand(double number) : content_(Literal::FromDouble(DType::kF64, number)) {}
  template <std::integral T>
  Operand(T number) : content_(Literal::FromInt(DType::kI64, number)) {}
  // NOLINTEND(google-explicit-constructor)

  const Value* value() const { return std::get_if<Value>(&content_); }
  // The value as it is, or the number as a constant of rank 0.
  Value In(Graph& g, DType dtype) const;

 private:
  std::variant<Value, Literal> content_;
};

// Types and broadcasting.

Value Convert(Graph& g, Value x, DType dtype);  // A cast, unless x has that type.
Value Widen(Graph& g, Value x);                 // To ComputeType.
Value Full(Graph& g, const Shape& shape, Operand fill, DType dtype);
// Aligns the last dims. Only a size that is the constant 1 stretches.
Value BroadcastTo(Graph& g, Value x, const Shape& shape);
Shape BroadcastShapes(const Shape& a, const Shape& b);

// Elementwise.

// Any primitive but the casts. At least one operand, besides select's condition, is a value.
Value Apply(Graph& g, Op op, const std::vector<Operand>& operands);
inline Value Add(Graph& g, Operand a, Operand b) { return Apply(g, Op::kAdd, {a, b}); }
inline Value Sub(Graph& g, Operand a, Operand b) { return Apply(g, Op::kSub, {a, b}); }
inline Value Mul(Graph& g, Operand a, Operand b) { return Apply(g, Op::kMul, {a, b}); }
inline Value Div(Graph& g, Operand a, Operand b) { return Apply(g, Op::kDiv, {a, b}); }
inline Value Equal(Graph& g, Operand a, Operand b) { return Apply(g, Op::kEq, {a, b}); }
inline Value Less(Graph& g, Operand a, Operand b) { return Apply(g, Op::kLt, {a, b}); }
inline Value Where(Graph& g, Value condition, Operand a, Operand b) {
  return Apply(g, Op::kSelect, {condition, a, b});
}

// Python's // and %, and division towards zero. Each step rounds to the operands' type.
Value FloorDivide(Graph& g, Value a, Value b);
Value Remainder(Graph& g, Value a, Value b);
Value TruncDivide(Graph& g, Value a, Value b);
// Small exponents become products and roots, each of which rounds to x's type.
Value Power(Graph& g, Value x, double exponent);

Value IsNan(Graph& g, Value x);
Value IsInf(Graph& g, Value x);
Value SignBit(Graph& g, Value x);
Value Sign(Graph& g, Value x);  // 0 for NaN.
Value Lerp(Graph& g, Value from, Value to, Value weight);
Value NextAfter(Graph& g, Value x, Value goal);  // The next value of x's own type.
Value Gcd(Graph& g, Value a, Value b);           // Of integers' magnitudes.

Value Relu(Graph& g, Value x);
Value Sigmoid(Graph& g, Value x);
Value Silu(Graph& g, Value x);
Value Gelu(Graph& g, Value x);
Value GeluTanh(Graph& g, Value x);

// Special functions of floats. They are good to about ten roundings of the result, or near a zero
// of the function, of its neighbourhood.

// erfinv, erfcinv, erfcx, ndtri, log_ndtr, digamma, airy_ai, spherical_j0, and the Bessel functions
// j0, j1, y0, y1, i0, i1, k0 and k1, of which the last four are scaled if an e follows.
std::vector<absl::string_view> SpecialFunctions();
Value Special(Graph& g, absl::string_view name, Value x);
Value Polygamma(Graph& g, int order, Value x);
Value Zeta(Graph& g, Value s, Value q);  // Hurwitz's.

// Complex numbers, as two floats of one type and shape.

struct Complex {
  Value real, imag;
};
// add, sub, mul, div, neg, pow, the roots, exponentials and logarithms, and the trigonometric and
// hyperbolic functions with their inverses. Of an operand that is not finite, a part of the result
// may be NaN where C's has another value.
Complex ApplyComplex(Graph& g, Op op, const std::vector<Complex>& operands);

// Floats of 8 bits are held as u8. e4m3fn has no infinity. e8m0fnu has only powers of two and NaN,
// never saturates, and rounds ties upwards.
enum class Float8 { kE4M3FN, kE5M2, kE8M0FNU };
// Rounds through f32, to nearest even. What is too large becomes the largest finite value if
// `saturate` is set, and otherwise infinity, or NaN where there is none.
Value EncodeFloat8(Graph& g, Value x, Float8 format, bool saturate);
Value DecodeFloat8(Graph& g, Value bits, Float8 format);  // An f32.

// Reductions. They drop the reduced dims, and with none return x's own elements.

Value Reduce(Graph& g, Reduction reduction, Value x, const Dims& dims);
// Stretches the result of a reduction over `dims` back to the operand's shape.
Value Unreduce(Graph& g, Value reduced, const Shape& shape, const Dims& dims);
Value Any(Graph& g, Value x, const Dims& dims);  // Of x != 0. These two take empty tensors.
Value All(Graph& g, Value x, const Dims& dims);
Value Mean(Graph& g, Value x, const Dims& dims);

struct Moments {
  Value variance;
  Value mean;
};
// The variance divides by max(0, count - correction).
Moments VarMean(Graph& g, Value x, const Dims& dims, Operand correction = 0);

Value Softmax(Graph& g, Value x, int dim);
Value LogSoftmax(Graph& g, Value x, int dim);

struct Normalized {
  Value result;
  Value mean;  // These two have ComputeType. RmsNorm has no mean.
  Value inverse_deviation;
};
// Normalizes over `dims`, then scales and shifts. The weight and bias may have any float type, and
// broadcast to x. With the right dims this is a layer, batch, group or instance norm.
Normalized Normalize(Graph& g, Value x, const Dims& dims, std::optional<Value> weight,
                     std::optional<Value> bias, Operand epsilon);
Normalized RmsNorm(Graph& g, Value x, const Dims& dims, std::optional<Value> weight,
                   Operand epsilon);

// [..., m, k] times [..., k, n], as a reduction. The leading dims broadcast.
Value Matmul(Graph& g, Value a, Value b);

// Attention: softmax(scale * query key^T + mask) value. The query is [..., heads, q, d], the key
// [..., shared heads, j, d] and the value [..., shared heads, j, e]. Each shared head serves as
// many consecutive heads of the query. The scores have ComputeType, and are not rounded.

struct AttentionOptions {
  // It broadcasts to [..., heads, q, j]. A float is added, and a bool says which scores to keep.
  std::optional<Value> mask;
  // Query q sees only the keys j <= q + diagonal. Causal attention has 0, or the cache's length.
  std::optional<Expr> diagonal;
  std::optional<double> scale;  // By default 1 / sqrt(d).
};
// The output has the operands' type. See Graph::SoftmaxContract for masked rows and roundings.
SoftmaxResults Attention(Graph& g, Value query, Value key, Value value,
                         const AttentionOptions& options = {});

struct AttentionGradients {
  Value query, key, value;
};
// `gradient` is that of the output. The weights and the scores' gradients are rounded to the
// operands' type before they are multiplied.
AttentionGradients AttentionBackward(Graph& g, Value gradient, Value query, Value key, Value value,
                                     const SoftmaxResults& forward,
                                     const AttentionOptions& options = {});

// Movement.

Value Flip(Graph& g, Value x, const Dims& dims);
// `length` elements along `dim`, `step` apart.
Value Narrow(Graph& g, Value x, int dim, const Expr& start, const Expr& length, int64_t step = 1);
// x, with the elements that the same Narrow would read replaced by `part`.
Value ReplaceSlice(Graph& g, Value x, Value part, int dim, const Expr& start, int64_t step = 1);
// Appends a dim of `size` consecutive elements along `dim`, which then counts `count` such windows.
// They start `step` apart, and their elements are `dilation` apart.
Value Windows(Graph& g, Value x, int dim, const Expr& count, int64_t size, int64_t step,
              int64_t dilation = 1);

// For each element of x, the i64 number of elements of a sorted row that are less, or with
// `after_equals` no greater. NaN comes last. The rows lie along the last dim of `sorted`, whose
// other dims, if it has any, are x's too.
Value SearchSorted(Graph& g, Value sorted, Value x, bool after_equals);

// Convolution and pooling, over a tensor's last dims, which are its image.

// How a window moves. Each list has an entry for each dim of the image, or else is empty.
struct Sliding {
  std::vector<int64_t> strides;    // By default 1.
  std::vector<int64_t> paddings;   // On both sides. By default 0.
  std::vector<int64_t> dilations;  // By default 1.
  // The sizes of the result's image. By default, as many windows as fit. The last may overhang the
  // padding by less than a stride.
  Shape result;
};

// x is [batch, channels, image...], the weight [outputs, channels / groups, window...], and the
// bias [outputs]. The padding is zeros, which are multiplied like any other element.
Value Convolution(Graph& g, Value x, Value weight, std::optional<Value> bias,
                  const Sliding& sliding = {}, int64_t groups = 1);
// Its transpose, which is also its gradient by x. The weight is [channels, outputs / groups,
// window...]. By default, the result's image is the smallest from which a convolution gives x's.
Value TransposedConvolution(Graph& g, Value x, Value weight, std::optional<Value> bias,
                            const Sliding& sliding = {}, int64_t groups = 1);
// A convolution's gradient by a weight whose last dims are `window`.
Value ConvolutionWeightGradient(Graph& g, Value x, Value gradient, const Shape& window,
                                const Sliding& sliding = {}, int64_t groups = 1);

struct Maxima {
  Value values;
  Value positions;  // Row-major within x's image, as i64. Of equal elements, the first.
};
Maxima MaxPool(Graph& g, Value x, const Shape& window, const Sliding& sliding = {});

// What a window's sum is divided by.
struct Divisor {
  bool counts_padding = true;
  std::optional<int64_t> fixed;
};
// The windows of these two have no dilation.
Value AveragePool(Graph& g, Value x, const Shape& window, const Sliding& sliding = {},
                  const Divisor& divisor = {});
// Its gradient by x, whose image is sliding.result.
Value AveragePoolGradient(Graph& g, Value gradient, const Shape& window, const Sliding& sliding,
                          const Divisor& divisor = {});

// Random numbers. An element depends only on the i64 seed, of rank 0, and on its row-major
// position, so all devices agree.

Value Uniform(Graph& g, Value seed, const Shape& shape, DType dtype);  // In [0, 1).
Value Normal(Graph& g, Value seed, const Shape& shape, DType dtype);

}  // namespace crossfuse::ops
