// The reference interpreter's parts, on which a judge of other results can build. An element is
// passed as the bytes that memory holds, in the low end of a uint64_t.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/graph.h"
#include "crossfuse/program.h"
#include "crossfuse/tensor.h"

namespace crossfuse::reference {

uint64_t LoadBits(const void* elements, int byte_size, int64_t index);
void StoreBits(void* elements, int byte_size, int64_t index, uint64_t bits);

int64_t ToInt(DType dtype, uint64_t bits);    // Of a bool or an integer.
double ToDouble(DType dtype, uint64_t bits);  // Of a float.
// Both convert as Op::kCast does.
uint64_t FromInt(DType dtype, int64_t value);
uint64_t FromDouble(DType dtype, double value);

// One element of a pointwise op, or nothing if it faults. `dtype` is that of the last operand.
using Operands = std::array<uint64_t, 3>;
std::optional<uint64_t> Apply(Op op, DType dtype, DType result, const Operands& operands);

// The tensors have the same type and sizes, and do not overlap.
void Copy(const Tensor& from, const Tensor& to);
// x itself if it is row-major, and otherwise a copy that is.
absl::StatusOr<Tensor> RowMajor(const Tensor& x);
// An operand of a contraction as a row-major [batches, rows, terms of each sum].
absl::StatusOr<Tensor> ContractedRows(const Tensor& x, const Dims& batch, const Dims& summed);
// How many of the first scores of this row, counted in row-major order, a softmax contraction uses.
int64_t SoftmaxTerms(const Sizes& scores, std::optional<int64_t> diagonal, int64_t row);

// Whether an alias lies within the buffer that began its chain.
absl::Status CheckAlias(const Graph& graph, Value alias, absl::Span<const Tensor> inputs,
                        absl::Span<const int64_t> symbols);

// The value of any node but an input, a scalar, a call or a result. It is row-major unless the node
// is a buffer. The operands must have the sizes that the graph gives them.
absl::StatusOr<Tensor> EvaluateNode(const Node& node, absl::Span<const Tensor> operands,
                                    absl::Span<const int64_t> symbols, Host* host = nullptr);

}  // namespace crossfuse::reference
