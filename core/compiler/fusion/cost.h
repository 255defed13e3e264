// What running a section costs, in a form that holds for any device that is bound by memory.
#pragma once

#include "compiler/lower/lower.h"

namespace crossfuse {

struct Cost {
  double bytes_read = 0;        // Each element counts once.
  double bytes_read_again = 0;  // By later sweeps over rows too long to stay on chip.
  double bytes_written = 0;
  double work = 0;  // In the units of OpInfo::cost.

  double bytes() const { return bytes_read + bytes_written; }
  // With the launch itself, as the bytes that could be moved in the same time.
  double total() const;
};

// At the hinted sizes.
Cost EstimateCost(const Dag& dag, const Lowered& lowered);

// The bytes that it reads, with each element counted once, and those that it writes.
std::pair<Expr, Expr> CountTraffic(const Dag& dag, const Lowered& lowered);

// A node's elements in memory. `size` turns each of its sizes into a Number.
template <typename Number>
Number DistinctElements(const DagNode& node, auto size) {
  Number elements = 1;
  for (int d = 0; d < node.rank(); ++d) {
    if (node.strides[d] != 0) elements = elements * size(node.shape[d]);
  }
  return elements;
}

}  // namespace crossfuse
