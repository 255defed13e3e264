// Rewriting a Dag node by node.
#pragma once

#include "absl/functional/function_ref.h"
#include "compiler/ir/dag.h"

namespace crossfuse {

// Appends the nodes that replace one node, and gives them its origin.
class DagBuilder {
 public:
  DagBuilder(Dag& dag, int origin) : dag_(dag), origin_(origin) {}

  const Dag& dag() const { return dag_; }
  const DagNode& operator[](Value x) const { return dag_[x]; }

  Value Append(DagNode node);
  Value Unary(ir::Operation op, Value x, Shape shape, std::vector<Expr> strides = {});
  Value Apply(Op op, std::vector<Value> operands);
  Value Cast(Value x, DType dtype);  // x itself, if it has that type.
  // A Constant or a Size, repeated to fill the shape.
  Value Fill(ir::Operation scalar, DType dtype, const Shape& shape);

 private:
  Dag& dag_;
  const int origin_;
};

// A new Dag in which each node is replaced by what `replace` returns, or kept if that is nothing.
// It is given the node with its operands already replaced, and its old number.
using Replacer = absl::FunctionRef<std::optional<Value>(DagBuilder&, const DagNode&, int)>;
Dag Rewrite(const Dag& old, Replacer replace);

}  // namespace crossfuse
