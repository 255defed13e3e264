// An input's memory goes through *versions*: its first contents, and those after each write. The
// nodes between the input and its update each equal a strided window of one version.
#include <algorithm>
#include <climits>

#include "compiler/fusion/roots.h"
#include "compiler/ir/builder.h"
#include "compiler/ir/views.h"
#include "compiler/passes/passes.h"

namespace crossfuse {
namespace {

constexpr int kNever = INT_MAX;

Index AxesOver(const Shape& shape) {
  Index index;
  for (const Expr& size : shape) {
    index.push_back(size == 1 ? Expr(0) : Expr::Axis(static_cast<int>(index.size()), size));
  }
  return index;
}

Expr Address(const Strided& window, const Index& index) {
  return window.offset + Dot(index, window.strides);
}

bool SameAddresses(const Shape& shape, const Strided& a, const Strided& b) {
  return std::ssize(shape) <= kMaxAxes && !IsEmpty(shape) &&
         Address(a, AxesOver(shape)) == Address(b, AxesOver(shape));
}

// An element of an index tensor, if a short formula gives it from its position and the sizes.
std::optional<Expr> Formula(const Dag& dag, Value x, const Index& index, int depth = 8) {
  const DagNode& node = dag[x];
  if (depth == 0 || node.dtype != DType::kI64) return std::nullopt;
  if (node.is<ir::Reshape, ir::Permute, ir::Broadcast, ir::Slice>())
    return Formula(dag, node.operands[0], OperandIndex(dag, node, index), depth - 1);
  if (const auto* iota = node.as<ir::Iota>()) return index[iota->dim];
  if (const auto* size = node.as<ir::Size>()) return size->value;
  if (const auto* constant = node.as<ir::Constant>()) {
    if (constant->value.bits > INT_MAX) return std::nullopt;
    return Expr(static_cast<int64_t>(constant->value.bits));
  }
  if (!node.is(Op::kAdd) && !node.is(Op::kMul)) return std::nullopt;
  const std::optional<Expr> a = Formula(dag, node.operands[0], index, depth - 1),
                            b = Formula(dag, node.operands[1], index, depth - 1);
  if (!a || !b) return std::nullopt;
  return node.is(Op::kAdd) ? *a + *b : *a * *b;
}

class InPlaceUpdater {
 public:
  explicit InPlaceUpdater(const Dag& old)
      : old_(old),
        users_(old.size()),
        returned_(old.size()),
        places_(old.size()),
        write_of_(old.size(), -1),
        deadline_(old.size(), kNever),
        shown_(old.size()),
        is_saved_(old.size()) {}

  Dag Run() {
    FindUsers();
    FindPlaces();
    for (const auto& [input, value] : old_.updates) PlanWrites(input.id, value.id);
    FindDeadlines();
    return Emit();
  }

 private:
  // Where a node would lie if all scatters on the way from an input were made in place.
  struct Place {
    int input = -1;
    int source = -1;  // That input, or the last of those scatters.
    Strided window;
  };
  // A scatter on the way to an update. One that only puts a window back has nothing to write.
  struct Link {
    int scatter;
    bool writes;
  };

  void FindUsers() {
    for (Value output : old_.outputs) returned_[old_.Source(output.id)] = true;
    for (int id = 0; id < old_.size(); ++id) {
      for (Value operand : old_[id].operands) users_[operand.id].push_back(id);
    }
  }

  void FindPlaces() {
    for (const InputUpdate& update : old_.updates) {
      places_[update.input.id] = {update.input.id, update.input.id, {old_[update.input].strides}};
    }
    for (int id = 0; id < old_.size(); ++id) {
      const DagNode& node = old_[id];
      if (!node.is<ir::Scatter, ir::Reshape, ir::Permute, ir::Slice>()) continue;
      const Place& from = places_[node.operands[0].id];
      if (from.input < 0) continue;
      if (node.is<ir::Scatter>()) {
        places_[id] = {from.input, id, from.window};
      } else if (const std::optional<Strided> window = ResultStrides(old_, node, from.window)) {
        places_[id] = {from.input, from.source, *window};
      }
    }
  }

