// The interpreter's loops. Each fills `out`, which is row-major and has the node's type and sizes.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "crossfuse/internal/reference_parts.h"

namespace crossfuse::reference {

// Another view of x's memory, `offset` elements on. Its strides may be negative.
Tensor View(const Tensor& x, Sizes sizes, Sizes strides, int64_t offset = 0);
Tensor Permuted(const Tensor& x, const Dims& order);
Dims OtherDims(int rank, const Dims& dims);

void Broadcast(const Tensor& x, const Dims& dims, const Tensor& out);
void Slice(const Tensor& x, const Sizes& starts, absl::Span<const int64_t> steps,
           const Tensor& out);
void Window(const Tensor& x, int dim, int64_t step, int64_t dilation, const Tensor& out);
void Pad(const Tensor& x, const Tensor& fill, const Sizes& low, const Tensor& out);
void Cat(absl::Span<const Tensor> parts, int dim, const Tensor& out);
void Iota(int dim, const Tensor& out);

absl::Status Gather(const Tensor& x, absl::Span<const Tensor> indices, const Dims& dims,
                    const Tensor& out);
absl::Status Scatter(const Tensor& x, const Tensor& updates, absl::Span<const Tensor> indices,
                     const Dims& dims, std::optional<Reduction> combine, const Tensor& out);

absl::Status Reduce(Reduction reduction, const Tensor& x, const Dims& dims, const Tensor& out);
absl::Status ArgSort(const Tensor& x, int dim, bool descending, int64_t first, const Tensor& out);
absl::Status Scan(Reduction reduction, const Tensor& x, int dim, const Tensor& out);
absl::Status Contract(const Tensor& a, const Tensor& b, const ContractDims& dims,
                      const Tensor& out);
absl::Status SoftmaxContract(const Tensor& scores, const Tensor& values,
                             std::optional<int64_t> diagonal, bool log_sum_exp, const Tensor& out);

// A running sum, prod, min or max, kept wider than its type.
class Accumulator {
 public:
  Accumulator(Reduction reduction, DType dtype);
  void Add(uint64_t bits);
  uint64_t Result() const;

 private:
  Reduction reduction_;
  DType dtype_;
  bool is_float_;
  bool empty_ = true;
  uint64_t bits_;  // For everything but a sum or product of floats.
  long double wide_;
};

}  // namespace crossfuse::reference
