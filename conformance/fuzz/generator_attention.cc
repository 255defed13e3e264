// Chains of products, as in attention and its gradients. As in generator_steps.cc, no call has two
// arguments that draw random numbers or add nodes.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "crossfuse/ops.h"
#include "fuzz/generator.h"

namespace crossfuse::conformance {
namespace {

constexpr int64_t kWidestHead = 40;

Dims FirstDims(size_t count) {
  Dims dims(count);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

Shape With(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

}  // namespace

// Which scores to keep: a band about a diagonal, a range of keys, or any at all.
Value Generator::Mask(const Shape& scores) {
  const int keys = static_cast<int>(scores.size()) - 1, choice = random_.Below(100);
  if (choice < 20) return Shared(DType::kBool, scores);
  if (choice < 30) return NewInput(DType::kBool, scores, "");
  const int64_t reach = Most(scores.back()) + 1;
  Value position = graph_.Iota(scores, keys);
  if (choice < 50) {
    const Shape rows(scores.begin(), scores.begin() + random_.Below(keys + 1));
    const Value ends = NewInput(DType::kI64, rows, absl::StrCat("integers:0:", reach));
    const Value kept =
        ops::Less(graph_, position, graph_.Broadcast(ends, scores, FirstDims(rows.size())));
    return random_.Percent(70) ? kept : graph_.Pointwise(Op::kNot, {kept});
  }
  position = ops::Sub(graph_, position, graph_.Iota(scores, keys - 1));
  const int64_t last = random_.Percent(50) ? 0 : random_.Between(-3, reach);
  const Value causal = ops::Less(graph_, position, last + 1);
  if (choice < 75) return causal;
  const Value recent = ops::Less(graph_, last - random_.Between(1, reach), position);
  return graph_.Pointwise(Op::kAnd, {causal, recent});
}

// It keeps the type and the shape.
Value Generator::ModifiedScores(Value x) {
  const DType dtype = graph_.dtype(x);
  const Shape shape = graph_.shape(x);
  const int choice = random_.Below(100);
  if (choice < 30) return ops::Where(graph_, Mask(shape), x, -INFINITY);
  if (choice < 50) {
    const Value mask = Mask(shape);
    return ops::Add(graph_, x,
                    ops::Where(graph_, mask, Splat(Literal::FromInt(dtype, 0), shape), -INFINITY));
  }
  if (choice < 65) return ops::Add(graph_, x, Shared(dtype, shape));
  if (choice < 75) return ops::Mul(graph_, graph_.Pointwise(Op::kTanh, {x}), 4);
  if (choice < 85) {  // A bias from a table.
    const int64_t rows = random_.Between(1, 20);
    const Value table = NewInput(dtype, {rows}, SomeFill(dtype));
    const Value at = Index({shape.end() - 2, shape.end()}, rows);
    return ops::Add(graph_, x, graph_.Gather(table, {at}, {0}));
  }
  if (choice < 92) {
    const Shape merged = {Product(Shape(shape.begin(), shape.end() - 1)), shape.back()};
    return graph_.Reshape(ops::Mul(graph_, graph_.Reshape(x, merged), 0.75), shape);
  }
  return As(Pointwise(x), dtype);
}

// Adds its results to the pool.
void Generator::Attention() {
  using enum DType;
  const DType dtype = random_.Pick({kF32, kF32, kF32, kF32, kBF16, kBF16, kF16, kF64});
  const DType wide = ComputeType(dtype);
  Shape batch, rows;
  for (int more = random_.Pick({0, 1, 1, 2}); more > 0; --more) batch.push_back(NewSize(3));
  if (random_.Percent(25)) rows.push_back(NewSize(4));  // A group of heads.
  const auto room = [&](const Shape& used) {
    return max_elements_ / std::max<int64_t>(Most(Product(With(batch, used))), 1);
  };
  rows.push_back(MatrixSize(std::llround(std::sqrt(room(rows)))));
  const Expr keys = NewSize(std::clamp<int64_t>(room(rows), 1, random_.Pick({9, 70, 300, 1500})));
  const int64_t widest = std::clamp<int64_t>(std::min(room(rows), room({keys})), 1, kWidestHead);
  const Expr depth = NewSize(widest), width = random_.Percent(60) ? depth : NewSize(widest);
  const Value query = Factor(dtype, With(With(batch, rows), {depth}));
  const Value key = Factor(dtype, With(batch, {keys, depth}));
  const Value value = Factor(dtype, With(batch, {keys, width}));

  const int first = static_cast<int>(batch.size()), last = first + static_cast<int>(rows.size());
  const auto multiply = [&](Value a, Value b, int summed, DType result) {
    return graph_.Contract(a, b, {FirstDims(first), FirstDims(first), {last}, {summed}}, result);
  };
  const auto sum_over_queries = [&](Value a, Value b) {
    const Dims each = FirstDims(last - 1);
    return graph_.Contract(a, b, {each, each, {last - 1}, {last - 1}}, wide);
  };
  Value scores = multiply(query, key, first + 1, random_.Percent(70) ? wide : dtype);
  scores = ops::Mul(graph_, scores, random_.Pick({0.125, 0.125, 0.03125, 0.1}));
  for (int more = random_.Pick({0, 1, 1, 1, 2, 2, 3}); more > 0; --more) {
    scores = ModifiedScores(scores);
    if (random_.Percent(5)) pool_.push_back(scores);
  }
  scores = As(scores, wide);
  const Shape shape = graph_.shape(scores), each_row = With(batch, rows);

  const int form = random_.Below(100);
  if (form < 50) {
    std::optional<Expr> diagonal;
    if (random_.Percent(40))
      diagonal = random_.Percent(50) ? keys - rows.back() : random_.Between(-2, 2);
    const auto [output, log_sum_exp] = graph_.SoftmaxContract(scores, value, first, diagonal);
    if (random_.Percent(40)) pool_.push_back(log_sum_exp);
    return pool_.push_back(output);
  }
  Value weights;
  if (form < 75) {
    weights = ops::Softmax(graph_, scores, last);
  } else {
    const Value shift =
        ops::Unreduce(graph_, NewInput(wide, each_row, "uniform:2:4"), shape, {last});
    weights = graph_.Pointwise(Op::kExp, {ops::Sub(graph_, scores, shift)});
  }
  if (random_.Percent(20)) weights = ops::Where(graph_, Mask(shape), weights, 0);
  if (random_.Percent(8)) pool_.push_back(weights);
  if (form < 70 || form >= 95)
    return pool_.push_back(multiply(As(weights, dtype), value, first, dtype));

  const Value gradient = Factor(dtype, With(each_row, {width}));
  const Value of_weights = multiply(gradient, value, first + 1, wide);
  const Value mean =
      random_.Percent(50)
          ? NewInput(wide, each_row, SomeFill(wide))
          : graph_.Reduce(Reduction::kSum, ops::Mul(graph_, of_weights, weights), {last});
  Value of_scores = ops::Mul(
      graph_, weights, ops::Sub(graph_, of_weights, ops::Unreduce(graph_, mean, shape, {last})));
  if (random_.Percent(30)) of_scores = ops::Where(graph_, Mask(shape), of_scores, 0);
  if (random_.Percent(15)) pool_.push_back(graph_.Reduce(Reduction::kSum, of_scores, {0}));
  pool_.push_back(multiply(As(of_scores, dtype), key, first, wide));
  pool_.push_back(sum_over_queries(As(of_scores, dtype), query));
  pool_.push_back(sum_over_queries(As(weights, dtype), gradient));
}

}  // namespace crossfuse::conformance
