// The checks of contractions, and the rules for their results' shapes.
#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "crossfuse/graph.h"

namespace crossfuse {
namespace {

using absl::StrCat;

bool IsByte(DType dtype) { return IsInteger(dtype) && BitWidth(dtype) == 8; }

bool Multiplies(DType a, DType b, DType result) {
  if (IsByte(a) && IsByte(b) && result == DType::kI32) return true;
  return a == b && a != DType::kBool && (result == a || result == ComputeType(a));
}

}  // namespace

ContractDims ContractDims::OfMatmul(int rank) {
  Dims batch(std::max(rank - 2, 0));
  std::iota(batch.begin(), batch.end(), 0);
  return {.a_batch = batch, .b_batch = batch, .a_summed = {rank - 1}, .b_summed = {rank - 2}};
}

Dims ContractDims::Order(int operand, int rank) const {
  Dims order = batch(operand);
  for (int d = 0; d < rank; ++d) {
    if (std::ranges::count(batch(operand), d) + std::ranges::count(summed(operand), d) == 0) {
      order.push_back(d);
    }
  }
  order.insert(order.end(), summed(operand).begin(), summed(operand).end());
  return order;
}

DType AccumulatorType(DType operand) {
  return IsInteger(operand) && BitWidth(operand) < 32 ? DType::kI32 : ComputeType(operand);
}

Value Graph::Contract(Value a, Value b, ContractDims dims, DType result) {
  return AddContraction("contract", a, b, std::move(dims), result);
}

Value Graph::Matmul(Value a, Value b) {
  if (!Check("matmul", {a, b})) return {};
  if (rank(a) < 2 || rank(a) != rank(b) || dtype(a) != dtype(b) || dtype(a) == DType::kBool) {
    return Fail("matmul", StrCat("it takes matrices of numbers, of one type and rank, not ",
                                 Describe(a), " and ", Describe(b)));
  }
  return AddContraction("matmul", a, b, ContractDims::OfMatmul(rank(a)), dtype(a));
}

Value Graph::AddContraction(absl::string_view op, Value a, Value b, ContractDims dims,
                            DType result) {
  if (!Check(op, {a, b})) return {};
  if (!Multiplies(dtype(a), dtype(b), result)) {
    return Fail(op, StrCat("it does not take (", Name(dtype(a)), ", ", Name(dtype(b)), ") to ",
                           Name(result)));
  }
  if (dims.a_batch.size() != dims.b_batch.size() || dims.a_summed.size() != dims.b_summed.size()) {
    return Fail(op, "its operands need equal numbers of batch dims, and of summed dims");
  }
  Shape sizes[2];  // Of each operand: batch dims, other dims, summed dims.
  for (int side : {0, 1}) {
    const Value x = side == 0 ? a : b;
    Dims named = dims.batch(side);
    named.insert(named.end(), dims.summed(side).begin(), dims.summed(side).end());
    std::ranges::sort(named);
    if (const auto twice = std::ranges::adjacent_find(named); twice != named.end()) {
      return Fail(op, StrCat("dim ", *twice, " of ", Describe(x), " is named twice"));
    }
    if (!CheckDims(op, named, rank(x))) return {};
    for (int d : dims.Order(side, rank(x))) sizes[side].push_back(node(x).shape[d]);
  }
  const int batch = std::ssize(dims.a_batch), summed = std::ssize(dims.a_summed);
  const std::string problem = StrCat(Describe(a), " cannot be multiplied by ", Describe(b));
  for (int d = 0; d < batch; ++d) NeedEqual(op, sizes[0][d], sizes[1][d], problem);
  for (int d = 1; d <= summed; ++d) NeedEqual(op, sizes[0].end()[-d], sizes[1].end()[-d], problem);

  Shape shape = sizes[0];  // Of the products, until the summed dims are dropped.
  shape.insert(shape.end() - summed, sizes[1].begin() + batch, sizes[1].end() - summed);
  if (!CheckShape(op, shape)) return {};
  shape.resize(shape.size() - summed);
  return Append({.kind = NodeKind::kContract,
                 .dtype = result,
                 .shape = std::move(shape),
                 .operands = {a, b},
                 .contraction = std::move(dims)});
}

SoftmaxResults Graph::SoftmaxContract(Value scores, Value values, int batch,
                                      std::optional<Expr> diagonal) {
  if (Check("softmax_contract", {scores, values}) && rank(values) - 2 != batch) {
    Fail("softmax_contract",
         StrCat("the values need ", batch, " batch dims and two more, but are ", Describe(values)));
  }
  const std::vector<Expr> sizes = diagonal ? std::vector{*diagonal} : std::vector<Expr>();
  return {AddSoftmaxResult(scores, values, sizes, 0), AddSoftmaxResult(scores, values, sizes, 1)};
}

Value Graph::AddSoftmaxResult(Value scores, Value values, std::vector<Expr> diagonal, int result) {
  constexpr absl::string_view kOp = "softmax_contract";
  if (!Check(kOp, {scores, values}) || !CheckSizes(kOp, diagonal)) return {};
  if (result < 0 || result > 1 || diagonal.size() > 1) return Fail(kOp, "it has no such form");
  if (!IsFloat(dtype(values)) || dtype(scores) != ComputeType(dtype(values))) {
    return Fail(kOp,
                StrCat("it takes f32 scores with f16, bf16 or f32 values, or both in f64, not ",
                       Describe(scores), " and ", Describe(values)));
  }
  const int batch = rank(values) - 2;
  const std::string problem = StrCat(Describe(scores), " cannot weigh ", Describe(values));
  if (batch < 0 || rank(scores) <= batch) return Fail(kOp, problem);
  if (!diagonal.empty() && rank(scores) == batch + 1) {
    return Fail(kOp,
                StrCat("a diagonal needs a dim of queries, which ", Describe(scores), " lacks"));
  }
  Shape sizes = shape(scores);
  for (int d = 0; d < batch; ++d) NeedEqual(kOp, sizes[d], node(values).shape[d], problem);
  NeedEqual(kOp, sizes.back(), node(values).shape[batch], problem);
  sizes.push_back(node(values).shape.back());
  if (!CheckShape(kOp, sizes)) return {};
  sizes.erase(sizes.end() - 2, sizes.end() - (result == 0 ? 1 : 0));
  return Append({.kind = NodeKind::kSoftmaxContract,
                 .dtype = dtype(scores),
                 .shape = std::move(sizes),
                 .operands = {scores, values},
                 .sizes = std::move(diagonal),
                 .ref = result});
}

}  // namespace crossfuse
