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
// Pairs of channels need a transposed image, and for so many pixels they pay for such a weight too.
constexpr int64_t kFewestPairedChannels = 16, kFewestPixelsForCopy = 64;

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

// Row-major, except that this dim is innermost.
std::vector<Expr> StridesWithLast(Shape shape, int dim) {
  const Expr count = std::exchange(shape[dim], 1);
  std::vector<Expr> strides = RowMajorStrides(shape);
  for (Expr& stride : strides) stride = stride * count;
  strides[dim] = 1;
  return strides;
}

// The dim of the views' source along which this dim of x takes single steps, if there is one.
std::optional<int> SourceDim(const Dag& dag, Value x, int dim) {
  Index first(dag[x].rank(), 0), second = first;
  second[dim] = 1;
  for (; dag[x].is_view(); x = dag[x].operands[0]) {
    first = OperandIndex(dag, dag[x], first);
    second = OperandIndex(dag, dag[x], second);
  }
  const auto [a, b] = std::ranges::mismatch(first, second);
  if (a == first.end() || *b != *a + 1) return std::nullopt;
  return static_cast<int>(a - first.begin());
}

// How a convolution in bf16 multiplies two channels at a time, which both operands then have last.
struct Pairing {
  int image_dim, weight_dim;
  bool copies_weight;
};

std::optional<Pairing> FindPairing(const Dag& dag, const DagNode& node, Layouts& layouts) {
  const Value x = node.operands[0], weight = node.operands[1];
  const auto [batch, summed] = *node.as<ir::Contract>();
  if (dag[x].dtype != DType::kBF16 || dag[weight].dtype != DType::kBF16 || summed == 0) {
    return std::nullopt;
  }
  const int dim = dag[x].rank() - summed, weight_dim = dag[weight].rank() - summed;
  const Expr& channels = dag[x].shape[dim];
  if (channels.min() < kFewestPairedChannels || channels.divisor() % 2 != 0 ||
      channels * FindWindows(dag, x).taps != dag.ReducedCount(node)) {
    return std::nullopt;
  }
  const std::optional<int> image_dim = SourceDim(dag, x, dim);
  const bool copies =
      layouts.Choose(dag.Unary(ir::Snapshot{}, weight, dag[weight].shape, -1))[weight_dim] != 1;
  const Expr pixels = Product(absl::MakeConstSpan(dag[x].shape).subspan(batch, dim - batch));
  if (!image_dim || (copies && dag.Hint(pixels) < kFewestPixelsForCopy)) return std::nullopt;
  return Pairing{*image_dim, weight_dim, copies};
}

}  // namespace

Dag StageWindows(const Dag& dag, const PlanOptions& options) {
  if (std::ranges::none_of(dag.nodes, [](const DagNode& node) { return node.is<ir::Window>(); })) {
    return dag;
  }
  Layouts layouts(dag);
  std::map<std::pair<int, int>, Value> copies;  // By source, and by the dim of its pairs or -1.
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
      const bool pads = windows.any && source.is<ir::Pad>();
      if (!windows.overlap && !pads) continue;
      const std::optional<Pairing> pairs = side == 0 && options.device.contraction_pairs
                                               ? FindPairing(dag, dag[id], layouts)
                                               : std::nullopt;
      const DType dtype = pairs ? source.dtype : ComputeType(source.dtype);
      if (!pairs && source.is_buffer() && source.dtype == dtype) continue;
      Value &x = node.operands[side], &other = node.operands[1 - side];
      const auto [copy, fresh] =
          copies.try_emplace({windows.source.id, pairs ? pairs->image_dim : -1});
      if (fresh) {
        const std::vector<Expr> dense =
            pairs ? StridesWithLast(source.shape, pairs->image_dim)
                  : layouts.Choose(dag.Unary(ir::Snapshot{}, windows.source, source.shape, -1));
        copy->second = CopyOf(b, b.Cast(FindWindows(b.dag(), x).source, dtype),
                              SpreadLines(dense, source.shape, dtype));
      }
      x = Replay(b, x, copy->second);
      other = pairs && pairs->copies_weight
                  ? CopyOf(b, other, StridesWithLast(b[other].shape, pairs->weight_dim))
                  : b.Cast(other, dtype);
      return b.Append(std::move(node));
    }
    return std::nullopt;
  });
}

}  // namespace crossfuse
