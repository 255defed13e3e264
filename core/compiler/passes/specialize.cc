#include <algorithm>
#include <utility>

#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"

namespace crossfuse {
namespace {

// `sizes` and `offset` are the node's, in the plan's symbols.
ir::Operation OperationOf(const Graph& graph, const Node& node, const std::vector<Expr>& sizes,
                          const Expr& offset) {
  switch (node.kind) {
    case NodeKind::kInput: return ir::Input{node.ref};
    case NodeKind::kScalar: return ir::Scalar{node.ref};
    case NodeKind::kConstant: return ir::Constant{node.literal};
    case NodeKind::kSize: return ir::Size{sizes[0]};
    case NodeKind::kIota: return ir::Iota{node.dims[0]};
    case NodeKind::kPointwise: return ir::Pointwise{node.op};
    case NodeKind::kReduce: return ir::Reduce{node.reduction, node.dims};
    case NodeKind::kScan: return ir::Scan{node.reduction, node.dims[0]};
    case NodeKind::kArgSort: return ir::ArgSort{node.dims[0], node.ref != 0, sizes[0]};
    case NodeKind::kContract:
      return ir::Contract{static_cast<int>(node.contraction.a_batch.size()),
                          static_cast<int>(node.contraction.a_summed.size())};
    case NodeKind::kSoftmaxContract:
      return ir::SoftmaxContract{graph.rank(node.operands[1]) - 2,
                                 sizes.empty() ? std::nullopt : std::optional(sizes[0]),
                                 node.ref == 1};
    case NodeKind::kReshape: return ir::Reshape{};
    case NodeKind::kPermute: return ir::Permute{node.dims};
    case NodeKind::kBroadcast: return ir::Broadcast{node.dims};
    case NodeKind::kSlice: return ir::Slice{sizes, node.steps};
    case NodeKind::kWindow: return ir::Window{node.dims[0], node.steps[0], node.steps[1]};
    case NodeKind::kPad: return ir::Pad{sizes};
    case NodeKind::kCat: return ir::Cat{node.dims[0]};
    case NodeKind::kGather: return ir::Gather{node.dims};
    case NodeKind::kScatter:
      return ir::Scatter{node.dims, node.combines ? std::optional(node.reduction) : std::nullopt};
    case NodeKind::kMaterialize: return ir::Materialize{};
    case NodeKind::kAlias: return ir::Alias{offset};
    case NodeKind::kCall: return ir::Call{node.ref, node.name, node.traits};
    case NodeKind::kResult: return ir::Result{node.ref};
  }
  __builtin_unreachable();
}

// `node` still has the graph's operands and type.
Value AppendCanonical(DagBuilder b, DagNode node, const ContractDims& dims) {
  for (int side : {0, 1}) {
    Value& x = node.operands[side];
    const Dims order = dims.Order(side, b[x].rank());
    if (std::ranges::is_sorted(order)) continue;
    Shape shape;
    for (int d : order) shape.push_back(b[x].shape[d]);
    x = b.Unary(ir::Permute{order}, x, std::move(shape));
  }
  const DType result = std::exchange(node.dtype, AccumulatorType(b[node.operands[0]].dtype));
  return b.Cast(b.Append(std::move(node)), result);
}

}  // namespace

Expr Signature::Translate(const Expr& e) const {
  return Substitute(e, [&](const Expr& symbol) { return symbols[symbol.var().index]; });
}

Dag Specialize(const Graph& graph, const Specialization& specialization) {
  const Signature& signature = specialization.signature;
  const auto translate = [&](std::vector<Expr> exprs) {
    for (Expr& e : exprs) e = signature.Translate(e);
    return exprs;
  };
  Dag dag{.hints = specialization.values};
  std::vector<Value> renamed;
  const auto rename = [&](std::vector<Value> values) {
    for (Value& x : values) x = renamed[x.id];
    return values;
  };
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph.node(id);
    const std::vector<Expr> sizes =
        node.kind == NodeKind::kInput ? signature.strides[node.ref] : translate(node.sizes);
    std::vector<Value> operands = rename(node.operands);
    Expr offset = signature.Translate(node.offset);
    if (node.kind == NodeKind::kAlias) {
      offset = offset + dag[operands[0]].offset();
      operands[0].id = dag.Source(operands[0].id);
    }
    DagNode made = {OperationOf(graph, node, sizes, offset),
                    node.dtype,
                    translate(node.shape),
                    std::move(operands),
                    id,
                    node.is_buffer() ? sizes : std::vector<Expr>()};
    renamed.push_back(node.kind == NodeKind::kContract
                          ? AppendCanonical({dag, id}, std::move(made), node.contraction)
                          : dag.Append(std::move(made)));
  }
  dag.inputs = rename(graph.inputs());
  dag.outputs = rename(graph.outputs());
  for (const auto& [input, value] : graph.updates()) {
    dag.updates.push_back({renamed[input.id], renamed[value.id]});
  }
  return dag;
}

}  // namespace crossfuse
