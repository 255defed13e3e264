// The composites that rearrange elements.
#include "absl/strings/str_cat.h"
#include "crossfuse/ops.h"

namespace crossfuse::ops {
namespace {

bool CheckDim(Graph& g, absl::string_view op, Value x, int dim) {
  if (dim >= 0 && dim < g.rank(x)) return true;
  g.Fail(op, absl::StrCat(g.Describe(x), " has no dim ", dim));
  return false;
}

Value PadDim(Graph& g, Value x, int dim, const Expr& before, const Expr& after) {
  if (!g.contains(x)) return x;
  std::vector<Expr> low(g.rank(x)), high(g.rank(x));
  low[dim] = before;
  high[dim] = after;
  return g.Pad(x, Operand(0).In(g, g.dtype(x)), low, high);
}

// Zeros of `size` along `dim`, among which x's elements lie `step` apart from `start`.
Value Spread(Graph& g, Value x, int dim, const Expr& size, const Expr& start, int64_t step) {
  Shape shape = g.shape(x);
  if (step > 1) {
    Shape split = shape;
    split.insert(split.begin() + dim + 1, 1);
    shape[dim] = shape[dim] * step;
    x = g.Reshape(PadDim(g, g.Reshape(x, split), dim + 1, 0, step - 1), shape);
  }
  return PadDim(g, x, dim, start, size - start - shape[dim]);
}

}  // namespace

Value Flip(Graph& g, Value x, const Dims& dims) {
  const Shape shape = g.shape(x);
  std::vector<Expr> starts(shape.size());
  std::vector<int64_t> steps(shape.size(), 1);
  for (int dim : dims) {
    if (!CheckDim(g, "flip", x, dim)) return {};
    starts[dim] = Max(shape[dim] - 1, 0);
    steps[dim] = -1;
  }
  return g.Slice(x, starts, steps, shape);
}

Value Narrow(Graph& g, Value x, int dim, const Expr& start, const Expr& length, int64_t step) {
  if (!CheckDim(g, "narrow", x, dim)) return {};
  Shape shape = g.shape(x);
  if (start == 0 && step == 1 && length == shape[dim]) return x;
  std::vector<Expr> starts(shape.size());
  std::vector<int64_t> steps(shape.size(), 1);
  starts[dim] = start;
  steps[dim] = step;
  shape[dim] = length;
  return g.Slice(x, starts, steps, shape);
}

Value ReplaceSlice(Graph& g, Value x, Value part, int dim, const Expr& start, int64_t step) {
  if (!CheckDim(g, "replace_slice", x, dim)) return {};
  if (g.rank(part) != g.rank(x) || step < 1) {
    return g.Fail("replace_slice", absl::StrCat("cannot put ", g.Describe(part), " into ",
                                                g.Describe(x), " with step ", step));
  }
  const Shape shape = g.shape(x), part_shape = g.shape(part);
  // Narrow checks that the elements exist, where padding would drop those that do not.
  if (!Narrow(g, x, dim, start, part_shape[dim], step).valid()) return {};
  if (part_shape == shape && g.dtype(part) == g.dtype(x)) return part;
  Value inside = Spread(g, Full(g, part_shape, true, DType::kBool), dim, shape[dim], start, step);
  return g.Pointwise(Op::kSelect, {inside, Spread(g, part, dim, shape[dim], start, step), x});
}

Value Windows(Graph& g, Value x, int dim, const Expr& count, int64_t size, int64_t step,
              int64_t dilation) {
  if (!CheckDim(g, "windows", x, dim)) return {};
  if (size < 1 || step < 1 || dilation < 1) {
    return g.Fail("windows", "the size, step and dilation must be positive");
  }
  return g.Window(x, dim, count, size, step, dilation);
}

}  // namespace crossfuse::ops