  // Whether each of the scatter's updates goes to the place where it already lies.
  bool PutsBack(const DagNode& scatter) const {
    const ir::Scatter& op = *scatter.as<ir::Scatter>();
    const Place &base = places_[scatter.operands[0].id], &part = places_[scatter.operands[1].id];
    const Shape& shape = old_[scatter.operands[1]].shape;
    if (op.combine || op.dims.size() != 1 || part.input != base.input ||
        std::ssize(shape) > kMaxAxes) {
      return false;
    }
    const Index index = AxesOver(shape);
    const auto rest = index.begin() + old_[scatter.operands[2]].rank();
    const std::optional<Expr> position = Formula(old_, scatter.operands[2], {index.begin(), rest});
    if (!position) return false;
    // One that is plainly out of range keeps its error.
    if (!position->Contains(VarKind::kSymbol) &&
        (position->min() < 0 || position->max() >= scatter.shape[op.dims[0]].max())) {
      return false;
    }
    Index target(rest, index.end());
    target.insert(target.begin() + op.dims[0], *position);
    return Address(base.window, target) == Address(part.window, index);
  }

  // Appends the scatters that lead from the version `first` to the node `last`, latest first. Each
  // must work on just the elements of `last`, or it would change others that `last` leaves out.
  bool Trace(int last, int first, std::vector<Link>& links) const {
    const Expr count = Product(old_[last].shape);
    int id = places_[last].source;
    for (; id > first && old_[id].is<ir::Scatter>(); id = places_[old_[id].operands[0].id].source) {
      const DagNode& scatter = old_[id];
      if (Product(scatter.shape) != count) return false;
      const size_t own = links.size();
      links.push_back({id, false});
      if (PutsBack(scatter) &&
          Trace(scatter.operands[1].id, places_[scatter.operands[0].id].source, links)) {
        continue;
      }
      links.resize(own + 1);
      links[own].writes = true;
    }
    return id == first;
  }

  // Whether an external node, or an alias that cannot be copied in time, reads the input later.
  bool IsNeededAfter(int buffer, int write) const {
    return std::ranges::any_of(users_[buffer], [&](int user) {
      if (!old_[user].is<ir::Alias>()) return user > write && old_[user].is_external();
      return user > write ? !users_[user].empty() : IsNeededAfter(user, write);
    });
  }

  void PlanWrites(int input, int value) {
    std::vector<Link> links;
    if (places_[value].input != input ||
        !SameAddresses(old_[input].shape, places_[value].window, places_[input].window) ||
        !Trace(value, input, links)) {
      return;
    }
    const auto first = std::find_if(links.rbegin(), links.rend(), std::mem_fn(&Link::writes));
    if (first == links.rend() || IsNeededAfter(input, first->scatter)) return;
    int next = kNever;
    for (const auto& [scatter, writes] : links) {
      deadline_[scatter] = next;
      if (writes) next = scatter;
    }
    deadline_[input] = next;
    int latest = write_of_[input] = input;
    for (auto link = links.rbegin(); link != links.rend(); ++link) {
      write_of_[link->scatter] = latest = link->writes ? link->scatter : latest;
    }
  }

  bool OnlyExternalsRead(int buffer, int before) const {
    return std::ranges::all_of(users_[buffer], [&](int user) {
      return old_[user].is<ir::Alias>() ? OnlyExternalsRead(user, before)
                                        : old_[user].is_external() && user < before;
    });
  }

  // A call can be shown the input's memory in place of a copy. The caller was promised its own.
  bool CanShow(int id) const {
    const DagNode& node = old_[id];
    const Place& place = places_[node.operands[0].id];
    return place.input >= 0 && write_of_[place.source] >= 0 &&
           write_of_[place.source] != place.input && !returned_[id] &&
           SameAddresses(node.shape, place.window, {node.strides, place.window.offset}) &&
           OnlyExternalsRead(id, deadline_[place.source]);
  }

