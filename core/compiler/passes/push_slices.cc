#include <algorithm>

#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"
#include "crossfuse/device_api/match.h"

namespace crossfuse {
namespace {

// Taking more than this is not worth the less regular indices.
constexpr double kLargestShare = 0.5;

// The elements that are needed of a value. Its dim `dim` counts as [outer, size, inner], so that
// rows which merge a batch with its positions can be named, and only a range of `size` is needed.
struct Part {
  int dim = 0;
  Expr outer, size, inner, start, length;

  friend bool operator==(const Part&, const Part&) = default;
  Part Along(int other) const { return {other, outer, size, inner, start, length}; }
  Expr count() const { return outer * length * inner; }
};
using Need = std::optional<Part>;  // Nothing stands for all elements.

bool HasElements(const Shape& shape) {
  return std::ranges::all_of(shape, [](const Expr& size) { return size.min() >= 1; });
}

// The same elements, in another shape.
Need Regroup(const Part& part, absl::Span<const Expr> from, absl::Span<const Expr> to) {
  const Expr before = Product(from.first(part.dim)) * part.outer,
             after = part.inner * Product(from.subspan(part.dim + 1));
  for (int d = 0; d < std::ssize(to); ++d) {
    const Expr prefix = Product(to.first(d)), suffix = Product(to.subspan(d + 1));
    Part same = part.Along(d);
    same.outer = FloorDiv(before, prefix);
    same.inner = FloorDiv(after, suffix);
    if (same.outer * prefix == before && same.inner * suffix == after &&
        same.outer * same.size * same.inner == to[d]) {
      return same;
    }
  }
  return std::nullopt;
}

class SlicePusher {
 public:
  explicit SlicePusher(const Dag& old)
      : old_(old), used_(old.size()), needs_(old.size()), asked_(old.size()), cut_(old.size()) {}

  Dag Run() {
    FindNeeds();
    for (int id = 0; id < old_.size(); ++id) {
      const auto is_cut = [&](Value x) -> bool { return cut_[x.id]; };
      cut_[id] = needs_[id] && (old_[id].is<ir::Contract, ir::SoftmaxContract>() ||
                                std::ranges::any_of(old_[id].operands, is_cut));
    }
    if (std::ranges::count(cut_, true) == 0) return old_;
    return Rewrite(old_, [&](DagBuilder& b, const DagNode& node, int id) {
      // What nothing uses may have lost its operands' elements.
      const bool is_dead = !used_[id] && !node.is<ir::Input>();
      return is_dead ? b.Fill(ir::Constant{{node.dtype, 0}}, node.dtype, node.shape)
                     : Emit(b, node, id);
    });
  }

 private:
  void Ask(Value x, const Need& need) {
    needs_[x.id] = !used_[x.id] || needs_[x.id] == need ? need : std::nullopt;
    used_[x.id] = true;
  }

  void FindNeeds() {
    for (Value output : old_.outputs) Ask(output, std::nullopt);
    for (const InputUpdate& update : old_.updates) Ask(update.value, std::nullopt);
    for (int id = old_.size() - 1; id >= 0; --id) {
      const DagNode& node = old_[id];
      if (node.is<ir::Call>() || node.is_buffer()) Ask({id}, std::nullopt);
      if (!used_[id]) continue;
      std::vector<Need>& asked = asked_[id];
      asked.resize(node.operands.size());
      if (needs_[id] && !Pass(node, *needs_[id], asked)) needs_[id].reset();
      if (!needs_[id] && node.is<ir::Slice>()) asked[0] = Taken(node);
      for (size_t i = 0; i < asked.size(); ++i) Ask(node.operands[i], asked[i]);
    }
  }

  // Along the dim of which the slice takes least.
  Need Taken(const DagNode& node) const {
    const Shape& whole = old_[node.operands[0]].shape;
    const ir::Slice& slice = *node.as<ir::Slice>();
    Need least;
    if (!HasElements(whole) || !HasElements(node.shape)) return least;
    double limit = kLargestShare;
    for (int d = 0; d < node.rank(); ++d) {
      const double share = old_.Hint(node.shape[d]) / old_.Hint(whole[d]);
      if (slice.steps[d] != 1 || share > limit) continue;
      least = Part{d, 1, whole[d], 1, slice.starts[d], node.shape[d]};
      limit = share;
    }
    return least;
  }

