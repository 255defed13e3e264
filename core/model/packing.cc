#include "model/packing.h"

#include <algorithm>
#include <numeric>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/overlap.h"
#include "model/host_copy.h"
#include "model/rewrite.h"

namespace crossfuse {
namespace {

constexpr int64_t kFewestRows = 16;
constexpr int64_t kFewestChannels = 16;  // An image with fewer stays planar.

// The weight that a value is a view of, and its dims that are not 1 in the value's order.
struct View {
  Value input;
  Dims dims;
};

Dims LongDims(const Shape& shape) {
  Dims dims;
  for (int d = 0; d < std::ssize(shape); ++d) {
    if (shape[d] != 1) dims.push_back(d);
  }
  return dims;
}

int Place(const Dims& dims, int dim) {
  return static_cast<int>(std::ranges::find(dims, dim) - dims.begin());
}

// It sees through permutations, and through dims of 1 that come and go.
std::optional<View> ViewOf(const Graph& graph, const Node& node,
                           absl::Span<const std::optional<View>> views) {
  if (node.operands.size() != 1 || !views[node.operands[0].id]) return std::nullopt;
  View view = *views[node.operands[0].id];
  const Shape& shape = graph.node(node.operands[0]).shape;
  const Dims before = LongDims(shape), after = LongDims(node.shape);
  if (node.kind == NodeKind::kPermute) {
    const Dims old = view.dims;
    for (size_t i = 0; i < after.size(); ++i)
      view.dims[i] = old[Place(before, node.dims[after[i]])];
    return view;
  }
  const auto same = [&](int a, int b) { return shape[a] == node.shape[b]; };
  const bool renames = node.kind == NodeKind::kReshape || node.kind == NodeKind::kBroadcast;
  return renames && std::ranges::equal(before, after, same) ? std::optional(view) : std::nullopt;
}

// The order that suits this operand of a product, if there is one.
std::optional<Dims> OrderFor(const Graph& graph, const Node& product, int side, const View& view) {
  const Shape& shape = graph.node(product.operands[side]).shape;
  const Shape& whole = graph.node(view.input).shape;
  const Dims own = LongDims(shape);
  Dims summed;
  for (int d : product.contraction.summed(side)) {
    if (shape[d] != 1) summed.push_back(view.dims[Place(own, d)]);
  }
  const auto is_long = [&](int d) { return shape[d] != 1; };
  if (summed.empty() || own.size() != summed.size() + 1 ||
      std::ranges::any_of(product.contraction.batch(side), is_long)) {
    return std::nullopt;
  }
  Dims order;
  for (int d : view.dims) {
    if (std::ranges::count(summed, d) == 0) order.push_back(d);
  }
  const Expr rows = FloorDiv(Product(product.shape), whole[order[0]]);
  if (rows.max() < kFewestRows) return std::nullopt;
  // A convolution's channels come first in its weight, and last in its image.
  if (whole[summed[0]].min() >= kFewestChannels) std::ranges::rotate(summed, summed.begin() + 1);
  for (int d = 0; d < std::ssize(whole); ++d) {
    if (whole[d] == 1) order.push_back(d);
  }
  order.insert(order.end(), summed.begin(), summed.end());
  return order;
}

// For each tensor: nothing yet, the order that all its products want, or no dims if there is none.
using Orders = std::vector<std::optional<Dims>>;

void NoteUses(const SavedEntry& entry, Orders& orders) {
  const Graph& graph = entry.graph;
  std::vector<std::optional<View>> views(graph.size());
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph.node(id);
    const bool is_weight = node.kind == NodeKind::kInput && node.ref >= entry.arguments();
    views[id] = is_weight ? View{{id}, LongDims(node.shape)} : ViewOf(graph, node, views);
    for (int side = 0; side < std::ssize(node.operands) && !views[id]; ++side) {
      const std::optional<View>& view = views[node.operands[side].id];
      // A lookup of a few rows, as by a tied embedding, does not mind their order.
      if (!view || (node.kind == NodeKind::kGather && side == 0)) continue;
      const Dims order = node.kind == NodeKind::kContract
                             ? OrderFor(graph, node, side, *view).value_or(Dims())
                             : Dims();
      std::optional<Dims>& known =
          orders[entry.tensors[graph.node(view->input).ref - entry.arguments()]];
      known = known.value_or(order) == order ? order : Dims();
    }
  }
}

bool IsDense(const Tensor& x) {
  return x.numel() > 0 && x.span_bytes() == x.numel() * ByteSize(x.dtype) && !MayOverlapItself(x);
}

// The elements of an unpacked tensor, in the shape of its panels.
Tensor InPanels(Tensor x, const Packing& packing) {
  const Sizes sizes = std::exchange(x.sizes, {}), strides = std::exchange(x.strides, {});
  for (int d : packing.order) {
    x.sizes.push_back(sizes[d]);
    x.strides.push_back(strides[d]);
  }
  x.sizes.push_back(packing.panel);
  x.strides.push_back(x.strides[0]);
  x.sizes[0] /= packing.panel;
  x.strides[0] *= packing.panel;
  return x;
}

// What a packed tensor's bytes are.
Tensor Panels(const SavedTensor& tensor) {
  Tensor panels = InPanels(tensor.value, tensor.packing);
  panels.strides = RowMajorStrides(panels.sizes);
  return panels;
}

bool Keeps(const SavedTensor& tensor, int64_t panel) {
  return panel != 0 && tensor.packing.panel == panel;
}

}  // namespace

