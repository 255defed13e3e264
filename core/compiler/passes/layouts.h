// Chooses the order of a value's dims in memory, where no caller can see it.
//
// A value follows the operand that it mostly comes from, so that a kernel reads and writes in one
// order. A convolution's result has its channels last, because the kernel that makes it and those
// that read it then have their vectors along the channels. That order wins wherever it meets
// another, and so spreads through norms, residuals, pooling and concatenations, until a buffer with
// strides of its own ends it.
#pragma once

#include <vector>

#include "compiler/ir/dag.h"

namespace crossfuse {

class Layouts {
 public:
  // The Dag may still grow.
  explicit Layouts(const Dag& dag) : dag_(dag) {}

  // Dense strides for a node whose operands are in the Dag.
  std::vector<Expr> Choose(const DagNode& node);

 private:
  // How far apart neighbours along each dim lie in the memory that the elements mostly come from.
  // Only the order of those distances matters, and which are 0.
  struct Model {
    std::vector<double> distances;
    bool preferred = false;  // It comes from a convolution.
  };

  Model ModelOf(const DagNode& node) const;
  Model OfContraction(const DagNode& node) const;
  Model OfRegrouping(const DagNode& node) const;
  Model OfGather(const DagNode& node) const;
  Model Leading(const DagNode& node) const;
  Model RowMajor(const Shape& shape) const;
  Model FromStrides(const std::vector<Expr>& strides) const;

  const Dag& dag_;
  std::vector<Model> models_;  // For the Dag's first nodes.
};

}  // namespace crossfuse
