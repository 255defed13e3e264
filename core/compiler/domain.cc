#include "compiler/domain.h"

#include <algorithm>

#include "compiler/roots.h"

namespace crossfuse {
namespace {

constexpr size_t kMaxGridAxes = 24;

// The dims along which a broadcast repeats its operand.
Dims RepeatedDims(const DagNode& broadcast, const DagNode& operand) {
  Dims repeated;
  for (int d = 0; d < broadcast.rank(); ++d) {
    const auto from = std::ranges::find(broadcast.dims, d);
    if (from == broadcast.dims.end() || operand.shape[from - broadcast.dims.begin()] == 1) {
      repeated.push_back(d);
    }
  }
  return repeated;
}

}  // namespace

Domain::Domain(const Dag& dag, absl::Span<const int> computed, absl::Span<const int> stored,
               int anchor)
    : dag_(dag) {
  for (int user : computed) {
    for (Value operand : ComputedFrom(dag[user])) {
      edges_[user].push_back({user, operand.id, false});
      edges_[operand.id].push_back({user, operand.id, true});
    }
  }
  const DagNode& node = dag[anchor];
  const bool stage = dag.IsStage(node);
  const int covered = stage || node.kind == NodeKind::kScatter ? ComputedFrom(node)[0].id : anchor;
  for (int d = 0; d < dag[covered].rank(); ++d) {
    if (dag[covered].shape[d] == 1) continue;
    whole_.push_back(std::ssize(axes_));
    axes_.push_back({dag[covered].shape[d], stage && Contains(node.dims, d)});
  }
  Place(covered, whole_);
  // Before anything else can suggest another order for it.
  if (stage) Place(anchor, node.kind == NodeKind::kScan ? whole_ : Select(whole_, false));
  Spread();
  for (int id : stored) {
    if (!placements_.contains(id) && dag[id].kind != NodeKind::kScatter) Guess(id);
  }
  for (bool inner : {false, true}) {
    for (int axis : Select(whole_, inner)) {
      axes_[axis].number = grid_.rank();
      grid_.extents.push_back(axes_[axis].extent);
    }
    if (!inner) grid_.parallel = grid_.rank();
  }
}

Domain::Placement Domain::Leaves(const Placement& placement) const {
  Placement leaves, pending(placement.rbegin(), placement.rend());
  while (!pending.empty()) {
    const int axis = pending.back();
    pending.pop_back();
    if (axes_[axis].high < 0) {
      leaves.push_back(axis);
    } else {
      pending.insert(pending.end(), {axes_[axis].low, axes_[axis].high});
    }
  }
  return leaves;
}

Domain::Placement Domain::Select(const Placement& placement, bool inner) const {
  Placement leaves = Leaves(placement);
  std::erase_if(leaves, [&](int axis) { return axes_[axis].inner != inner; });
  return leaves;
}

Expr Domain::Count(const Placement& placement) const {
  Expr count = 1;
  for (int axis : placement) count = count * axes_[axis].extent;
  return count;
}

std::optional<Store::Scope> Domain::ScopeOf(const Placement& placement) const {
  const size_t parallel = Select(placement, false).size(), inner = Select(placement, true).size();
  const bool all_parallel = parallel == Select(whole_, false).size();
  const bool all_inner = inner == Select(whole_, true).size();
  if (all_parallel && all_inner) return Store::Scope::kElement;
  if (all_parallel && inner == 0) return Store::Scope::kRow;
  if (all_inner && inner > 0 && parallel == 0) return Store::Scope::kColumn;
  return std::nullopt;
}

// The axes of each dim, after splitting those that straddle two dims.
std::optional<std::vector<Domain::Placement>> Domain::Align(const Placement& placement,
                                                            const Shape& shape) {
  Placement pending = Leaves(placement);
  std::ranges::reverse(pending);
  std::vector<Placement> dims(shape.size());
  for (size_t d = 0; d < shape.size(); ++d) {
    for (Expr left = shape[d]; left != 1;) {
      if (pending.empty()) return std::nullopt;
      const int axis = pending.back();
      pending.pop_back();
      const Axis whole = axes_[axis];
      if (const std::optional<Expr> rest = DivideExactly(left, whole.extent)) {
        dims[d].push_back(axis);
        left = *rest;
        continue;
      }
      const std::optional<Expr> low = DivideExactly(whole.extent, left);
      if (!low || low->min() < 0 || left.min() < 0 || Leaves(whole_).size() >= kMaxGridAxes) {
        return std::nullopt;
      }
      axes_[axis].high = std::ssize(axes_);
      axes_[axis].low = axes_[axis].high + 1;
      axes_.insert(axes_.end(), {{left, whole.inner}, {*low, whole.inner}});
      pending.insert(pending.end(), {axes_[axis].low, axes_[axis].high});
    }
  }
  return pending.empty() ? std::optional(dims) : std::nullopt;
}

std::optional<Domain::Placement> Domain::Drop(const Placement& placement, const Shape& shape,
                                              const Dims& dims) {
  const auto aligned = Align(placement, shape);
  if (!aligned) return std::nullopt;
  Placement kept;
  for (int d = 0; d < std::ssize(shape); ++d) {
    if (!Contains(dims, d)) kept.insert(kept.end(), (*aligned)[d].begin(), (*aligned)[d].end());
  }
  return kept;
}

// The reverse of Drop: the axes that the placement lacks fill `dims` of `shape`.
std::optional<Domain::Placement> Domain::Insert(const Placement& placement, const Shape& shape,
                                                const Dims& dims) {
  const std::optional<Store::Scope> scope = ScopeOf(placement);
  if (scope == Store::Scope::kElement) return std::nullopt;
  const Placement others = Select(whole_, scope == Store::Scope::kRow);
  Shape kept_sizes, new_sizes;
  for (int d = 0; d < std::ssize(shape); ++d) {
    (Contains(dims, d) ? new_sizes : kept_sizes).push_back(shape[d]);
  }
  if (Product(new_sizes) != Count(others)) return std::nullopt;
  const auto kept = Align(placement, kept_sizes), added = Align(others, new_sizes);
  if (!kept || !added) return std::nullopt;
  Placement all;
  for (int d = 0, next_kept = 0, next_added = 0; d < std::ssize(shape); ++d) {
    const Placement& part = Contains(dims, d) ? (*added)[next_added++] : (*kept)[next_kept++];
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

// The placement that one end of an edge suggests for the other.
std::optional<Domain::Placement> Domain::Cross(int user, int operand, bool forward) {
  const DagNode &node = dag_[user], &source = dag_[operand];
  const Placement from = placements_.at(forward ? operand : user);
  switch (node.kind) {
    case NodeKind::kPermute: {
      const auto aligned = Align(from, forward ? source.shape : node.shape);
      if (!aligned) return std::nullopt;
      Placement permuted;
      for (int d = 0; d < node.rank(); ++d) {
        const int was =
            forward ? node.dims[d] : std::ranges::find(node.dims, d) - node.dims.begin();
        permuted.insert(permuted.end(), (*aligned)[was].begin(), (*aligned)[was].end());
      }
      return permuted;
    }
    case NodeKind::kBroadcast: {
      const Dims repeated = RepeatedDims(node, source);
      return forward ? Insert(from, node.shape, repeated) : Drop(from, node.shape, repeated);
    }
    case NodeKind::kReduce:
      if (dag_.ReducedCount(node) == 1) return from;
      return forward ? Drop(from, source.shape, node.dims) : Insert(from, source.shape, node.dims);
    case NodeKind::kScatter: return std::nullopt;
    default: return from;  // Place refuses it where the numbers of elements differ.
  }
}

void Domain::Place(int id, const std::optional<Placement>& placement) {
  if (!placement || !ScopeOf(*placement) || Count(*placement) != Product(dag_[id].shape)) return;
  placements_.emplace(id, *placement);
  placed_.push_back(id);
  const auto edges = edges_.find(id);
  if (edges == edges_.end()) return;
  const bool is_computed = std::ranges::any_of(edges->second, [](Edge e) { return !e.forward; });
  for (const Edge& edge : edges->second) {
    // Inserting axes guesses their order, and two readers of one buffer need not agree.
    const NodeKind kind = dag_[edge.user].kind;
    const bool inserts = kind == (edge.forward ? NodeKind::kBroadcast : NodeKind::kReduce);
    (inserts || !is_computed ? doubtful_ : sure_).push_back(edge);
  }
}

void Domain::Spread() {
  while (!sure_.empty() || !doubtful_.empty()) {
    std::deque<Edge>& queue = sure_.empty() ? doubtful_ : sure_;
    const Edge edge = queue.front();
    queue.pop_front();
    const int target = edge.forward ? edge.user : edge.operand;
    if (!placements_.contains(target)) Place(target, Cross(edge.user, edge.operand, edge.forward));
  }
}

// For a value that only slices, pads or gathers connect to the rest.
void Domain::Guess(int id) {
  const auto twin =
      std::ranges::find(placed_, dag_[id].shape, [&](int other) { return dag_[other].shape; });
  const Placement choices[] = {twin == placed_.end() ? whole_ : placements_.at(*twin),
                               Select(whole_, false), Select(whole_, true)};
  for (const Placement& choice : choices) {
    if (!placements_.contains(id)) Place(id, choice);
  }
  Spread();
}

Index Domain::IndexOf(const Placement& placement, const Shape& shape) const {
  Index index;
  Shape extents;
  for (int axis : Leaves(placement)) {
    index.push_back(grid_.axis(axes_[axis].number));
    extents.push_back(axes_[axis].extent);
  }
  return Reindex(index, extents, shape);
}

std::optional<Domain::Position> Domain::PositionOf(int id) const {
  const auto it = placements_.find(id);
  if (it == placements_.end()) return std::nullopt;
  return Position{*ScopeOf(it->second), IndexOf(it->second, dag_[id].shape)};
}

Index Domain::Sweep(bool inner, int id, const Shape& sizes) const {
  const auto it = placements_.find(id);
  const bool usable = it != placements_.end() && ScopeOf(it->second) == Store::Scope::kElement;
  return IndexOf(Select(usable ? it->second : whole_, inner), sizes);
}

}  // namespace crossfuse
