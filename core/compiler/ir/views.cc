#include "compiler/ir/views.h"

#include <algorithm>

namespace crossfuse {

std::optional<std::vector<DimMap>> MapDims(const Dag& dag, const DagNode& view) {
  if (Regroups(dag, view) || view.is<ir::Window>()) return std::nullopt;
  const Shape& from = dag[view.operands[0]].shape;
  std::vector<DimMap> map(from.size());
  for (int d = 0, next = 0; d < std::ssize(from); ++d) {
    if (const auto* permute = view.as<ir::Permute>()) {
      map[permute->dims[d]].dim = d;
    } else if (const auto* slice = view.as<ir::Slice>()) {
      map[d] = {d, slice->starts[d], slice->steps[d]};
    } else if (from[d] == 1) {
      continue;
    } else if (const auto* broadcast = view.as<ir::Broadcast>()) {
      map[d].dim = broadcast->dims[d];
    } else {  // A reshape, which only adds and removes dims of size 1.
      while (view.shape[next] == 1) ++next;
      map[d].dim = next++;
    }
  }
  return map;
}

bool Regroups(const Dag& dag, const DagNode& node) {
  return node.is<ir::Reshape>() &&
         WithoutOnes(node.shape) != WithoutOnes(dag[node.operands[0]].shape);
}

bool Overlaps(const DagNode& node) {
  const auto* window = node.as<ir::Window>();
  return window && node.shape[window->dim] != 1 && node.shape.back() != 1 &&
         !IsNonNegative(window->step - 1 - (node.shape.back() - 1) * window->dilation);
}

Windows FindWindows(const Dag& dag, Value x) {
  Windows found;
  for (; dag[x].is_view(); x = dag[x].operands[0]) {
    if (!dag[x].is<ir::Window>()) continue;
    found.any = true;
    found.taps = found.taps * dag[x].shape.back();
    found.overlap |= Overlaps(dag[x]);
  }
  found.source = x;
  return found;
}

bool IsStencil(const Dag& dag, const DagNode& node) {
  constexpr int64_t kMostTaps = 128, kMostOutputs = 3;
  const auto* contract = node.as<ir::Contract>();
  if (!contract || !IsFloat(node.dtype)) return false;
  const Windows windows = FindWindows(dag, node.operands[0]);
  const auto outputs =
      absl::MakeConstSpan(node.shape).subspan(dag[node.operands[0]].rank() - contract->summed);
  return windows.overlap && windows.taps == dag.ReducedCount(node) && windows.taps.is_constant() &&
         windows.taps.constant() <= kMostTaps && Product(outputs).max() <= kMostOutputs;
}

Index OperandIndex(const Dag& dag, const DagNode& view, const Index& index) {
  if (const auto* window = view.as<ir::Window>()) {
    Index from(index.begin(), index.end() - 1);
    from[window->dim] = index[window->dim] * window->step + index.back() * window->dilation;
    return from;
  }
  const auto map = MapDims(dag, view);
  if (!map) return Reindex(index, view.shape, dag[view.operands[0]].shape);
  Index from;
  for (const auto& [dim, start, step] : *map)
    from.push_back(dim < 0 ? start : start + index[dim] * step);
  return from;
}

std::optional<Strided> ResultStrides(const Dag& dag, const DagNode& view, const Strided& operand) {
  if (view.is<ir::Window>()) return std::nullopt;
  const auto map = MapDims(dag, view);
  if (!map) {
    if (MergedStride(dag[view.operands[0]].shape, operand.strides) != Expr(1)) return std::nullopt;
    return Strided{RowMajorStrides(view.shape), operand.offset};
  }
  Strided result{std::vector<Expr>(view.rank(), 0), operand.offset};
  for (size_t d = 0; d < map->size(); ++d) {
    const auto& [dim, start, step] = (*map)[d];
    if (step < 0) return std::nullopt;
    result.offset = result.offset + start * operand.strides[d];
    if (dim >= 0) result.strides[dim] = operand.strides[d] * step;
  }
  return result;
}

std::optional<Expr> MergedStride(absl::Span<const Expr> shape, absl::Span<const Expr> strides) {
  std::optional<Expr> merged;
  Expr count = 1;
  for (int d = std::ssize(shape) - 1; d >= 0; --d) {
    if (shape[d] == 1) continue;
    if (merged && strides[d] != *merged * count) return std::nullopt;
    if (!merged) merged = strides[d];
    count = count * shape[d];
  }
  return merged.value_or(0);
}

Expr Dot(const Index& index, const std::vector<Expr>& strides) {
  Expr sum = 0;
  for (size_t d = 0; d < index.size(); ++d) sum = sum + index[d] * strides[d];
  return sum;
}

// Runs of dims that cover the same elements on both sides are translated one by one, so that a dim
// which the reshape leaves alone keeps its index even where its size may be 0.
Index Reindex(const Index& index, const Shape& from, const Shape& to) {
  std::vector<Expr> ends;  // How many elements the first dims of `to` cover.
  for (const Expr& size : to) ends.push_back(ends.empty() ? size : ends.back() * size);

  Index result(to.size(), 0);
  size_t first = 0;
  Expr position = 0, covered = 1;
  auto close_run = [&](size_t end) {
    while (first < end && to[first] == 1) ++first;
    for (size_t d = end; d-- > first;) {
      const Expr size = Max(to[d], 1);
      result[d] = d == first ? position : Mod(position, size);
      if (d > first) position = FloorDiv(position, size);
    }
    first = end;
    position = 0;
  };
  for (size_t d = 0; d < from.size(); ++d) {
    if (from[d] == 1) continue;
    position = position * from[d] + index[d];
    covered = covered * from[d];
    const auto match = std::find(ends.begin() + first, ends.end(), covered);
    if (match != ends.end()) close_run(match - ends.begin() + 1);
  }
  close_run(to.size());
  return result;
}

}  // namespace crossfuse
