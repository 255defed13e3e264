// The iteration domain of a section: its axes, and the element of each stored value that belongs to
// each position.
//
// One node, the anchor, gives the domain its axes. Each other value gets an order of the axes (all
// of them, or only the parallel or only the inner ones), and counting through the axes in that
// order counts through the value's elements in row-major order. Every order visits each element
// once, so a poor guess costs speed and never gives a wrong result. Orders spread from the anchor
// along the graph's edges, and an axis is split where a dim ends within it:
//
//   %1: f32[8, 6] = exp %0                 the anchor     i0 < 8, i1 < 6
//   %2: f32[8, 2, 3] = reshape %1          the same order, (i0, i1)
//   %3: f32[3, 8, 2] = permute %2          i1 is split into i1 < 2, i2 < 3, and the order is (i2,
//   i0, i1)
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "compiler/ir/dag.h"
#include "compiler/ir/views.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

class Domain {
 public:
  struct Position {
    Store::Scope scope;
    Index index;
    uint64_t axes = 0;  // As in Store.
  };
  // For each product that sums over the inner axes, which of its operands holds the weights.
  using Weights = absl::flat_hash_map<int, int>;

  // `computed` lists the nodes that the section computes, and `stored` those to find a place for.
  // The anchor is a stage or a scatter, whose operand the grid covers, or else a stored node. If
  // it is in `weights`, the grid covers that operand, and local axes run along the other's own
  // dims. Those of a sort run along its ranks.
  Domain(const Dag& dag, absl::Span<const int> computed, absl::Span<const int> stored, int anchor,
         Weights weights);

  // Without a body.
  const Section& grid() const { return grid_; }

  const Weights& weights() const { return weights_; }

  // Nothing if the node's elements do not match the grid, its rows or its columns.
  std::optional<Position> PositionOf(int id) const;

  // Counts through `sizes` with the inner or the parallel axes, in the order that node `id` has
  // them.
  Index IndexAlong(bool inner, int id, const Shape& sizes) const;

  // The same with the local axes.
  Index IndexOfFeatures(const Shape& sizes) const { return IndexOf(features_, sizes); }

 private:
  enum Role : uint8_t { kParallel, kInner, kLocal };
  using AxisOrder = std::vector<int>;
  struct Axis {
    Expr extent;
    Role role = kParallel;
    int high = -1, low = -1;  // Its halves, once it is split.
    int number = -1;          // In the grid.
  };

  AxisOrder Leaves(const AxisOrder& order) const;
  AxisOrder Select(const AxisOrder& order, Role role) const;
  Expr Count(const AxisOrder& order) const;
  std::optional<Store::Scope> ScopeOf(const AxisOrder& order) const;
  std::optional<std::vector<AxisOrder>> Align(const AxisOrder& order, const Shape& shape);
  std::optional<AxisOrder> Drop(const AxisOrder& order, const Shape& shape, const Dims& dims);
  std::optional<AxisOrder> Insert(const AxisOrder& order, const Shape& shape, const Dims& dims);
  std::optional<AxisOrder> SumOver(const AxisOrder& order, int product);
  std::optional<AxisOrder> Propagate(int user, int operand, bool forward);
  void Assign(int id, const std::optional<AxisOrder>& order);
  void Spread();
  void Guess(int id);
  Index IndexOf(const AxisOrder& order, const Shape& shape) const;

  struct Edge {
    int user, operand;
    bool forward;
  };

  const Dag& dag_;
  std::vector<Axis> axes_;
  const Weights weights_;
  AxisOrder whole_, features_;  // The anchor's.
  absl::flat_hash_map<int, std::vector<Edge>> edges_;
  absl::flat_hash_map<int, AxisOrder> orders_;
  std::vector<int> assigned_;
  std::deque<Edge> exact_edges_, guessed_edges_;
  Section grid_;
};

}  // namespace crossfuse
