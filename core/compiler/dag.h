// The compiler's working form of a graph: specialized, rewritable, and with memory made explicit.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "crossfuse/graph.h"

namespace crossfuse {

struct DagNode : Node {
  int origin = -1;  // The node of the user's graph that it came from.
  // Its layout when it is in memory. An input, call result, alias or materialized value brings its
  // own; AssignMemory chooses the others'.
  std::vector<Expr> strides;
  // A kMaterialize or kScatter with `into` has no memory of its own. It writes to that node's, from
  // `offset`.
  Value into;
  // A kCat that is memory, filled by its operands: kMaterialize nodes `into` it.
  bool assembled = false;
  // A copy that stands between the readers of an input and the update that overwrites it.
  bool staging = false;

  // No kernel can compute it; it has to be loaded.
  bool only_in_memory() const {
    return kind == NodeKind::kInput || kind == NodeKind::kResult || kind == NodeKind::kAlias ||
           assembled;
  }
  bool must_be_stored() const {
    return kind == NodeKind::kMaterialize || kind == NodeKind::kScatter;
  }
  bool is_view() const { return kind >= NodeKind::kReshape && kind <= NodeKind::kSlice; }
};

// Operands come before their users, and readers of an input before the store that updates it. An
// alias's operand is never an alias.
struct Dag {
  std::vector<DagNode> nodes;
  std::vector<Value> inputs, outputs;
  std::vector<InputUpdate> updates;
  // The symbols' values in the call that the plan is first made for. They guide choices that
  // affect only speed.
  std::vector<int64_t> hints;

  int size() const { return static_cast<int>(nodes.size()); }
  const DagNode& operator[](Value x) const { return nodes[x.id]; }
  const DagNode& operator[](int id) const { return nodes[id]; }
  Value Append(DagNode node);

  // The node whose contents a load of this one sees: itself, or an alias's base.
  int Source(int id) const {
    return nodes[id].kind == NodeKind::kAlias ? nodes[id].operands[0].id : id;
  }
  // The node that owns the memory in which this one is stored.
  int Owner(int id) const;
  double Hint(const Expr& e) const { return static_cast<double>(Evaluate(e, hints)); }
  double Elements(int id) const;
  // What reading all of it would move. Repeated elements of a buffer count once.
  double Bytes(int id) const;
  // How many elements a kReduce combines into each result.
  Expr ReducedCount(const DagNode& reduce) const;
  // Whether a kReduce is a window small enough to be written out as pointwise ops.
  bool IsUnrolled(const DagNode& reduce) const;
  // A kScan, or a kReduce that is not unrolled.
  bool IsStage(const DagNode& node) const;
};

bool Contains(const Dims& dims, int dim);
bool IsEmpty(const Shape& shape);  // Known to have no elements.
Shape WithoutOnes(const Shape& shape);

std::string ToString(const Dag& dag);

}  // namespace crossfuse
