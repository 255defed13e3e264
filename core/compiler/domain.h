// The grid of a section, and where each value of a fused group lies on it.
//
// One node, the anchor, gives the grid its axes. A value's placement is an order of all the axes,
// or all the parallel ones, or all the inner ones, in which counting through them counts through
// the value in row-major order. Any such order visits each element once, so a placement can be a
// poor guess but never a wrong one. Placements spread from the anchor along the graph's edges: a
// reshape keeps one as it is, and a permute splits axes where it has to.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "compiler/dag.h"
#include "compiler/indexing.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

class Domain {
 public:
  struct Position {
    Store::Scope scope;
    Index index;
  };

  // `computed` lists the nodes that the section computes, and `stored` those to find a place for.
  // The anchor is a stage or a scatter, whose operand the grid covers, or else a stored node.
  Domain(const Dag& dag, absl::Span<const int> computed, absl::Span<const int> stored, int anchor);

  // Without a body.
  const Section& grid() const { return grid_; }

  // Nothing if the node's elements do not match the grid, its rows or its columns.
  std::optional<Position> PositionOf(int id) const;

  // Counts through `sizes` with the inner or the parallel axes, in the order that node `id` has
  // them.
  Index Sweep(bool inner, int id, const Shape& sizes) const;

 private:
  using Placement = std::vector<int>;
  struct Axis {
    Expr extent;
    bool inner = false;
    int high = -1, low = -1;  // Its halves, once it is split.
    int number = -1;          // In the grid.
  };

  Placement Leaves(const Placement& placement) const;
  Placement Select(const Placement& placement, bool inner) const;
  Expr Count(const Placement& placement) const;
  std::optional<Store::Scope> ScopeOf(const Placement& placement) const;
  std::optional<std::vector<Placement>> Align(const Placement& placement, const Shape& shape);
  std::optional<Placement> Drop(const Placement& placement, const Shape& shape, const Dims& dims);
  std::optional<Placement> Insert(const Placement& placement, const Shape& shape, const Dims& dims);
  std::optional<Placement> Cross(int user, int operand, bool forward);
  void Place(int id, const std::optional<Placement>& placement);
  void Spread();
  void Guess(int id);
  Index IndexOf(const Placement& placement, const Shape& shape) const;

  struct Edge {
    int user, operand;
    bool forward;
  };

  const Dag& dag_;
  std::vector<Axis> axes_;
  Placement whole_;  // The anchor's.
  absl::flat_hash_map<int, std::vector<Edge>> edges_;
  absl::flat_hash_map<int, Placement> placements_;
  std::vector<int> placed_;
  std::deque<Edge> sure_, doubtful_;
  Section grid_;
};

}  // namespace crossfuse