  // A node's deadline is the first write that would change it, if it were computed where it is
  // used. One that is used from then on is saved.
  void FindDeadlines() {
    for (int id = 0; id < old_.size(); ++id) {
      const DagNode& node = old_[id];
      const bool is_version = write_of_[id] >= 0;
      shown_[id] = node.is<ir::Materialize>() && CanShow(id);
      if (shown_[id] || (is_version && write_of_[id] != id)) continue;
      if (node.is<ir::Alias>()) {
        deadline_[id] = deadline_[node.operands[0].id];
        continue;
      }
      for (Value operand :
           absl::MakeConstSpan(node.operands).subspan(is_version && node.is<ir::Scatter>())) {
        if (deadline_[operand.id] <= id) {
          is_saved_[operand.id] = true;
        } else if (!IsAlwaysRoot(old_, node) && !node.is_external()) {
          deadline_[id] = std::min(deadline_[id], deadline_[operand.id]);
        }
      }
    }
    for (const auto& [input, value] : old_.updates) {
      if (write_of_[input.id] < 0 && deadline_[value.id] != kNever) is_saved_[value.id] = true;
    }
  }

  Dag Emit() const {
    std::vector<Value> written(old_.size()), saved(old_.size());
    const auto replace = [&](DagBuilder& b, DagNode node, int id) {
      const auto window_of = [&](int version, const Strided& window) {
        return b.Unary(ir::Alias{window.offset}, written[write_of_[version]], node.shape,
                       window.strides);
      };
      if (node.is<ir::Input>()) return written[id] = b.Append(std::move(node));
      if (shown_[id]) {
        const Place& place = places_[old_[id].operands[0].id];
        return window_of(place.source, {node.strides, place.window.offset});
      }
      if (auto* alias = std::get_if<ir::Alias>(&node.op)) {
        if (!b[node.operands[0]].is<ir::Alias>()) return b.Append(std::move(node));
        alias->offset = alias->offset + b[node.operands[0]].offset();
        node.operands = b[node.operands[0]].operands;
        return b.Append(std::move(node));
      }
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const int operand = old_[id].operands[i].id;
        if (is_saved_[operand] && deadline_[operand] <= id) node.operands[i] = saved[operand];
      }
      if (write_of_[id] < 0) return b.Append(std::move(node));
      const Place& place = places_[id];
      if (write_of_[id] == id) {
        DagNode write = node;
        write.operands[0] = window_of(places_[old_[id].operands[0].id].source, place.window);
        write.strides = place.window.strides;
        std::get<ir::Scatter>(write.op).input = written[place.input];
        std::get<ir::Scatter>(write.op).offset = place.window.offset;
        written[id] = b.Append(std::move(write));
      }
      return window_of(id, place.window);
    };
    Dag dag = Rewrite(old_, [&](DagBuilder& b, const DagNode& node, int id) {
      const Value made = replace(b, node, id);
      if (is_saved_[id]) saved[id] = b.Unary(ir::Snapshot{}, made, node.shape);
      return std::optional(made);
    });
    for (size_t i = 0; i < dag.updates.size(); ++i) {
      const auto& [input, value] = old_.updates[i];
      if (write_of_[input.id] >= 0) {
        dag.updates[i].value = written[write_of_[places_[value.id].source]];
      } else if (deadline_[value.id] != kNever) {
        dag.updates[i].value = saved[value.id];
      }
    }
    return dag;
  }

  const Dag& old_;
  // The rest are for each node.
  std::vector<std::vector<int>> users_;
  std::vector<bool> returned_;
  std::vector<Place> places_;
  // For an input that is updated in place, and for each of its links: the last write that the node
  // includes, or the input if there is none. Otherwise -1.
  std::vector<int> write_of_;
  std::vector<int> deadline_;
  std::vector<bool> shown_, is_saved_;
};

}  // namespace

Dag UpdateInPlace(const Dag& dag) { return dag.updates.empty() ? dag : InPlaceUpdater(dag).Run(); }

}  // namespace crossfuse
