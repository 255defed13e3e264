// Views. Each kind has one rule, in MapDims or else in OperandIndex, from which every pass derives
// what it needs.
#pragma once

#include <optional>
#include <vector>

#include "compiler/ir/dag.h"

namespace crossfuse {

using Index = std::vector<Expr>;

// Along one dim of a view's operand, the position is start + step * (the position along `dim` of
// the view). Where `dim` is -1 it is just the start.
struct DimMap {
  int dim = -1;
  Expr start;
  int64_t step = 1;
};

// An entry for each dim of the view's operand. Nothing for a window, or for a reshape that splits
// or merges dims.
std::optional<std::vector<DimMap>> MapDims(const Dag& dag, const DagNode& view);

// Whether it is such a reshape, whose indices may need a division.
bool Regroups(const Dag& dag, const DagNode& node);

// Whether it is a Window that may hold one element of its operand in several windows.
bool Overlaps(const DagNode& node);

// What the chain of views that ends with a value holds.
struct Windows {
  Value source;  // The first value behind it that is no view.
  bool any = false, overlap = false;
  Expr taps = 1;  // The elements of one window.
};
Windows FindWindows(const Dag& dag, Value x);

// Whether it is a Contract that sums only over the small windows of its first operand, and makes
// few outputs from each, as a depthwise convolution does.
bool IsStencil(const Dag& dag, const DagNode& node);

// The element of the operand that the view has at `index`.
Index OperandIndex(const Dag& dag, const DagNode& view, const Index& index);

struct Strided {
  std::vector<Expr> strides;
  Expr offset;
};

// Where the view's elements are, if its operand's are there and strides can say so. None is
// negative, and windows have none.
std::optional<Strided> ResultStrides(const Dag& dag, const DagNode& view, const Strided& operand);

// The one stride that walks all these dims in row-major order, if there is one.
std::optional<Expr> MergedStride(absl::Span<const Expr> shape, absl::Span<const Expr> strides);

Expr Dot(const Index& index, const std::vector<Expr>& strides);

// The index, in shape `to`, of the element that has the same row-major position as `index` has in
// shape `from`.
Index Reindex(const Index& index, const Shape& from, const Shape& to);

}  // namespace crossfuse
