#include <algorithm>
#include <bit>
#include <limits>

#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"
#include "graph/dims.h"

namespace crossfuse {
namespace {

// So many first ranks are found by a reduction each. Against a device's own sort, that pays only
// while the row is short enough to be swept often.
constexpr int64_t kMostRounds = 8, kMostRoundsBesideSort = 4, kLongestRowBesideSort = 1024;
// The runs that one merge takes. Those of the first are single elements, which need no search.
constexpr int64_t kFirstFanIn = 128, kFanIn = 16;
constexpr int64_t kLongestRow = INT32_MAX;

int64_t Largest(DType dtype) {
  return std::numeric_limits<int64_t>::max() >> (64 - BitWidth(dtype));
}

Shape WithLast(Shape shape, const Expr& size) {
  shape.back() = size;
  return shape;
}

class Sorter {
 public:
  Sorter(DagBuilder& b, const Expr& first, const Expr& count)
      : b_(b), first_(first), count_(count) {}

  // Integers that ascend in the wanted order. Only those of i32 and i64 can reach the type's end.
  Value Keys(Value x, bool descending) {
    const DType dtype = b_[x].dtype, wide = ByteSize(dtype) == 8 ? DType::kI64 : DType::kI32;
    if (IsFloat(dtype)) {
      const DType same = ByteSize(dtype) == 2 ? DType::kI16 : wide;
      const Value bits =
          b_.Cast(b_.Append({ir::Pointwise{Op::kBitcast}, same, ShapeOf(x), {x}}), wide);
      const auto infinity = static_cast<int64_t>(
          Literal::FromDouble(dtype, std::numeric_limits<double>::infinity()).bits);
      const Value size = b_.Apply(Op::kAnd, {bits, Like(bits, Largest(same))});
      const Value number = Select(Less(bits, Like(bits, 0)), b_.Apply(Op::kNeg, {size}), size);
      x = Select(Less(Like(bits, infinity), size), Like(bits, infinity + 1), number);
    }
    x = b_.Cast(x, wide);
    return descending ? b_.Apply(Op::kNot, {x}) : x;
  }

  // Takes the least key out of the row, again and again.
  Value ByReductions(Value keys) {
    const Shape shape = ShapeOf(keys), rows(shape.begin(), shape.end() - 1);
    const int last = static_cast<int>(rows.size());
    std::vector<Value> winners;
    for (int64_t rank = 0; rank < (first_ + count_).constant(); ++rank) {
      const Value winner =
          b_.Append({ir::Reduce{Reduction::kArgMin, {last}}, DType::kI64, rows, {keys}});
      if (rank >= first_.constant()) winners.push_back(Reshape(winner, WithLast(shape, 1)));
      const Value spread = b_.Unary(ir::Broadcast{FirstDims(last)}, winner, shape);
      keys = Select(b_.Apply(Op::kEq, {Iota(shape, last), spread}),
                    Like(keys, Largest(b_[keys].dtype)), keys);
    }
    return b_.Append({ir::Cat{last}, DType::kI64, WithLast(shape, count_), winners});
  }

  // The hints decide only how many merges there are, since the last takes any number of runs.
  Value ByMerges(Value keys) {
    const Shape shape = ShapeOf(keys);
    const Expr rows = Product(absl::MakeConstSpan(shape).first(shape.size() - 1));
    const Shape singles = {rows, shape.back(), 1};
    Runs runs{Reshape(keys, singles), b_.Cast(Iota(singles, 1), DType::kI32)};
    const int64_t needed = std::min((first_ + count_).max(), kLongestRow);
    for (int64_t fan_in = kFirstFanIn;; fan_in = kFanIn) {
      const Shape now = ShapeOf(runs.keys);
      if (b_.dag().Hint(now[1]) <= static_cast<double>(2 * fan_in)) break;
      runs = Merge(runs, FloorDiv(now[1] + (fan_in - 1), fan_in), fan_in);
      const int64_t kept = std::min(now[2].constant() * fan_in, needed);
      runs = {Narrow(runs.keys, 0, kept), Narrow(runs.columns, 0, kept)};
    }
    const Value sorted = Merge(runs, 1, ShapeOf(runs.keys)[1]).columns;
    return b_.Cast(Reshape(Narrow(sorted, first_, count_), WithLast(shape, count_)), DType::kI64);
  }

 private:
  // Both are [rows, runs, length], and each run is sorted. The length is a constant.
  struct Runs {
    Value keys, columns;
  };

  // Merges each `fan_in` neighbouring runs. An element's rank is the sum, over those runs, of how
  // many of their elements go before it. Padding comes last in every way, so it never displaces
  // one.
  Runs Merge(Runs runs, const Expr& groups, const Expr& fan_in) {
    const Shape old = ShapeOf(runs.keys);
    const Expr &rows = old[0], &length = old[2];
    const Shape split = {rows * groups, fan_in, length}, flat = {Product(split)};
    for (Value* x : {&runs.keys, &runs.columns}) {
      const DType dtype = b_[*x].dtype;
      const Value fill = b_.Fill(ir::Constant{Literal::FromInt(dtype, Largest(dtype))}, dtype, {});
      *x = Reshape(
          b_.Append({ir::Pad{{0, 0, 0}}, dtype, {rows, groups * fan_in, length}, {*x, fill}}),
          split);
    }
    const Value rank = b_.Unary(ir::Reduce{Reduction::kSum, {3}}, CountBefore(runs.keys), split);
    const Value start = Scale(Iota(split, 0), fan_in * length);
    const Value place = b_.Apply(Op::kAdd, {start, b_.Cast(rank, DType::kI64)});
    for (Value* x : {&runs.keys, &runs.columns}) {
      const DType dtype = b_[*x].dtype;
      const Value zeros = b_.Fill(ir::Constant{{dtype, 0}}, dtype, flat);
      *x = Reshape(b_.Append({ir::Scatter{{0}}, dtype, flat, {zeros, *x, place}}),
                   {rows, groups, fan_in * length});
    }
    return runs;
  }