absl::Status PackWeights(ModelContents& model, int64_t panel) {
  Orders orders(model.tensors.size());
  for (const SavedEntry& entry : model.entries) NoteUses(entry, orders);
  std::vector<Tensor> values;
  for (const SavedTensor& tensor : model.tensors) values.push_back(tensor.value);
  for (size_t i = 0; i < orders.size(); ++i) {
    SavedTensor& tensor = model.tensors[i];
    const Packing packing{panel, orders[i].value_or(Dims())};
    const Tensor& value = values[i];
    // Bytes that another tensor shares would be stored twice.
    const auto shares = [&](const Tensor& other) {
      return &other != &value && other.base && MayOverlap(value, other);
    };
    if (packing.order.empty() || tensor.is_state || tensor.packing.panel != 0 ||
        value.dtype != DType::kF32 || value.rank() == kMaxRank || !IsDense(value) ||
        value.sizes[packing.order[0]] % panel != 0 || std::ranges::any_of(values, shares)) {
      continue;
    }
    XF_ASSIGN_OR_RETURN(const Tensor packed, RowMajorCopy(InPanels(value, packing)));
    tensor.value = {value.dtype, value.sizes, value.strides, packed.base, 0, nullptr, packed.owner};
    tensor.packing = packing;
  }
  return absl::OkStatus();
}

absl::Status VerifyPacking(const SavedTensor& tensor) {
  const auto& [panel, order] = tensor.packing;
  if (panel == 0 && order.empty()) return absl::OkStatus();
  Dims all(tensor.value.rank());
  std::iota(all.begin(), all.end(), 0);
  if (panel <= 0 || order.empty() || tensor.is_state || order.size() != all.size() ||
      !std::ranges::is_permutation(order, all) || !IsDense(tensor.value) ||
      tensor.value.sizes[order[0]] % panel != 0) {
    return Invalid(tensor.name, " cannot be packed as it says");
  }
  return absl::OkStatus();
}

Graph GraphFor(const ModelContents& model, const SavedEntry& entry, int64_t panel) {
  return RewriteGraph(entry.graph, [&](Graph& g, int id) -> std::optional<Value> {
    const Node& node = entry.graph.node(id);
    if (node.kind != NodeKind::kInput || node.ref < entry.arguments()) return std::nullopt;
    const SavedTensor& tensor = model.tensors[entry.tensors[node.ref - entry.arguments()]];
    if (!Keeps(tensor, panel)) return std::nullopt;
    const Dims& order = tensor.packing.order;
    const Sizes sizes = Panels(tensor).sizes;
    const Value panels = g.Input(node.dtype, {sizes.begin(), sizes.end()}, node.name);
    Dims joined = {0, node.rank()}, back(order.size());
    Shape shape;
    for (int i = 0; i < node.rank(); ++i) {
      if (i > 0) joined.push_back(i);
      back[order[i]] = i;
      shape.push_back(node.shape[order[i]]);
    }
    return g.Permute(g.Reshape(g.Permute(panels, joined), shape), back);
  });
}

Tensor LayoutFor(const SavedTensor& tensor, int64_t panel) {
  const Tensor x = Keeps(tensor, panel) ? Panels(tensor) : tensor.value;
  return {x.dtype, x.sizes, x.strides};
}

absl::StatusOr<Tensor> ValueFor(const SavedTensor& tensor, int64_t panel) {
  if (tensor.packing.panel == 0) return tensor.value;
  if (Keeps(tensor, panel)) return Panels(tensor);
  const Tensor& value = tensor.value;
  XF_ASSIGN_OR_RETURN(Tensor unpacked, Tensor::Empty(value.dtype, value.sizes, value.strides));
  CopyElements(Panels(tensor), InPanels(unpacked, tensor.packing));
  return unpacked;
}

}  // namespace crossfuse
