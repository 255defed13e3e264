#include "compiler/passes/passes.h"

namespace crossfuse {
namespace {

// `sizes` and `offset` are the node's, in the plan's symbols.
ir::Operation OperationOf(const Node& node, const std::vector<Expr>& sizes, const Expr& offset) {
  switch (node.kind) {
    case NodeKind::kInput: return ir::Input{node.ref};
    case NodeKind::kScalar: return ir::Scalar{node.ref};
    case NodeKind::kConstant: return ir::Constant{node.literal};
    case NodeKind::kSize: return ir::Size{sizes[0]};
    case NodeKind::kIota: return ir::Iota{node.dims[0]};
    case NodeKind::kPointwise: return ir::Pointwise{node.op};
    case NodeKind::kReduce: return ir::Reduce{node.reduction, node.dims};
    case NodeKind::kScan: return ir::Scan{node.reduction, node.dims[0]};
    case NodeKind::kMatmul: return ir::Matmul{};
    case NodeKind::kReshape: return ir::Reshape{};
    case NodeKind::kPermute: return ir::Permute{node.dims};
    case NodeKind::kBroadcast: return ir::Broadcast{node.dims};
    case NodeKind::kSlice: return ir::Slice{sizes, node.steps};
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
  Dag dag{.inputs = graph.inputs(),
          .outputs = graph.outputs(),
          .updates = graph.updates(),
          .hints = specialization.values};
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph.node(id);
    const std::vector<Expr> sizes =
        node.kind == NodeKind::kInput ? signature.strides[node.ref] : translate(node.sizes);
    std::vector<Value> operands = node.operands;
    Expr offset = signature.Translate(node.offset);
    if (node.kind == NodeKind::kAlias) {
      offset = offset + dag[operands[0]].offset();
      operands[0].id = dag.Source(operands[0].id);
    }
    dag.Append({OperationOf(node, sizes, offset), node.dtype, translate(node.shape),
                std::move(operands), id, node.is_buffer() ? sizes : std::vector<Expr>()});
  }
  return dag;
}

}  // namespace crossfuse