  // What that part of the node needs of each operand. False if the node cannot compute just that.
  bool Pass(const DagNode& node, const Part& part, std::vector<Need>& asked) const {
    if (node.operands.empty()) return false;
    const DagNode& x = old_[node.operands[0]];
    const int dim = part.dim;
    const auto first = [&](const Need& need) { return (asked[0] = need).has_value(); };
    const auto all = [&] {
      std::ranges::fill(asked, part);
      return true;
    };
    return Match(
        node.op, [&](const ir::Pointwise&) { return all(); },
        [&](const ir::Cat& op) { return op.dim != dim && all(); },
        [&](const ir::Permute& op) { return first(part.Along(op.dims[dim])); },
        [&](const ir::Reshape&) {
          return HasElements(x.shape) && HasElements(node.shape) &&
                 first(Regroup(part, node.shape, x.shape));
        },
        [&](const ir::Slice& op) {
          return op.steps[dim] == 1 && op.starts[dim] == 0 && x.shape[dim] == node.shape[dim] &&
                 first(part);
        },
        [&](const ir::Broadcast& op) {
          const int own = static_cast<int>(std::ranges::find(op.dims, dim) - op.dims.begin());
          return own == x.rank() || x.shape[own] == 1 || first(part.Along(own));
        },
        [&](const ir::Reduce& op) {
          int own = 0;
          for (int kept = 0; Contains(op.dims, own) || kept++ < dim;) ++own;
          return first(part.Along(own));
        },
        [&](const ir::Contract& op) {
          const int rows_end = x.rank() - op.summed;
          if (dim < rows_end) return dim < op.batch ? all() : first(part);
          asked[1] = part.Along(dim - rows_end + op.batch);
          return true;
        },
        [&](const ir::SoftmaxContract& op) {
          if (dim < op.batch) return all();
          const bool merged = part.outer != 1 || part.inner != 1;
          return dim < x.rank() - 1 && !(op.diagonal && dim == x.rank() - 2 && merged) &&
                 first(part);
        },
        [](const auto&) { return false; });
  }

  static Value Take(DagBuilder& b, Value x, const Part& part) {
    Shape shape = b[x].shape, split = shape;
    shape[part.dim] = part.count();
    split[part.dim] = part.outer;
    split.insert(split.begin() + part.dim + 1, {part.size, part.inner});
    const Value whole = b.Unary(ir::Reshape{}, x, split);
    ir::Slice slice{std::vector<Expr>(split.size(), 0), std::vector<int64_t>(split.size(), 1)};
    slice.starts[part.dim + 1] = part.start;
    split[part.dim + 1] = part.length;
    return b.Unary(ir::Reshape{}, b.Unary(std::move(slice), whole, split), shape);
  }

  std::optional<Value> Emit(DagBuilder& b, DagNode node, int id) const {
    if (!cut_[id]) {
      if (!node.is<ir::Slice>() || !cut_[old_[id].operands[0].id]) return std::nullopt;
      std::get<ir::Slice>(node.op).starts[asked_[id][0]->dim] = 0;
      return b.Append(std::move(node));
    }
    const Part& part = *needs_[id];
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (!asked_[id][i] || cut_[old_[id].operands[i].id]) continue;
      node.operands[i] = Take(b, node.operands[i], *asked_[id][i]);
    }
    node.shape[part.dim] = part.count();
    auto* softmax = std::get_if<ir::SoftmaxContract>(&node.op);
    if (softmax && softmax->diagonal && part.dim == b[node.operands[0]].rank() - 2) {
      softmax->diagonal = *softmax->diagonal + part.start;
    }
    return b.Append(std::move(node));
  }

  const Dag& old_;
  // For each node: what its users need of it, what it then needs of each operand, and whether it is
  // cut down to that. Other nodes cost nothing for the elements that nobody reads.
  std::vector<bool> used_;
  std::vector<Need> needs_;
  std::vector<std::vector<Need>> asked_;
  std::vector<bool> cut_;
};

}  // namespace

Dag PushSlices(const Dag& dag) { return SlicePusher(dag).Run(); }

}  // namespace crossfuse
