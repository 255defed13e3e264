// No call here has two arguments that draw random numbers or add nodes: compilers evaluate
// arguments in different orders, and a seed must mean one case everywhere.
#include <algorithm>

#include "absl/algorithm/container.h"
#include "fuzz/generator.h"
#include "judge/bounds.h"

namespace crossfuse::conformance {
namespace {

constexpr int kMostDims = 6;

bool Accepts(const OpInfo& info, DType dtype) {
  if (info.op == Op::kCast || info.op == Op::kBitcast) return false;
  std::vector<DType> operands(info.arity, dtype);
  if (info.op == Op::kSelect) operands[0] = DType::kBool;
  return ResultType(info.op, operands, dtype).has_value();
}

}  // namespace

Value Generator::Step(Value x) {
  struct Choice {
    Value (Generator::*step)(Value);
    int weight;
  };
  static constexpr Choice kChoices[] = {
      {&Generator::Pointwise, 30},  {&Generator::Cast, 6},    {&Generator::Reduce, 17},
      {&Generator::Scan, 2},        {&Generator::Reshape, 9}, {&Generator::Permute, 7},
      {&Generator::Broadcast, 4},   {&Generator::Slice, 6},   {&Generator::Pad, 5},
      {&Generator::Cat, 5},         {&Generator::Alias, 2},   {&Generator::GatherOrScatter, 5},
      {&Generator::Materialize, 1}, {&Generator::Call, 1}};
  if (sorts_ && random_.Percent(25)) return Sort(x);
  int ticket = random_.Below(100);
  for (const auto& [step, weight] : kChoices) {
    if ((ticket -= weight) < 0) return (this->*step)(x);
  }
  return {};
}

Value Generator::Pointwise(Value x) {
  const DType dtype = graph_.dtype(x);
  const Shape shape = graph_.shape(x);
  OpInfo info;
  do {
    info = random_.Percent(55) ? Info(random_.Pick({Op::kAdd, Op::kAdd, Op::kSub, Op::kMul,
                                                    Op::kMul, Op::kMax, Op::kSelect}))
                               : random_.Pick(AllOps());
  } while (!Accepts(info, dtype) || (whole_ && info.ulp > 0));
  std::vector<Value> operands = {x};
  while (operands.size() < (info.op == Op::kSelect ? 2 : info.arity)) {
    operands.push_back(Like(dtype, shape));
  }
  if (info.arity > 1 && random_.Percent(40)) std::swap(operands[0], operands[1]);
  if (info.op == Op::kSelect) {
    operands.insert(operands.begin(), random_.Percent(50)
                                          ? graph_.Pointwise(Op::kLt, {x, Like(dtype, shape)})
                                          : Like(DType::kBool, shape));
  } else if (CanFault(info.op, dtype)) {
    // An input with no zeros shows whether a kernel divides by its padding or its masked lanes.
    operands[1] =
        random_.Percent(50)
            ? NewInput(dtype, shape, "integers:-9:9", /*nonzero=*/true)
            : graph_.Pointwise(Op::kOr, {operands[1], Splat(Literal::FromInt(dtype, 1), shape)});
  }
  const Value result = graph_.Pointwise(info.op, operands);
  return random_.Percent(60) ? As(result, dtype) : result;
}

Value Generator::Cast(Value x) {
  const DType from = graph_.dtype(x), to = SomeType();
  if (from == to && random_.Percent(90)) return {};
  const bool alike = BitWidth(from) == BitWidth(to) && from != DType::kBool && to != DType::kBool;
  return alike && random_.Percent(40) ? graph_.Bitcast(x, to) : graph_.Cast(x, to);
}

Value Generator::Reduce(Value x) {
  const Shape shape = graph_.shape(x);
  const int rank = graph_.rank(x);
  if (rank == 0) return {};
  const Dims dims = SomeDims(rank, random_.Percent(65) ? 1 : 1 + random_.Below(rank));
  using enum Reduction;
  const Reduction reduction = random_.Pick(
      {kSum, kSum, kSum, kSum, kSum, kSum, kProd, kMin, kMax, kMax, kArgMin, kArgMax, kMean, kM2});
  const bool is_moment = reduction == kMean || reduction == kM2;
  const bool is_arithmetic = reduction == kSum || reduction == kProd;
  if (is_moment && !IsFloat(graph_.dtype(x))) return {};
  if (!is_moment && !is_arithmetic &&
      absl::c_any_of(dims, [&](int d) { return Least(shape[d]) == 0; })) {
    return {};
  }
  Dims kept;
  Shape result_shape;
  for (int d = 0; d < rank; ++d) {
    if (absl::c_linear_search(dims, d)) continue;
    kept.push_back(d);
    result_shape.push_back(shape[d]);
  }
  if (!Fits(result_shape)) return {};
  if (graph_.dtype(x) == DType::kBool && reduction != kMin && reduction != kMax) {
    x = As(x, DType::kI32);
  }
  if (is_moment && random_.Percent(50)) {
    pool_.push_back(graph_.Reduce(reduction == kMean ? kM2 : kMean, x, dims));
  }
  const Value result = graph_.Reduce(reduction, x, dims);
  if (random_.Percent(45)) return result;
  // The pattern of a softmax or a norm.
  pool_.push_back(result);
  const Value spread = graph_.Broadcast(As(result, graph_.dtype(x)), shape, kept);
  const Op op =
      graph_.dtype(x) == DType::kBool ? Op::kXor : random_.Pick({Op::kSub, Op::kAdd, Op::kMul});
  const Value combined = graph_.Pointwise(op, {x, spread});
  if (graph_.dtype(x) == DType::kBool || random_.Percent(60)) return combined;
  pool_.push_back(combined);
  const bool exponentiate = IsFloat(graph_.dtype(x)) && reduction == kMax && op == Op::kSub;
  return graph_.Reduce(kSum, exponentiate ? graph_.Pointwise(Op::kExp, {combined}) : combined,
                       dims);
}

Value Generator::Scan(Value x) {
  using enum Reduction;
  const Reduction reduction = random_.Pick({kSum, kSum, kSum, kProd, kMin, kMax});
  if (graph_.rank(x) == 0) return {};
  if (graph_.dtype(x) == DType::kBool && (reduction == kSum || reduction == kProd)) return {};
  return graph_.Scan(reduction, x, random_.Below(graph_.rank(x)));
}

// Gives positions, or more often the elements at them.
Value Generator::Sort(Value x) {
  if (graph_.rank(x) == 0) return {};
  const int dim = random_.Below(graph_.rank(x));
  const Expr length = graph_.shape(x)[dim];
  const Expr count = random_.Percent(35) ? length : Min(length, random_.Pick({1, 2, 3, 6, 12, 40}));
  const Expr first = random_.Percent(70) ? 0 : FloorDiv(length - count, random_.Pick({1, 2}));
  const Value positions = graph_.ArgSort(x, dim, random_.Percent(50), first, count);
  if (random_.Percent(30)) return positions;
  pool_.push_back(positions);
  std::vector<Value> indices;
  Dims dims;
  for (int d = 0; d < graph_.rank(x); ++d) {
    indices.push_back(d == dim ? positions : graph_.Iota(graph_.shape(positions), d));
    dims.push_back(d);
  }
  return graph_.Gather(x, indices, dims);
}

Value Generator::Reshape(Value x) {
  std::vector<Expr> factors;
  for (Expr size : graph_.shape(x)) {
    const int divisor = random_.Pick({2, 2, 3, 4, 5, 8});
    const std::optional<Expr> quotient = DivideExactly(size, divisor);
    if (quotient && random_.Percent(60)) {
      factors.emplace_back(divisor);
      size = *quotient;
    }
    factors.push_back(size);
    if (random_.Percent(8)) factors.emplace_back(1);
  }
  // Out of order, the two shapes have no common refinement.
  if (factors.size() > 1 && random_.Percent(35)) {
    const int i = random_.Below(factors.size() - 1);
    std::swap(factors[i], factors[i + 1]);
  }
  Shape shape;
  for (const Expr& factor : factors) {
    if (shape.size() == kMostDims || (!shape.empty() && random_.Percent(40))) {
      shape.back() = shape.back() * factor;
    } else {
      shape.push_back(factor);
    }
  }
  if (shape.empty()) shape.emplace_back(1);
  return shape == graph_.shape(x) ? Value() : graph_.Reshape(x, shape);
}

Value Generator::Permute(Value x) {
  const Dims order = random_.Permutation<int>(graph_.rank(x));
  return absl::c_is_sorted(order) ? Value() : graph_.Permute(x, order);
}

Value Generator::Broadcast(Value x) {
  Shape shape = graph_.shape(x);
  const int64_t room = max_elements_ / std::max<int64_t>(Most(Product(shape)), 1);
  if (shape.size() == kMostDims || room < 2) return {};
  const int added = random_.Below(shape.size() + 1);
  Dims dims;
  for (int d = 0; d < shape.size(); ++d) dims.push_back(d < added ? d : d + 1);
  shape.insert(shape.begin() + added,
               NewSize(std::min<int64_t>(room, random_.Pick({4, 40, 1100}))));
  return graph_.Broadcast(x, shape, dims);
}

Value Generator::Slice(Value x) {
  Shape shape = graph_.shape(x);
  std::vector<Expr> starts(shape.size());
  std::vector<int64_t> steps(shape.size(), 1);
  if (shape.empty()) return {};
  for (const int d : SomeDims(graph_.rank(x), random_.Percent(70) ? 1 : graph_.rank(x))) {
    const Expr size = shape[d];
    const int64_t least = Least(size);
    if (least == 0) continue;
    Expr skipped = random_.Percent(30) ? 0 : random_.Between(0, (least - 1) / 2);
    if (random_.Percent(15)) skipped = FloorDiv(size, 2);
    const int64_t step = random_.Pick({1, 1, 1, 2, 3});
    shape[d] = FloorDiv(size - skipped + (step - 1), step);
    if (random_.Percent(35)) shape[d] = random_.Between(degenerate_ ? 0 : 1, Least(shape[d]));
    const bool backwards = random_.Percent(20);
    starts[d] = backwards ? size - 1 - skipped : skipped;
    steps[d] = backwards ? -step : step;
  }
  return graph_.Slice(x, starts, steps, shape);
}

Value Generator::Pad(Value x) {
  Shape shape = graph_.shape(x);
  std::vector<Expr> low(shape.size()), high(shape.size());
  if (shape.empty()) return {};
  for (const int d : SomeDims(graph_.rank(x), random_.Percent(70) ? 1 : graph_.rank(x))) {
    for (Expr* amount : {&low[d], &high[d]}) {
      *amount = random_.Percent(15) ? NewSize(9) : Expr(random_.Pick({0, 0, 1, 2, 3, 8, -1, -3}));
      if (Least(shape[d] + *amount) < 0) *amount = 0;
      shape[d] = shape[d] + *amount;
    }
  }
  if (!Fits(shape)) return {};
  const Value fill =
      random_.Percent(70) ? Splat(SomeLiteral(graph_.dtype(x)), {}) : Like(graph_.dtype(x), {});
  return graph_.Pad(x, fill, low, high);
}

Value Generator::Cat(Value x) {
  const Shape shape = graph_.shape(x);
  if (shape.empty()) return {};
  const int dim = random_.Below(shape.size());
  std::vector<Shape> others(random_.Pick({1, 1, 1, 2, 4}), shape);
  Shape whole = shape;
  for (Shape& other : others) {
    if (random_.Percent(50)) other[dim] = NewSize(Most(shape[dim]) + 2);
    whole[dim] = whole[dim] + other[dim];
  }
  if (!Fits(whole)) return {};
  std::vector<Value> parts;
  for (const Shape& other : others) parts.push_back(Like(graph_.dtype(x), other));
  parts.insert(parts.begin() + random_.Below(parts.size() + 1), x);
  return graph_.Cat(parts, dim);
}

Value Generator::GatherOrScatter(Value x) {
  const Shape shape = graph_.shape(x);
  const int rank = graph_.rank(x);
  if (rank == 0) return {};
  const Dims dims = SomeDims(rank, random_.Percent(70) ? 1 : 1 + random_.Below(rank));
  if (absl::c_any_of(dims, [&](int d) { return Least(shape[d]) == 0; })) return {};
  Shape index_shape(random_.Pick({0, 1, 1, 1, 2}));
  for (Expr& size : index_shape) {
    size = random_.Percent(40) ? random_.Pick(shape) : NewSize(random_.Pick({5, 70}));
  }
  Shape picked = index_shape;
  for (int d = 0; d < rank; ++d) {
    if (!absl::c_linear_search(dims, d)) picked.push_back(shape[d]);
  }
  if (!Fits(picked) || !Fits(index_shape) || picked.size() > kMostDims) return {};
  std::vector<Value> indices;
  for (const int d : dims) indices.push_back(Index(index_shape, shape[d]));
  if (random_.Percent(55)) return graph_.Gather(x, indices, dims);
  using enum Reduction;
  std::optional<Reduction> combine;
  if (random_.Percent(70)) {
    combine = graph_.dtype(x) == DType::kBool ? random_.Pick({kMin, kMax})
                                              : random_.Pick({kSum, kSum, kSum, kProd, kMin, kMax});
  }
  return graph_.Scatter(x, Like(graph_.dtype(x), picked), indices, dims, combine);
}

Value Generator::Materialize(Value x) {
  Shape room = graph_.shape(x);
  if (!room.empty() && random_.Percent(25)) {
    Expr& size = room[random_.Below(room.size())];
    size = size + random_.Between(1, 3);
  }
  return graph_.Materialize(x, DenseStrides(room));
}

// Views a dense buffer, so that every element that it reaches has been written.
Value Generator::Alias(Value x) {
  const Node node = graph_.node(x);
  const Expr count = Product(node.shape);
  if (Least(count) < 4) return {};
  bool dense_input = false;
  if (node.kind == NodeKind::kInput) {
    const InputSpec& spec = case_.inputs[node.name];
    dense_input = spec.steps.empty() && spec.gaps.empty() && spec.strides.empty();
  }
  const Value buffer = dense_input ? x : graph_.Materialize(x, DenseStrides(node.shape));
  const int64_t offset = random_.Below(3);
  if (random_.Percent(50)) return graph_.Alias(buffer, {count - offset}, {1}, offset);
  const int64_t width = random_.Between(1, std::min<int64_t>(Least(count) - offset, 9));
  const int64_t step = random_.Between((width + 1) / 2, width + 1);
  const Shape shape = {FloorDiv(count - offset - width, step) + 1, width};
  return Fits(shape) ? graph_.Alias(buffer, shape, {step, 1}, offset) : Value();
}

Value Generator::Call(Value x) {
  std::vector<Value> operands = {x};
  if (random_.Percent(40)) operands.push_back(random_.Pick(pool_));
  const Value call = graph_.Call(kCopyCall, operands);
  Value result;
  for (int i = 0; i < operands.size(); ++i) {
    if (result.valid()) pool_.push_back(result);
    const Shape shape = graph_.shape(operands[i]);
    result = graph_.Result(call, i, graph_.dtype(operands[i]), shape, DenseStrides(shape));
  }
  return result;
}

}  // namespace crossfuse::conformance
