// The checks of a contraction, and the rule for its result's shape.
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

}  // namespace crossfuse