  // From keys [groups, runs, length], the counts [groups, runs, length, other runs], each found by
  // a binary search. Of equal keys, those of earlier runs go first.
  Value CountBefore(Value keys) {
    const Shape split = ShapeOf(keys), shape = {split[0], split[1], split[2], split[1]};
    const int64_t length = split[2].constant();
    const auto along = [&](int dim) { return b_.Cast(Iota(shape, dim), DType::kI32); };
    const Value own = b_.Unary(ir::Broadcast{{0, 1, 2}}, keys, shape);
    const Value is_earlier = Less(along(3), along(1));
    const auto goes_before = [&](Value other) {
      const Value ties = b_.Apply(Op::kAnd, {is_earlier, b_.Apply(Op::kEq, {other, own})});
      return b_.Apply(Op::kOr, {Less(other, own), ties});
    };
    if (length == 1) {
      const Value row = Reshape(keys, {split[0], split[1]});
      return b_.Cast(goes_before(b_.Unary(ir::Broadcast{{0, 3}}, row, shape)), DType::kI32);
    }
    const Value group = Iota(shape, 0), run = Iota(shape, 3);
    const Value end = Like(along(2), length);
    Value count = Like(end, 0);
    for (auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(length)); step > 0; step /= 2) {
      const Value more = b_.Apply(Op::kMin, {b_.Apply(Op::kAdd, {count, Like(end, step)}), end});
      const Value last = b_.Cast(b_.Apply(Op::kSub, {more, Like(end, 1)}), DType::kI64);
      const Value other =
          b_.Append({ir::Gather{{0, 1, 2}}, b_[keys].dtype, shape, {keys, group, run, last}});
      count = Select(goes_before(other), more, count);
    }
    return Select(b_.Apply(Op::kEq, {along(3), along(1)}), along(2), count);
  }

  Shape ShapeOf(Value x) const { return b_[x].shape; }
  Value Iota(const Shape& shape, int dim) { return b_.Append({ir::Iota{dim}, DType::kI64, shape}); }
  Value Reshape(Value x, Shape shape) { return b_.Unary(ir::Reshape{}, x, std::move(shape)); }
  Value Less(Value x, Value y) { return b_.Apply(Op::kLt, {x, y}); }
  Value Select(Value test, Value x, Value y) { return b_.Apply(Op::kSelect, {test, x, y}); }
  Value Like(Value x, int64_t number) {
    const DType dtype = b_[x].dtype;
    return b_.Fill(ir::Constant{Literal::FromInt(dtype, number)}, dtype, ShapeOf(x));
  }
  Value Scale(Value x, const Expr& size) {
    return b_.Apply(Op::kMul, {x, b_.Fill(ir::Size{size}, DType::kI64, ShapeOf(x))});
  }
  Value Narrow(Value runs, const Expr& start, const Expr& length) {
    return b_.Unary(ir::Slice{{0, 0, start}, {1, 1, 1}}, runs, WithLast(ShapeOf(runs), length));
  }

  DagBuilder& b_;
  const Expr first_, count_;
};

Value SwapWithLast(DagBuilder& b, Value x, int dim) {
  Dims dims = FirstDims(b[x].rank());
  Shape shape = b[x].shape;
  std::swap(dims[dim], dims.back());
  std::swap(shape[dim], shape.back());
  return b.Unary(ir::Permute{dims}, x, shape);
}

Value Lower(DagBuilder& b, const DagNode& node, const ir::ArgSort& op, const PlanOptions& options) {
  const Value x = SwapWithLast(b, node.operands[0], op.dim);
  const Shape shape = b[x].shape;
  const Expr &length = shape.back(), &count = node.shape[op.dim];
  if (IsEmpty(node.shape) || length.max() <= 1) {
    return b.Fill(ir::Constant{{DType::kI64, 0}}, DType::kI64, node.shape);
  }
  const bool has_stage =
      options.device.kernel_version >= 3 && !options.refusals.expanded.contains(node.origin);
  int64_t most_rounds = kMostRounds;
  if (has_stage)
    most_rounds = b.dag().Hint(length) > kLongestRowBesideSort ? 0 : kMostRoundsBesideSort;
  // A key that was taken out could not be told from the largest.
  if (!IsFloat(b[x].dtype) && ByteSize(b[x].dtype) >= 4) most_rounds = 1;

  Sorter sorter(b, op.first, count);
  const Value keys = sorter.Keys(x, op.descending);
  Value ranked;
  if (op.first.is_constant() && count.is_constant() &&
      (op.first + count).constant() <= most_rounds) {
    ranked = sorter.ByReductions(keys);
  } else if (has_stage) {
    ranked = b.Append({ir::ArgSort{b[x].rank() - 1, false, op.first},
                       DType::kI64,
                       WithLast(shape, count),
                       {keys}});
  } else {
    ranked = sorter.ByMerges(keys);
  }
  return SwapWithLast(b, ranked, op.dim);
}

}  // namespace

Dag LowerSorts(const Dag& dag, const PlanOptions& options) {
  return Rewrite(dag, [&](DagBuilder& b, const DagNode& node, int) -> std::optional<Value> {
    const auto* op = node.as<ir::ArgSort>();
    return op ? std::optional(Lower(b, node, *op, options)) : std::nullopt;
  });
}

}  // namespace crossfuse
