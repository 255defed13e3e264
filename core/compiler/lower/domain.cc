#include "compiler/lower/domain.h"

#include <algorithm>

namespace crossfuse {
namespace {

constexpr size_t kMaxGridAxes = 24;

// The dims along which a broadcast repeats its operand.
Dims RepeatedDims(const Dag& dag, const DagNode& broadcast) {
  const std::vector<DimMap> map = *MapDims(dag, broadcast);
  Dims repeated;
  for (int d = 0; d < broadcast.rank(); ++d) {
    if (std::ranges::count(map, d, &DimMap::dim) == 0) repeated.push_back(d);
  }
  return repeated;
}

int SummedDims(const DagNode& product) {
  return product.is<ir::Contract>() ? product.as<ir::Contract>()->summed : 1;
}

}  // namespace

Domain::Domain(const Dag& dag, absl::Span<const int> computed, absl::Span<const int> stored,
               int anchor, Weights weights)
    : dag_(dag), weights_(std::move(weights)) {
  for (int user : computed) {
    for (Value operand : ComputedFrom(dag[user])) {
      edges_[user].push_back({user, operand.id, false});
      edges_[operand.id].push_back({user, operand.id, true});
    }
  }
  const DagNode& node = dag[anchor];
  const bool stage = dag.IsStage(node), sums = weights_.contains(anchor);
  int covered = stage || node.is<ir::Scatter>() ? ComputedFrom(node)[0].id : anchor;
  Dims inner = stage ? node.stage_dims() : Dims();
  const auto add = [&](AxisOrder& order, const Expr& extent, Role role) {
    if (extent == 1) return;
    order.push_back(std::ssize(axes_));
    axes_.push_back({extent, role});
  };
  if (sums) {
    const int side = weights_.at(anchor);
    covered = node.operands[side].id;
    const int kept = dag[covered].rank() - SummedDims(node);
    for (int d = kept; d < dag[covered].rank(); ++d) inner.push_back(d);
    const int first = side == 0 ? kept : node.as<ir::Contract>()->batch;
    for (int d = 0; d < node.rank() - kept; ++d) add(features_, node.shape[first + d], kLocal);
  }
  if (node.is<ir::ArgSort>()) add(features_, node.shape.back(), kLocal);
  for (int d = 0; d < dag[covered].rank(); ++d) {
    add(whole_, dag[covered].shape[d], Contains(inner, d) ? kInner : kParallel);
  }
  Assign(covered, whole_);
  // Before anything else can suggest another order for it.
  if (stage) {
    AxisOrder order = node.is<ir::Scan>() ? whole_ : Select(whole_, kParallel);
    order.insert(order.end(), features_.begin(), features_.end());
    Assign(anchor, order);
  }
  Spread();
  for (int id : stored) {
    if (!orders_.contains(id) && !dag[id].is<ir::Scatter>()) Guess(id);
  }
  for (Role role : {kParallel, kInner, kLocal}) {
    for (int axis : Select(role == kLocal ? features_ : whole_, role)) {
      axes_[axis].number = grid_.rank();
      grid_.extents.push_back(axes_[axis].extent);
    }
    if (role == kParallel) grid_.parallel = grid_.rank();
  }
  grid_.local = std::ssize(Leaves(features_));
}

Domain::AxisOrder Domain::Leaves(const AxisOrder& order) const {
  AxisOrder leaves, pending(order.rbegin(), order.rend());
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

Domain::AxisOrder Domain::Select(const AxisOrder& order, Role role) const {
  AxisOrder leaves = Leaves(order);
  std::erase_if(leaves, [&](int axis) { return axes_[axis].role != role; });
  return leaves;
}

Expr Domain::Count(const AxisOrder& order) const {
  Expr count = 1;
  for (int axis : order) count = count * axes_[axis].extent;
  return count;
}

std::optional<Store::Scope> Domain::ScopeOf(const AxisOrder& order) const {
  const size_t parallel = Select(order, kParallel).size(), inner = Select(order, kInner).size();
  const bool all_parallel = parallel == Select(whole_, kParallel).size();
  const bool all_inner = inner == Select(whole_, kInner).size();
  if (const size_t local = Select(order, kLocal).size(); local > 0) {
    const bool fits = all_parallel && inner == 0 && local == Leaves(features_).size();
    return fits ? std::optional(Store::Scope::kAxes) : std::nullopt;
  }
  if (all_parallel && all_inner) return Store::Scope::kElement;
  if (all_parallel && inner == 0) return Store::Scope::kRow;
  if (all_inner && inner > 0 && parallel == 0) return Store::Scope::kColumn;
  return std::nullopt;
}

// The axes of each dim, after splitting those that straddle two dims.
std::optional<std::vector<Domain::AxisOrder>> Domain::Align(const AxisOrder& order,
                                                            const Shape& shape) {
  AxisOrder pending = Leaves(order);
  std::ranges::reverse(pending);
  std::vector<AxisOrder> dims(shape.size());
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
      axes_.insert(axes_.end(), {{left, whole.role}, {*low, whole.role}});
      pending.insert(pending.end(), {axes_[axis].low, axes_[axis].high});
    }
  }
  return pending.empty() ? std::optional(dims) : std::nullopt;
}

