// The passes that rewrite a Dag, in the order in which they run.
#pragma once

#include "compiler/dag.h"

namespace crossfuse {

// Removes what computes nothing (views that change nothing, work on empty tensors, reductions of
// one element) and shares equal nodes, so that fusion sees the program's real shape. Afterwards
// every output and every operand of a call is a buffer, and no other value is materialized.
// It uses no algebra on values: little of that holds for NaN, infinities and signed zeros.
Dag Simplify(const Dag& dag);

// Drops dead nodes and decides where values would live, so that nothing is stored twice: users of
// a materialized value read that memory, a long concatenation and a scatter are built in place, and
// updates become stores into their inputs. Every other value gets the layout of its main operand.
Dag AssignMemory(const Dag& dag);

}  // namespace crossfuse
