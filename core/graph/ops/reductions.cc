// The composites that reduce: statistics, softmax, norms and matmul.
#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "crossfuse/ops.h"

namespace crossfuse::ops {
namespace {

// How many elements of x each result of a reduction takes in. Reduce reports dims that x lacks.
Expr Count(const Graph& g, Value x, const Dims& dims) {
  Expr count = 1;
  for (int dim : dims) {
    if (dim >= 0 && dim < g.rank(x)) count = count * g.node(x).shape[dim];
  }
  return count;
}

Value Number(Graph& g, const Expr& number, DType dtype) {
  return number.is_constant() ? g.Constant(Literal::FromInt(dtype, number.constant()))
                              : Convert(g, g.Size(number), dtype);
}

bool CheckFloat(Graph& g, absl::string_view op, Value x) {
  if (IsFloat(g.dtype(x))) return true;
  g.Fail(op, absl::StrCat("takes floats, not ", g.Describe(x)));
  return false;
}

// x minus its maximum along `dim`, so that exp cannot overflow.
Value BelowPeak(Graph& g, Value x, int dim) {
  Value candidates = x;
  if (Count(g, x, {dim}).min() < 1 && dim >= 0 && dim < g.rank(x)) {
    // A maximum needs an element, and the dim may have none.
    std::vector<Expr> low(g.rank(x)), high(g.rank(x));
    high[dim] = Max(0, 1 - g.shape(x)[dim]);
    candidates = g.Pad(x, g.Constant(Literal::Lowest(g.dtype(x))), low, high);
  }
  return Sub(g, x, Unreduce(g, g.Reduce(Reduction::kMax, candidates, {dim}), g.shape(x), {dim}));
}

Value ScaleAndShift(Graph& g, Value x, std::optional<Value> weight, std::optional<Value> bias) {
  const DType dtype = g.dtype(x);
  if (weight) x = Mul(g, x, Convert(g, *weight, dtype));
  if (bias) x = Add(g, x, Convert(g, *bias, dtype));
  return x;
}

}  // namespace

Value Reduce(Graph& g, Reduction reduction, Value x, const Dims& dims) {
  if (dims.empty()) {
    Shape shape = g.shape(x);
    shape.push_back(1);
    return g.Reduce(reduction, g.Reshape(x, shape), {g.rank(x)});
  }
  Dims sorted = dims;
  std::ranges::sort(sorted);
  return g.Reduce(reduction, x, sorted);
}

Value Unreduce(Graph& g, Value reduced, const Shape& shape, const Dims& dims) {
  Dims kept;
  for (int dim = 0; dim < static_cast<int>(shape.size()); ++dim) {
    if (std::ranges::find(dims, dim) == dims.end()) kept.push_back(dim);
  }
  return g.Broadcast(reduced, shape, kept);
}

Value Any(Graph& g, Value x, const Dims& dims) {
  Value set = Convert(g, x, DType::kBool);
  if (Count(g, x, dims).min() >= 1) return Reduce(g, Reduction::kMax, set, dims);
  return g.Cast(Reduce(g, Reduction::kSum, g.Cast(set, DType::kI64), dims), DType::kBool);
}

Value All(Graph& g, Value x, const Dims& dims) {
  Value set = Convert(g, x, DType::kBool);
  if (Count(g, x, dims).min() >= 1) return Reduce(g, Reduction::kMin, set, dims);
  return Apply(g, Op::kNot, {Any(g, Apply(g, Op::kNot, {set}), dims)});
}

Value Mean(Graph& g, Value x, const Dims& dims) {
  if (!CheckFloat(g, "mean", x)) return {};
  Value sum = Reduce(g, Reduction::kSum, Widen(g, x), dims);
  return Convert(g, Div(g, sum, Number(g, Count(g, x, dims), g.dtype(sum))), g.dtype(x));
}

Moments VarMean(Graph& g, Value x, const Dims& dims, Operand correction) {
  if (!CheckFloat(g, "variance", x)) return {};
  Value wide = Widen(g, x);
  Value freedom = Sub(g, Number(g, Count(g, x, dims), g.dtype(wide)), correction);
  Value mean = Reduce(g, Reduction::kMean, wide, dims);
  Value squares = Reduce(g, Reduction::kM2, wide, dims);
  Value variance = Div(g, squares, Apply(g, Op::kMax, {freedom, 0}));
  return {Convert(g, variance, g.dtype(x)), Convert(g, mean, g.dtype(x))};
}

Value Softmax(Graph& g, Value x, int dim) {
  if (!CheckFloat(g, "softmax", x)) return {};
  Value powers = Apply(g, Op::kExp, {BelowPeak(g, Widen(g, x), dim)});
  Value scale = Div(g, 1, g.Reduce(Reduction::kSum, powers, {dim}));
  return Convert(g, Mul(g, powers, Unreduce(g, scale, g.shape(x), {dim})), g.dtype(x));
}

Value LogSoftmax(Graph& g, Value x, int dim) {
  if (!CheckFloat(g, "log_softmax", x)) return {};
  Value shifted = BelowPeak(g, Widen(g, x), dim);
  Value sum = g.Reduce(Reduction::kSum, Apply(g, Op::kExp, {shifted}), {dim});
  Value offset = Unreduce(g, Apply(g, Op::kLog, {sum}), g.shape(x), {dim});
  return Convert(g, Sub(g, shifted, offset), g.dtype(x));
}

Normalized Normalize(Graph& g, Value x, const Dims& dims, std::optional<Value> weight,
                     std::optional<Value> bias, Operand epsilon) {
  const Shape shape = g.shape(x);
  Value wide = Widen(g, x);
  auto [variance, mean] = VarMean(g, wide, dims);
  Value inverse = Apply(g, Op::kRsqrt, {Add(g, variance, epsilon)});
  Value centred = Sub(g, wide, Unreduce(g, mean, shape, dims));
  Value unit = Mul(g, centred, Unreduce(g, inverse, shape, dims));
  return {Convert(g, ScaleAndShift(g, unit, weight, bias), g.dtype(x)), mean, inverse};
}

Normalized RmsNorm(Graph& g, Value x, const Dims& dims, std::optional<Value> weight,
                   Operand epsilon) {
  Value wide = Widen(g, x);
  Value inverse = Apply(g, Op::kRsqrt, {Add(g, Mean(g, Mul(g, wide, wide), dims), epsilon)});
  Value unit = Mul(g, wide, Unreduce(g, inverse, g.shape(x), dims));
  return {Convert(g, ScaleAndShift(g, unit, weight, std::nullopt), g.dtype(x)), {}, inverse};
}

Value Matmul(Graph& g, Value a, Value b) {
  if (g.rank(a) < 2 || g.rank(b) < 2) return g.Matmul(a, b);
  const Shape left = g.shape(a), right = g.shape(b);
  const Shape batch =
      BroadcastShapes({left.begin(), left.end() - 2}, {right.begin(), right.end() - 2});
  const auto spread = [&](Value x, const Shape& own) {
    Shape shape = batch;
    shape.insert(shape.end(), own.end() - 2, own.end());
    return BroadcastTo(g, x, shape);
  };
  const Value first = spread(a, left);
  return g.Matmul(first, spread(b, right));
}

}  // namespace crossfuse::ops
