#include "compiler/passes/layouts.h"

#include <algorithm>
#include <cmath>

#include "compiler/ir/views.h"

namespace crossfuse {
namespace {

int Repeats(const Shape& shape, const std::vector<double>& distances) {
  int count = 0;
  for (size_t d = 0; d < shape.size(); ++d) count += shape[d] != 1 && distances[d] == 0;
  return count;
}

// Dense strides that order the dims as the distances do, or row-major ones if those give no full
// order.
std::vector<Expr> DenseLike(const Shape& shape, const std::vector<double>& distances) {
  if (distances.size() != shape.size() || Repeats(shape, distances) > 0) {
    return RowMajorStrides(shape);
  }
  Dims order;
  for (int d = std::ssize(shape) - 1; d >= 0; --d) {
    if (shape[d] != 1) order.push_back(d);
  }
  std::ranges::stable_sort(order, {}, [&](int d) { return distances[d]; });
  std::vector<Expr> strides(shape.size(), 1);
  Expr next = 1;
  for (int d : order) {
    strides[d] = next;
    next = next * shape[d];
  }
  return strides;
}

}  // namespace

std::vector<Expr> Layouts::Choose(const DagNode& node) {
  while (std::ssize(models_) < dag_.size()) {
    const DagNode& next = dag_[static_cast<int>(models_.size())];
    models_.push_back(next.has_memory() && std::ssize(next.strides) == next.rank()
                          ? FromStrides(next.strides)
                          : ModelOf(next));
    // A concatenation that is built in memory keeps what its parts prefer.
    if (next.is<ir::StoreInto, ir::Allocation>() && !next.operands.empty()) {
      models_.back().preferred = models_[next.operands[0].id].preferred;
    }
  }
  return DenseLike(node.shape, ModelOf(node).distances);
}

Layouts::Model Layouts::FromStrides(const std::vector<Expr>& strides) const {
  Model model;
  for (const Expr& stride : strides) {
    model.distances.push_back(stride == 0 ? 0 : std::max(dag_.Hint(stride), 0.5));
  }
  return model;
}

Layouts::Model Layouts::RowMajor(const Shape& shape) const {
  return FromStrides(RowMajorStrides(shape));
}

Layouts::Model Layouts::ModelOf(const DagNode& node) const {
  Model model{std::vector<double>(node.rank())};
  if (node.operands.empty() || node.is<ir::Call>()) return model;
  if (node.is<ir::Contract>()) return OfContraction(node);
  if (node.is<ir::Gather>()) return OfGather(node);
  if (node.is<ir::Pointwise, ir::Cat>()) return Leading(node);
  if (Regroups(dag_, node)) return OfRegrouping(node);
  const Model& from = models_[node.operands[0].id];
  model.preferred = from.preferred;
  if (const auto* window = node.as<ir::Window>()) {
    std::ranges::copy(from.distances, model.distances.begin());
    model.distances.back() = from.distances[window->dim];
  } else if (node.is_view()) {
    const std::vector<DimMap> map = *MapDims(dag_, node);
    for (size_t d = 0; d < map.size(); ++d) {
      if (map[d].dim >= 0) model.distances[map[d].dim] = from.distances[d];
    }
  } else if (const auto* reduce = node.as<ir::Reduce>()) {
    for (int d = 0, kept = 0; d < std::ssize(from.distances); ++d) {
      if (!Contains(reduce->dims, d)) model.distances[kept++] = from.distances[d];
    }
  } else {
    return node.is<ir::SoftmaxContract>() || std::ssize(from.distances) != node.rank()
               ? RowMajor(node.shape)
               : from;
  }
  return model;
}

// The first of the operands that have the fewest repeats, unless a later one is preferred.
Layouts::Model Layouts::Leading(const DagNode& node) const {
  const auto rank = [&](Value x) {
    const Model& model = models_[x.id];
    const int repeats = Repeats(node.shape, model.distances);
    return std::pair(node.is<ir::Cat>() && !model.preferred ? node.rank() : repeats,
                     !model.preferred);
  };
  return models_[std::ranges::min(node.operands, {}, rank).id];
}

// A convolution is [groups, pixels..., outputs], and its groups go just outside its outputs. A
// stencil has its vectors along the same dim as it reads, so it keeps its input's order.
Layouts::Model Layouts::OfContraction(const DagNode& node) const {
  if (!FindWindows(dag_, node.operands[0]).any) return RowMajor(node.shape);
  const auto [batch, summed] = *node.as<ir::Contract>();
  const int first_output = dag_[node.operands[0]].rank() - summed;
  Model model = models_[node.operands[0].id];
  if (IsStencil(dag_, node) && batch > 0) {
    const double channel = model.distances[batch - 1];
    model.distances.resize(first_output);
    for (int d = first_output; d < node.rank(); ++d) {
      model.distances.push_back(channel * (node.rank() - d) / (node.rank() + 1));
    }
    return model;
  }
  model = {std::vector<double>(node.rank()), /*preferred=*/true};
  for (int d = 0; d < node.rank(); ++d) {
    const int level = d < batch ? 1 : d < first_output ? 2 : 0;
    model.distances[d] = (level + 1) * node.rank() - d;
  }
  return model;
}

// Dims that are split, or merged with their neighbours in memory, keep their places.
Layouts::Model Layouts::OfRegrouping(const DagNode& node) const {
  const Shape& old = dag_[node.operands[0]].shape;
  const Model& from = models_[node.operands[0].id];
  if (Repeats(old, from.distances) > 0) return RowMajor(node.shape);
  const std::vector<Expr> strides = DenseLike(old, from.distances);
  Model model{std::vector<double>(node.rank(), 1), from.preferred};
  // Each run of old dims [first, end) covers the same elements as some new ones.
  int end = static_cast<int>(old.size()), next = node.rank();
  for (int first = end - 1; first >= 0; --first) {
    const auto sizes = absl::MakeConstSpan(old).subspan(first, end - first);
    int start = next;
    Expr covered = 1;
    while (start > 0 && covered != Product(sizes)) covered = covered * node.shape[--start];
    if (covered != Product(sizes)) continue;
    const std::optional<Expr> stride =
        MergedStride(sizes, absl::MakeConstSpan(strides).subspan(first, end - first));
    if (!stride) return RowMajor(node.shape);
    for (double distance = std::max(dag_.Hint(*stride), 1.0); next > start;) {
      model.distances[--next] = distance;
      distance *= std::max(dag_.Hint(node.shape[next]), 1.0);
    }
    end = first;
  }
  return end == 0 ? model : RowMajor(node.shape);
}

// Where an image is resampled, the dims of the indices take the place of those that they pick from.
Layouts::Model Layouts::OfGather(const DagNode& node) const {
  const Model& from = models_[node.operands[0].id];
  if (!from.preferred) {
    // Short rows, such as a bias for each head, give no order that a transposition should keep.
    constexpr int64_t kShortRow = 32;
    const Expr row =
        Product(absl::MakeConstSpan(node.shape).subspan(dag_[node.operands[1]].rank()));
    return row != 1 && row.max() <= kShortRow ? Model{std::vector<double>(node.rank())}
                                              : RowMajor(node.shape);
  }
  const Dims& dims = node.as<ir::Gather>()->dims;
  Model model{{}, /*preferred=*/true};
  for (int left = dag_[node.operands[1]].rank(); left > 0; --left) {
    model.distances.push_back(from.distances[dims.back()] * (1 + std::ldexp(left, -10)));
  }
  for (int d = 0; d < std::ssize(from.distances); ++d) {
    if (!Contains(dims, d)) model.distances.push_back(from.distances[d]);
  }
  return model;
}

}  // namespace crossfuse
