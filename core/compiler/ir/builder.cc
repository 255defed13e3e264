#include "compiler/ir/builder.h"

namespace crossfuse {

Value DagBuilder::Append(DagNode node) {
  node.origin = origin_;
  return dag_.Append(std::move(node));
}

Value DagBuilder::Unary(ir::Operation op, Value x, Shape shape, std::vector<Expr> strides) {
  return Append({std::move(op), dag_[x].dtype, std::move(shape), {x}, origin_, std::move(strides)});
}

Value DagBuilder::Apply(Op op, std::vector<Value> operands) {
  const DagNode& last = dag_[operands.back()];
  return Append({ir::Pointwise{op}, IsComparison(op) ? DType::kBool : last.dtype, last.shape,
                 std::move(operands)});
}

Value DagBuilder::Cast(Value x, DType dtype) {
  return dag_[x].dtype == dtype ? x : Append({ir::Pointwise{Op::kCast}, dtype, dag_[x].shape, {x}});
}

Value DagBuilder::Fill(ir::Operation scalar, DType dtype, const Shape& shape) {
  const Value x = Append({std::move(scalar), dtype});
  return shape.empty() ? x : Unary(ir::Broadcast{}, x, shape);
}

Dag Rewrite(const Dag& old, Replacer replace) {
  Dag dag{.hints = old.hints};
  std::vector<Value> renamed;
  for (DagNode node : old.nodes) {
    for (Value& operand : node.operands) operand = renamed[operand.id];
    DagBuilder builder(dag, node.origin);
    const std::optional<Value> replaced = replace(builder, node, std::ssize(renamed));
    renamed.push_back(replaced ? *replaced : dag.Append(std::move(node)));
  }
  for (Value input : old.inputs) dag.inputs.push_back(renamed[input.id]);
  for (Value output : old.outputs) dag.outputs.push_back(renamed[output.id]);
  for (const auto& [input, value] : old.updates) {
    dag.updates.push_back({renamed[input.id], renamed[value.id]});
  }
  return dag;
}

}  // namespace crossfuse
