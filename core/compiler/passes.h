// The passes that rewrite a Dag, in the order in which they run.
#pragma once

#include "absl/functional/function_ref.h"
#include "compiler/dag.h"

namespace crossfuse {

// A new Dag in which each node is replaced by what `replace` appends and returns. It is given the
// node with its operands already replaced, and its old number.
Dag Rebuild(const Dag& old, absl::FunctionRef<Value(Dag&, DagNode, int)> replace);

// Removes what computes nothing (views that change nothing, work on empty tensors, reductions of
// one element) and shares equal nodes, so that fusion sees the program's real shape. Afterwards
// every output and every operand of a call is a buffer, and no other value is materialized.
// A long chain of slices, of pads or of cats becomes one node.
// It uses no algebra on values: little of that holds for NaN, infinities and signed zeros.
Dag Simplify(const Dag& dag);

// A sum of select(iota == position, value, 0) has at most one term, so it needs no pass over the
// row. Every gradient of a loss that picks a class has one.
Dag FoldOneHotSums(const Dag& dag);

// Takes a reduction in two steps where a related one runs along some of its dims, as a loss does
// after a softmax. The first step can then share that one's pass, and the second is small.
Dag SplitReductions(const Dag& dag);

// Drops dead nodes and decides where values would live, so that nothing is stored twice: users of
// a materialized value read that memory, a long concatenation and a scatter are built in place, and
// updates become stores into their inputs. Every other value gets the layout of its main operand.
Dag AssignMemory(const Dag& dag);

}  // namespace crossfuse
