// Contractions, with the operands and the consumers that models give them. As in
// generator_steps.cc, no call has two arguments that draw random numbers or add nodes.
#include <algorithm>

#include "absl/algorithm/container.h"
#include "fuzz/generator.h"

namespace crossfuse::conformance {
namespace {

constexpr size_t kMostResultDims = 5;
// Bounds the time that the judge and a simulator take.
constexpr int64_t kProductsPerElement = 48;

bool IsByte(DType dtype) { return IsInteger(dtype) && BitWidth(dtype) == 8; }

}  // namespace

DType Generator::ContractedType() {
  using enum DType;
  if (random_.Percent(3)) return random_.Pick({kI16, kI32, kI64});
  return random_.Pick({kF32, kF32, kF32, kF32, kF32, kBF16, kBF16, kF16, kF64, kI8, kI8, kU8});
}

// Devices change their method with the number of rows, so each scale is as likely as the next.
Expr Generator::MatrixSize(int64_t room) {
  const int64_t scale = random_.Pick({1, 4, 9, 20, 40, 40, 70, 70, 140, 140, 300, 300, 1100});
  return NewSize(std::clamp<int64_t>(room, 1, scale));
}

// Rows of terms, of which there may be a batch.
Shape Generator::MatrixShape() {
  Shape shape = {
      NewSize(std::min<int64_t>(max_elements_, random_.Pick({9, 40, 70, 140, 140, 300, 600})))};
  for (int more = random_.Pick({0, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 3}); more > 0; --more) {
    const int64_t room = max_elements_ / std::max<int64_t>(Most(Product(shape)), 1);
    shape.insert(shape.begin(), MatrixSize(shape.size() > 1 ? std::min<int64_t>(room, 5) : room));
  }
  return shape;
}

// Two codes in each byte along the last dim, or else one, and a scale that several share.
Value Generator::Dequantized(DType dtype, const Shape& shape) {
  const std::optional<Expr> half = shape.empty() ? std::nullopt : DivideExactly(shape.back(), 2);
  Value codes;
  if (half && random_.Percent(50)) {
    Shape bytes = shape;
    bytes.back() = *half;
    bytes.emplace_back(1);
    const Value packed = NewInput(DType::kU8, bytes, "");
    const auto with = [&](Op op, int number) {
      return graph_.Pointwise(op, {packed, Splat(Literal::FromInt(DType::kU8, number), bytes)});
    };
    const Value low = with(Op::kAnd, 15), high = with(Op::kShr, 4);
    codes = graph_.Reshape(graph_.Cat({low, high}, static_cast<int>(shape.size())), shape);
  } else {
    codes = NewInput(DType::kI8, shape, whole_ ? "integers:-9:9" : "");
  }
  const Value weight = As(codes, dtype);
  return random_.Percent(30) ? weight : graph_.Pointwise(Op::kMul, {weight, Shared(dtype, shape)});
}

// A new input that is repeated along some dims, as a bias or a scale is.
Value Generator::Shared(DType dtype, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  const Dims dims = SomeDims(rank, std::min(rank, random_.Pick({1, 1, 1, 2})));
  Shape part;
  for (const int d : dims) part.push_back(shape[d]);
  return graph_.Broadcast(NewInput(dtype, part, SomeFill(dtype)), shape, dims);
}

Value Generator::Factor(DType dtype, const Shape& shape) {
  const int choice = random_.Below(100);
  if (choice < 15) return Like(dtype, shape);
  if (choice < 35) return Dequantized(dtype, shape);
  if (choice < 42 && !shape.empty()) {  // Rows of a table.
    Shape table = shape;
    table[0] = random_.Between(1, std::max<int64_t>(Most(shape[0]), 1));
    const Value rows = NewInput(dtype, table, SomeFill(dtype));
    return graph_.Gather(rows, {Index({shape[0]}, table[0])}, {0});
  }
  const int dim = shape.empty() ? 0 : random_.Below(shape.size());
  if (choice < 54 && !shape.empty() && Least(shape[dim]) > 1) {
    Shape part = shape, rest = shape;
    rest[dim] = random_.Between(1, Least(shape[dim]) - 1);
    part[dim] = shape[dim] - rest[dim];
    const Value x = NewInput(dtype, part, SomeFill(dtype));
    if (choice < 48) return graph_.Cat({x, NewInput(dtype, rest, SomeFill(dtype))}, dim);
    std::vector<Expr> low(shape.size()), high(shape.size());
    (random_.Percent(50) ? low : high)[dim] = rest[dim];
    return graph_.Pad(x, Splat(SomeLiteral(dtype), {}), low, high);
  }
  const Value x = NewInput(dtype, shape, SomeFill(dtype));
  return choice < 64 ? As(Pointwise(x), dtype) : x;
}

// Names x's batch and summed dims as a's, and returns the shape of a second operand.
Shape Generator::PairWith(const Shape& own, ContractDims& dims) {
  const int rank = static_cast<int>(own.size());
  const bool plain = random_.Percent(70);
  Dims order = random_.Permutation<int>(rank);
  if (plain) absl::c_sort(order);
  const int summed = std::min(rank, plain ? 1 : random_.Pick({0, 1, 1, 1, 2, 2, 3}));
  const int batch = random_.Percent(rank > 2 ? 55 : 8) ? random_.Below(rank - summed + 1) : 0;
  dims.a_batch.assign(order.begin(), order.begin() + batch);
  dims.a_summed.assign(order.end() - summed, order.end());

  Shape sizes;  // The batch dims, the summed dims, and then its own.
  for (const Dims& named : {dims.a_batch, dims.a_summed}) {
    for (const int d : named) sizes.push_back(own[d]);
  }
  Shape kept;
  for (int i = 0; i < rank - summed; ++i) kept.push_back(own[order[i]]);
  const auto room = [&](const Shape& shape, int64_t limit) {
    return limit / std::max<int64_t>(Most(Product(shape)), 1);
  };
  int64_t left = std::min({room(sizes, max_elements_), room(kept, max_elements_),
                           room(own, max_elements_ * kProductsPerElement)});
  for (int more = random_.Pick({0, 1, 1, 1, 1, 1, 1, 1, 1, 2}); more > 0; --more) {
    if (kept.size() >= kMostResultDims) break;
    sizes.push_back(kept.emplace_back(MatrixSize(left)));
    left /= std::max<int64_t>(Most(sizes.back()), 1);
  }

  Shape shape(sizes.size());
  const Dims places = random_.Permutation<int>(static_cast<int>(sizes.size()));
  for (size_t i = 0; i < sizes.size(); ++i) shape[places[i]] = sizes[i];
  dims.b_batch.assign(places.begin(), places.begin() + batch);
  dims.b_summed.assign(places.begin() + batch, places.begin() + batch + summed);
  return shape;
}

Value Generator::Contract(Value x) {
  if (graph_.dtype(x) == DType::kBool || random_.Percent(60)) x = As(x, favourites_[0]);
  const DType own = graph_.dtype(x);
  DType other = own, result = random_.Percent(70) ? own : ComputeType(own);
  if (IsByte(own) && random_.Percent(90)) {
    other = random_.Pick({DType::kI8, DType::kI8, DType::kU8});
    result = DType::kI32;
  }
  ContractDims dims;
  const Shape shape = PairWith(graph_.shape(x), dims);
  const bool swapped = random_.Percent(30);
  if (swapped) dims = {dims.b_batch, dims.a_batch, dims.b_summed, dims.a_summed};
  const auto multiply = [&] {
    const Value y = Factor(other, shape);
    return swapped ? graph_.Contract(y, x, dims, result) : graph_.Contract(x, y, dims, result);
  };

  Value product = multiply();
  for (int siblings = random_.Pick({0, 0, 0, 0, 0, 1, 1, 2}); siblings > 0; --siblings) {
    const Value sibling = multiply();
    if (random_.Percent(60)) {
      product = graph_.Pointwise(random_.Pick({Op::kMul, Op::kAdd, Op::kMax}), {product, sibling});
    } else {
      pool_.push_back(sibling);
    }
  }
  if (random_.Percent(40)) {
    product = graph_.Pointwise(Op::kAdd, {product, Shared(result, graph_.shape(product))});
  }
  return product;
}

}  // namespace crossfuse::conformance
