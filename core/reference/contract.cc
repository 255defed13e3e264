// Contractions, one sum of products at a time.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "crossfuse/device_api/status.h"
#include "reference/kernels.h"

namespace crossfuse::reference {
namespace {

template <typename Number>
std::vector<Number> Numbers(const Tensor& rows, Number (*convert)(DType, uint64_t)) {
  std::vector<Number> numbers(rows.numel());
  const int bytes = ByteSize(rows.dtype);
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = convert(rows.dtype, LoadBits(rows.data(), bytes, static_cast<int64_t>(i)));
  }
  return numbers;
}

// Sum is a type in which the products and their sum lose nothing that a result could show.
template <typename Sum, typename Number>
void Multiply(const Tensor& a, const Tensor& b, const Tensor& out, Number (*read)(DType, uint64_t),
              uint64_t (*write)(DType, Number)) {
  const std::vector<Number> left = Numbers(a, read), right = Numbers(b, read);
  const int64_t m = a.sizes[1], n = b.sizes[1], k = a.sizes[2];
  const int bytes = ByteSize(out.dtype);
  for (int64_t i = 0, count = out.numel(); i < count; ++i) {
    const Number* row = left.data() + i / n * k;
    const Number* column = right.data() + (i / n / m * n + i % n) * k;
    Sum sum = 0;
    for (int64_t j = 0; j < k; ++j) sum += static_cast<Sum>(row[j]) * static_cast<Sum>(column[j]);
    StoreBits(out.data(), bytes, i, write(out.dtype, static_cast<Number>(sum)));
  }
}

}  // namespace

absl::StatusOr<Tensor> ContractedRows(const Tensor& x, const Dims& batch, const Dims& summed) {
  Dims named = batch;
  named.insert(named.end(), summed.begin(), summed.end());
  Dims order;
  Sizes sizes;
  for (const Dims& group : {batch, OtherDims(x.rank(), named), summed}) {
    order.insert(order.end(), group.begin(), group.end());
    sizes.push_back(1);
    for (const int d : group) sizes.back() *= x.sizes[d];
  }
  XF_ASSIGN_OR_RETURN(const Tensor rows, RowMajor(Permuted(x, order)));
  return View(rows, sizes, RowMajorStrides(sizes));
}

absl::Status Contract(const Tensor& a, const Tensor& b, const ContractDims& dims,
                      const Tensor& out) {
  XF_ASSIGN_OR_RETURN(const Tensor left, ContractedRows(a, dims.a_batch, dims.a_summed));
  XF_ASSIGN_OR_RETURN(const Tensor right, ContractedRows(b, dims.b_batch, dims.b_summed));
  if (IsFloat(out.dtype)) {
    Multiply<long double>(left, right, out, ToDouble, FromDouble);
  } else {
    Multiply<uint64_t>(left, right, out, ToInt, FromInt);
  }
  return absl::OkStatus();
}

int64_t SoftmaxTerms(const Sizes& scores, std::optional<int64_t> diagonal, int64_t row) {
  const int64_t keys = scores.back();
  if (!diagonal) return keys;
  const int64_t queries = scores[scores.size() - 2];
  return std::clamp<int64_t>(row % queries + std::clamp(*diagonal, -queries, keys) + 1, 0, keys);
}

absl::Status SoftmaxContract(const Tensor& scores, const Tensor& values,
                             std::optional<int64_t> diagonal, bool log_sum_exp, const Tensor& out) {
  if (out.numel() == 0) return absl::OkStatus();
  XF_ASSIGN_OR_RETURN(const Tensor dense_scores, RowMajor(scores));
  XF_ASSIGN_OR_RETURN(const Tensor dense_values, RowMajor(values));
  const std::vector<double> s = Numbers(dense_scores, ToDouble),
                            v = Numbers(dense_values, ToDouble);
  const int64_t keys = scores.sizes.back(), width = log_sum_exp ? 1 : values.sizes.back();
  const int64_t rows = out.numel() / width;
  int64_t rows_in_batch = 1;
  for (int d = values.rank() - 2; d < scores.rank() - 1; ++d) rows_in_batch *= scores.sizes[d];

  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (int64_t row = 0; row < rows; ++row) {
    const auto terms =
        absl::MakeConstSpan(s).subspan(row * keys, SoftmaxTerms(scores.sizes, diagonal, row));
    double peak = -kInfinity;
    for (const double score : terms) peak = std::isnan(score) || score > peak ? score : peak;
    long double total = 0;
    std::vector<long double> sums(width);
    for (int64_t j = 0; j < terms.size() && peak != -kInfinity; ++j) {
      const long double weight = std::exp(static_cast<long double>(terms[j]) - peak);
      total += weight;
      for (int64_t e = 0; e < width && !log_sum_exp; ++e) {
        sums[e] += weight * v[(row / rows_in_batch * keys + j) * width + e];
      }
    }
    for (int64_t e = 0; e < width; ++e) {
      const long double result = log_sum_exp  ? peak + std::log(total)
                                 : total == 0 ? 0
                                              : sums[e] / total;
      StoreBits(out.data(), ByteSize(out.dtype), row * width + e,
                FromDouble(out.dtype, static_cast<double>(result)));
    }
  }
  return absl::OkStatus();
}

}  // namespace crossfuse::reference