std::optional<Domain::AxisOrder> Domain::Drop(const AxisOrder& order, const Shape& shape,
                                              const Dims& dims) {
  const auto aligned = Align(order, shape);
  if (!aligned) return std::nullopt;
  AxisOrder kept;
  for (int d = 0; d < std::ssize(shape); ++d) {
    if (!Contains(dims, d)) kept.insert(kept.end(), (*aligned)[d].begin(), (*aligned)[d].end());
  }
  return kept;
}

// The reverse of Drop: the axes that the order lacks fill `dims` of `shape`.
std::optional<Domain::AxisOrder> Domain::Insert(const AxisOrder& order, const Shape& shape,
                                                const Dims& dims) {
  const std::optional<Store::Scope> scope = ScopeOf(order);
  if (scope == Store::Scope::kElement || scope == Store::Scope::kAxes) return std::nullopt;
  const AxisOrder others = Select(whole_, scope == Store::Scope::kRow ? kInner : kParallel);
  Shape kept_sizes, new_sizes;
  for (int d = 0; d < std::ssize(shape); ++d) {
    (Contains(dims, d) ? new_sizes : kept_sizes).push_back(shape[d]);
  }
  if (Product(new_sizes) != Count(others)) return std::nullopt;
  const auto kept = Align(order, kept_sizes), added = Align(others, new_sizes);
  if (!kept || !added) return std::nullopt;
  AxisOrder all;
  for (int d = 0, next_kept = 0, next_added = 0; d < std::ssize(shape); ++d) {
    const AxisOrder& part = Contains(dims, d) ? (*added)[next_added++] : (*kept)[next_kept++];
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

// The order of a product whose weights have this one.
std::optional<Domain::AxisOrder> Domain::SumOver(const AxisOrder& order, int product) {
  const DagNode& node = dag_[product];
  const int side = weights_.at(product);
  const auto dims = Align(order, dag_[node.operands[side]].shape);
  if (!dims) return std::nullopt;
  const int kept = static_cast<int>(dims->size()) - SummedDims(node);
  AxisOrder result;
  for (int d = 0; d <= kept; ++d) {
    if (d == (side == 0 ? kept : node.as<ir::Contract>()->batch) && node.rank() > kept) {
      result.insert(result.end(), features_.begin(), features_.end());
    }
    if (d < kept) result.insert(result.end(), (*dims)[d].begin(), (*dims)[d].end());
  }
  return result;
}

// The order that one end of an edge suggests for the other.
std::optional<Domain::AxisOrder> Domain::Propagate(int user, int operand, bool forward) {
  const DagNode &node = dag_[user], &source = dag_[operand];
  const AxisOrder from = orders_.at(forward ? operand : user);
  if (node.is<ir::Permute>()) {
    const auto aligned = Align(from, forward ? source.shape : node.shape);
    if (!aligned) return std::nullopt;
    const std::vector<DimMap> map = *MapDims(dag_, node);
    std::vector<AxisOrder> dims(map.size());
    for (int d = 0; d < node.rank(); ++d)
      dims[forward ? map[d].dim : d] = (*aligned)[forward ? d : map[d].dim];
    AxisOrder permuted;
    for (const AxisOrder& dim : dims) permuted.insert(permuted.end(), dim.begin(), dim.end());
    return permuted;
  }
  if (node.is<ir::Broadcast>()) {
    const Dims repeated = RepeatedDims(dag_, node);
    return forward ? Insert(from, node.shape, repeated) : Drop(from, node.shape, repeated);
  }
  if (const auto* reduce = node.as<ir::Reduce>(); reduce && dag_.ReducedCount(node) != 1) {
    return forward ? Drop(from, source.shape, reduce->dims)
                   : Insert(from, source.shape, reduce->dims);
  }
  if (const auto it = weights_.find(user); it != weights_.end()) {
    return forward && node.operands[it->second].id == operand ? SumOver(from, user) : std::nullopt;
  }
  // Assign refuses it where the numbers of elements differ.
  return node.is<ir::Scatter, ir::Contract, ir::ArgSort>() ? std::nullopt : std::optional(from);
}

void Domain::Assign(int id, const std::optional<AxisOrder>& order) {
  if (!order || !ScopeOf(*order) || Count(*order) != Product(dag_[id].shape)) return;
  orders_.emplace(id, *order);
  assigned_.push_back(id);
  const auto edges = edges_.find(id);
  if (edges == edges_.end()) return;
  const bool is_computed = std::ranges::any_of(edges->second, [](Edge e) { return !e.forward; });
  for (const Edge& edge : edges->second) {
    // Inserting axes guesses their order, and two readers of one buffer need not agree.
    const DagNode& user = dag_[edge.user];
    const bool inserts = edge.forward ? user.is<ir::Broadcast>() : user.is<ir::Reduce>();
    (inserts || !is_computed ? guessed_edges_ : exact_edges_).push_back(edge);
  }
}

void Domain::Spread() {
  while (!exact_edges_.empty() || !guessed_edges_.empty()) {
    std::deque<Edge>& queue = exact_edges_.empty() ? guessed_edges_ : exact_edges_;
    const Edge edge = queue.front();
    queue.pop_front();
    const int target = edge.forward ? edge.user : edge.operand;
    if (!orders_.contains(target)) Assign(target, Propagate(edge.user, edge.operand, edge.forward));
  }
}

// For a value that only slices, pads or gathers connect to the rest.
void Domain::Guess(int id) {
  const auto twin =
      std::ranges::find(assigned_, dag_[id].shape, [&](int other) { return dag_[other].shape; });
  const AxisOrder choices[] = {twin == assigned_.end() ? whole_ : orders_.at(*twin),
                               Select(whole_, kParallel), Select(whole_, kInner)};
  for (const AxisOrder& choice : choices) {
    if (!orders_.contains(id)) Assign(id, choice);
  }
  Spread();
}

Index Domain::IndexOf(const AxisOrder& order, const Shape& shape) const {
  Index index;
  Shape extents;
  for (int axis : Leaves(order)) {
    index.push_back(grid_.axis(axes_[axis].number));
    extents.push_back(axes_[axis].extent);
  }
  return Reindex(index, extents, shape);
}

std::optional<Domain::Position> Domain::PositionOf(int id) const {
  const auto it = orders_.find(id);
  if (it == orders_.end()) return std::nullopt;
  const Store::Scope scope = *ScopeOf(it->second);
  return Position{scope, IndexOf(it->second, dag_[id].shape),
                  scope == Store::Scope::kAxes ? grid_.parallel_axes() | grid_.local_axes() : 0};
}

Index Domain::IndexAlong(bool inner, int id, const Shape& sizes) const {
  const auto it = orders_.find(id);
  const bool usable = it != orders_.end() && ScopeOf(it->second) == Store::Scope::kElement;
  return IndexOf(Select(usable ? it->second : whole_, inner ? kInner : kParallel), sizes);
}

}  // namespace crossfuse
