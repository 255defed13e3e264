// Scaled dot-product attention and its gradients.
//
// Everything of the scores' size is an ordinary value between two contractions, so a device with
// kernels for attention stores none of it, and the gradients compute it again from the operands.
#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "crossfuse/ops.h"
#include "graph/dims.h"

namespace crossfuse::ops {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool Check(Graph& g, Value query, Value key, Value value) {
  const auto fail = [&](absl::string_view problem) {
    g.Fail("attention", absl::StrCat(problem, ", not ", g.Describe(query), ", ", g.Describe(key),
                                     " and ", g.Describe(value)));
  };
  const DType dtype = g.dtype(query);
  const int rank = g.rank(query);
  if (!IsFloat(dtype) || g.dtype(key) != dtype || g.dtype(value) != dtype) {
    fail("it takes floats of one type");
  } else if (rank < 3 || g.rank(key) != rank || g.rank(value) != rank) {
    fail("it takes tensors of the form [..., heads, length, width]");
  } else if (const Expr heads = g.shape(query)[rank - 3], shared = g.shape(key)[rank - 3];
             heads != shared && (shared == 0 || Mod(heads, shared).min() > 0)) {
    fail("the keys' heads must divide the queries'");
  }
  return g.status().ok();
}

// The queries' heads are split as [keys' heads, group], so that a group's queries are rows of one
// product with their keys.
class GroupedHeads {
 public:
  GroupedHeads(Graph& g, Value query, Value key, const AttentionOptions& options)
      : g_(g),
        options_(options),
        query_(query),
        key_(key),
        batch_(g.rank(query) - 2),
        heads_(g.shape(query)[batch_ - 1]),
        shared_(g.shape(key)[batch_ - 1]),
        wide_(ComputeType(g.dtype(query))) {}

  int batch() const { return batch_; }

  Value Split(Value x) const {
    Shape shape = g_.shape(x);
    if (shape.size() <= batch_) return g_.Fail("attention", g_.Describe(x) + " has too few dims");
    shape[batch_ - 1] = shared_;
    shape.insert(shape.begin() + batch_, heads_ == shared_ ? 1 : FloorDiv(heads_, Max(shared_, 1)));
    return g_.Reshape(x, shape);
  }

  Value Merge(Value x) const {
    if (!x.valid()) return x;
    Shape shape = g_.shape(x);
    shape.erase(shape.begin() + batch_);
    shape[batch_ - 1] = heads_;
    return g_.Reshape(x, shape);
  }

  // [..., group, q, k] times [..., j, k] or [..., k, e], whose dim `summed` is k.
  Value Multiply(Value rows, Value shared, int summed) const {
    return g_.Contract(rows, shared, {FirstDims(batch_), FirstDims(batch_), {batch_ + 2}, {summed}},
                       wide_);
  }

  // The sum over queries and groups of [..., group, q, j] times [..., group, q, e].
  Value SumOverQueries(Value weights, Value rows) const {
    const Dims each_head = FirstDims(batch_ + 1), queries = {batch_ + 1};
    const Value sums = g_.Contract(weights, rows, {each_head, each_head, queries, queries}, wide_);
    return g_.Reduce(Reduction::kSum, sums, {batch_});
  }

  Value Scaled(Value x) const {
    const Expr width = g_.shape(query_).back();
    if (options_.scale) return *options_.scale == 1 ? x : Mul(g_, x, *options_.scale);
    if (width.is_constant()) return Mul(g_, x, 1 / std::sqrt(std::max(width.constant(), 1L)));
    const Value root = Apply(g_, Op::kSqrt, {g_.Cast(g_.Size(Max(width, 1)), DType::kF64)});
    return Mul(g_, x, Convert(g_, Div(g_, 1, root), wide_));
  }

  // With the mask, and without the diagonal.
  Value Scores() const {
    const Value scores = Scaled(Multiply(Split(query_), key_, batch_ + 1));
    if (!options_.mask) return scores;
    Shape shape = g_.shape(query_);
    shape.back() = g_.shape(key_)[batch_];
    const Value mask = Split(BroadcastTo(g_, *options_.mask, shape));
    return g_.dtype(mask) == DType::kBool ? Where(g_, mask, scores, -kInfinity)
                                          : Add(g_, scores, Convert(g_, mask, wide_));
  }

  // x, which has the scores' shape, with `fill` above the diagonal.
  Value BelowDiagonal(Value x, double fill) const {
    if (!options_.diagonal) return x;
    const Value keys = g_.Iota(g_.shape(x), batch_ + 2), queries = g_.Iota(g_.shape(x), batch_ + 1);
    const Value last = Add(g_, queries, g_.Size(*options_.diagonal));
    return Where(g_, Apply(g_, Op::kLe, {keys, last}), x, fill);
  }

 private:
  Graph& g_;
  const AttentionOptions& options_;
  const Value query_, key_;
  const int batch_;  // How many dims come before the length.
  const Expr heads_, shared_;
  const DType wide_;
};

}  // namespace

SoftmaxResults Attention(Graph& g, Value query, Value key, Value value,
                         const AttentionOptions& options) {
  if (!Check(g, query, key, value)) return {};
  const GroupedHeads heads(g, query, key, options);
  const auto [output, log_sum_exp] =
      g.SoftmaxContract(heads.Scores(), value, heads.batch(), options.diagonal);
  return {Convert(g, heads.Merge(output), g.dtype(query)), heads.Merge(log_sum_exp)};
}

AttentionGradients AttentionBackward(Graph& g, Value gradient, Value query, Value key, Value value,
                                     const SoftmaxResults& forward,
                                     const AttentionOptions& options) {
  if (!Check(g, query, key, value)) return {};
  const GroupedHeads heads(g, query, key, options);
  const DType dtype = g.dtype(query);
  const int batch = heads.batch();
  const Value scores = heads.BelowDiagonal(heads.Scores(), -kInfinity);
  const auto for_each_key = [&](Value x) {
    return Unreduce(g, heads.Split(x), g.shape(scores), {batch + 2});
  };
  const Value shift = Where(g, Equal(g, forward.log_sum_exp, -kInfinity), 0, forward.log_sum_exp);
  const Value weights = Apply(g, Op::kExp, {Sub(g, scores, for_each_key(shift))});

  // The weighted mean of the weights' gradients, which the output gives without a pass over them.
  const Value wide_gradient = Widen(g, gradient);
  const Value mean =
      g.Reduce(Reduction::kSum, Mul(g, wide_gradient, Widen(g, forward.output)), {batch + 1});
  const Value rows = heads.Split(gradient);
  const Value of_weights = heads.Multiply(rows, value, batch + 1);
  const Value of_scores =
      heads.BelowDiagonal(Mul(g, weights, Sub(g, of_weights, for_each_key(mean))), 0);

  const Value rounded = Convert(g, of_scores, dtype);
  const Value of_query = heads.Merge(heads.Scaled(heads.Multiply(rounded, key, batch)));
  const Value of_key = heads.Scaled(heads.SumOverQueries(rounded, heads.Split(query)));
  const Value of_value = heads.SumOverQueries(Convert(g, weights, dtype), rows);
  return {Convert(g, of_query, dtype), Convert(g, of_key, dtype), Convert(g, of_value, dtype)};
}

}  // namespace crossfuse::ops
