#include <algorithm>
#include <map>

#include "compiler/ir/builder.h"
#include "compiler/ir/views.h"
#include "compiler/passes/layouts.h"
#include "compiler/passes/passes.h"

namespace crossfuse {
namespace {

// Pixels that lie a multiple of so many bytes apart would crowd into a few sets of a cache.
constexpr int64_t kCrowdingBytes = 512, kCacheLineBytes = 64;

// Leaves a gap after each line of such a length.
std::vector<Expr> SpreadLines(std::vector<Expr> strides, const Shape& shape, DType dtype) {
  for (size_t d = 0; d < shape.size(); ++d) {
    const Expr& line = shape[d];
    if (strides[d] != 1 || !line.is_constant() || line == 0 ||
        line.constant() * ByteSize(dtype) % kCrowdingBytes != 0) {
      continue;
    }
    for (size_t other = 0; other < shape.size(); ++other) {
      const std::optional<Expr> lines = DivideExactly(strides[other], line);
      if (other != d && lines) strides[other] = *lines * (line + kCacheLineBytes / ByteSize(dtype));
    }
    break;
  }
  return strides;
}

// Behind an alias, the copy cannot be fused with its readers.
Value CopyOf(DagBuilder& b, Value x, const std::vector<Expr>& strides) {
  const Shape shape = b[x].shape;
  return b.Unary(ir::Alias{}, b.Unary(ir::Materialize{}, x, shape, strides), shape, strides);
}

// The views that lead to x, on another source.
Value Replay(DagBuilder& b, Value x, Value source) {
  const DagNode view = b[x];
  return view.is_view() ? b.Unary(view.op, Replay(b, view.operands[0], source), view.shape)
                        : source;
}

// [channels..., the rest...], with the channels innermost.
Value WithChannelsLast(DagBuilder& b, Value weight, int channel_dims) {
  Shape order = b[weight].shape;
  if (Product(absl::MakeConstSpan(order).first(channel_dims)) == 1) return weight;
  std::vector<Expr> strides = RowMajorStrides(order);
  const Expr channels = Product(absl::MakeConstSpan(order).first(channel_dims));
  order.resize(channel_dims);
  for (Expr& stride : strides) stride = stride * channels;
  std::ranges::copy(RowMajorStrides(order), strides.begin());
  return CopyOf(b, weight, strides);
}

}  // namespace

Dag StageWindows(const Dag& dag, const PlanOptions& options) {
  if (std::ranges::none_of(dag.nodes, [](const DagNode& node) { return node.is<ir::Window>(); })) {
    return dag;
  }
  Layouts layouts(dag);
  std::map<int, Value> copies;
  return Rewrite(dag, [&](DagBuilder& b, DagNode node, int id) -> std::optional<Value> {
    if (!node.is<ir::Contract>()) return std::nullopt;
    if (IsStencil(dag, dag[id])) {
      const int channel_dims = b[node.operands[1]].rank() - node.as<ir::Contract>()->summed;
      node.operands[1] = WithChannelsLast(b, node.operands[1], channel_dims);
      return b.Append(std::move(node));
    }
    if (options.device.contraction_pads) return std::nullopt;
    for (int side : {0, 1}) {
      const Windows windows = FindWindows(dag, dag[id].operands[side]);
      const DagNode& source = dag[windows.source];
      const DType wide = ComputeType(source.dtype);
      const bool pads = windows.any && source.is<ir::Pad>();
      if (!(windows.overlap || pads) || (source.is_buffer() && source.dtype == wide)) continue;
      Value& x = node.operands[side];
      const auto [copy, fresh] = copies.try_emplace(windows.source.id);
      if (fresh) {
        const std::vector<Expr> dense =
            layouts.Choose(dag.Unary(ir::Snapshot{}, windows.source, source.shape, -1));
        copy->second = CopyOf(b, b.Cast(FindWindows(b.dag(), x).source, wide),
                              SpreadLines(dense, source.shape, wide));
      }
      x = Replay(b, x, copy->second);
      node.operands[1 - side] = b.Cast(node.operands[1 - side], wide);
      return b.Append(std::move(node));
    }
    return std::nullopt;
  });
}

}  // namespace crossfuse
