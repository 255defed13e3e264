#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "compiler/passes/passes.h"

namespace crossfuse {
namespace {

// An operation's attributes. This stops compiling if one has more, so none can be overlooked.
template <typename Operation>
auto Attributes(const Operation& op) {
  if constexpr (std::is_empty_v<Operation>) {
    return std::tuple();
  } else if constexpr (std::is_same_v<Operation, ir::Constant>) {
    return std::tuple(op.value.bits);
  } else if constexpr (std::is_same_v<Operation, ir::Scatter>) {
    const auto& [dims, combine, input, offset] = op;
    return std::tie(dims, combine, input.id, offset);
  } else if constexpr (std::is_same_v<Operation, ir::Window> ||
                       std::is_same_v<Operation, ir::ArgSort>) {
    const auto& [first, second, third] = op;
    return std::tie(first, second, third);
  } else if constexpr (std::is_same_v<Operation, ir::Call> ||
                       std::is_same_v<Operation, ir::StoreInto>) {
    return std::tuple(&op);  // Never equal to another.
  } else if constexpr (std::is_same_v<Operation, ir::SoftmaxContract>) {
    return std::tuple(op.batch, op.diagonal.has_value(), op.diagonal.value_or(0), op.log_sum_exp);
  } else if constexpr (requires { Operation{{}, {}}; }) {
    const auto& [first, second] = op;
    return std::tie(first, second);
  } else {
    const auto& [only] = op;
    return std::tie(only);
  }
}

// A node, as a key that is equal to those of the nodes that have the same value.
struct Computation {
  DagNode node;

  friend bool operator==(const Computation& x, const Computation& y) {
    const DagNode &a = x.node, &b = y.node;
    const auto same = [&]<typename Operation>(const Operation& op) {
      return b.is<Operation>() && Attributes(op) == Attributes(*b.as<Operation>());
    };
    return a.dtype == b.dtype && a.operands == b.operands && a.shape == b.shape &&
           std::visit(same, a.op);
  }
  template <typename H>
  friend H AbslHashValue(H state, const Computation& x) {
    for (Value operand : x.node.operands) state = H::combine(std::move(state), operand.id);
    return std::visit(
        [&](const auto& op) {
          return H::combine(std::move(state), x.node.op.index(), x.node.shape, Attributes(op));
        },
        x.node.op);
  }
};

class Simplifier {
 public:
  explicit Simplifier(const Dag& old) : old_(old), dag_{.hints = old.hints} {}

  Dag Run() {
    const std::vector<bool> visible = FindVisibleBuffers(), escapes = FindEscapingBuffers();
    const std::vector<bool> nested = FindNestedCats();
    for (int id = 0; id < old_.size(); ++id) {
      DagNode node = old_[id];
      origin_ = node.origin;
      if (node.is<ir::Cat>() && !nested[id]) node.operands = Parts(node, nested);
      for (Value& operand : node.operands) {
        operand = node.is<ir::Call>() ? AsBuffer(operand) : renamed_[operand.id];
      }
      const bool unseen = node.is<ir::Materialize>() && !visible[id];
      const bool shareable = node.is<ir::Materialize>() && !escapes[id];
      const Value made = unseen ? node.operands[0] : shareable ? ShareBuffer(node) : Rewrite(node);
      // Two spellings of a size may be equal only at run time, and users rely on this one.
      renamed_.push_back(node.is_buffer() && !unseen ? made : Reshape(made, node.shape));
    }
    for (Value input : old_.inputs) dag_.inputs.push_back(renamed_[input.id]);
    for (Value output : old_.outputs) dag_.outputs.push_back(AsBuffer(output));
    for (const auto& [input, value] : old_.updates) {
      if (renamed_[input.id] == renamed_[value.id] || IsEmpty(old_[input].shape)) continue;
      dag_.updates.push_back({renamed_[input.id], renamed_[value.id]});
    }
    return std::move(dag_);
  }

 private:
  // Memory whose layout or identity something can observe.
  std::vector<bool> FindVisibleBuffers() const {
    std::vector<bool> visible(old_.size());
    for (Value output : old_.outputs) visible[output.id] = true;
    for (const DagNode& node : old_.nodes) {
      if (!node.is<ir::Call, ir::Alias>()) continue;
      for (Value operand : node.operands) visible[operand.id] = true;
    }
    return visible;
  }

  // Memory that the caller may get, since a call can return a view of its operand.
  std::vector<bool> FindEscapingBuffers() const {
    std::vector<bool> escapes(old_.size());
    for (Value output : old_.outputs) escapes[output.id] = true;
    for (int id = old_.size() - 1; id >= 0; --id) {
      if (!old_[id].is<ir::Call, ir::Result, ir::Alias>()) continue;
      for (Value operand : old_[id].operands)
        escapes[operand.id] = escapes[operand.id] || escapes[id];
    }
    return escapes;
  }

  // Cats whose one use is as a part of another along the same dim.
  std::vector<bool> FindNestedCats() const {
    std::vector<int> uses(old_.size());
    std::vector<bool> nested(old_.size());
    for (Value output : old_.outputs) ++uses[output.id];
    for (const InputUpdate& update : old_.updates) ++uses[update.value.id];
    for (const DagNode& node : old_.nodes) {
      for (Value part : node.operands) {
        nested[part.id] = ++uses[part.id] == 1 && node.is<ir::Cat>() && old_[part].is<ir::Cat>() &&
                          old_[part].as<ir::Cat>()->dim == node.as<ir::Cat>()->dim;
      }
    }
    return nested;
  }

  // A loop that appends makes a chain of cats. As one cat, it copies each part once.
  std::vector<Value> Parts(const DagNode& cat, const std::vector<bool>& nested) const {
    constexpr size_t kManyParts = 32;
    std::vector<Value> parts, pending(cat.operands.rbegin(), cat.operands.rend());
    while (!pending.empty()) {
      const Value part = pending.back();
      pending.pop_back();
      if (nested[part.id]) {
        pending.insert(pending.end(), old_[part].operands.rbegin(), old_[part].operands.rend());
      } else {
        parts.push_back(part);
      }
    }
    return parts.size() >= cat.operands.size() + kManyParts ? parts : cat.operands;
  }

  // Calls that take equal operands, as layers take a mask, get one copy.
  Value ShareBuffer(const DagNode& node) {
    const auto [it, fresh] = buffers_.try_emplace({node.operands[0].id, node.shape, node.strides});
    if (fresh) it->second = Materialize(node);
    return it->second;
  }

  Value AsBuffer(Value old) {
    const DagNode& node = old_[old];
    if (node.is_buffer()) return renamed_[old.id];
    origin_ = node.origin;
    DagNode copy = Like(ir::Materialize{}, renamed_[old.id], node.shape);
    copy.strides = RowMajorStrides(node.shape);
    return dag_.Append(std::move(copy));
  }

  DagNode Like(ir::Operation op, Value operand, Shape shape) const {
    return dag_.Unary(std::move(op), operand, std::move(shape), origin_);
  }

  Value Share(const DagNode& node) {
    const auto [it, fresh] = shared_.try_emplace(Computation{node});
    if (fresh) it->second = dag_.Append(node);
    return it->second;
  }

  Value Fill(Value scalar, const Shape& shape) {
    return shape.empty() ? scalar : Share(Like(ir::Broadcast{}, scalar, shape));
  }

  Value Splat(DType dtype, double value, const Shape& shape) {
    const Literal literal = Literal::FromDouble(dtype, value);
    return Fill(Share({.op = ir::Constant{literal}, .dtype = dtype, .origin = origin_}), shape);
  }

  Value Reshape(Value x, const Shape& shape) {
    if (dag_[x].shape != shape && dag_[x].is<ir::Reshape>()) x = dag_[x].operands[0];
    return dag_[x].shape == shape ? x : Share(Like(ir::Reshape{}, x, shape));
  }

  Value Rewrite(DagNode node) {
    if (node.is<ir::Materialize>()) return Materialize(std::move(node));
    // A repeating buffer may have become an alias, at offset 0.
    if (node.is<ir::Alias>()) node.operands[0].id = dag_.Source(node.operands[0].id);
    if (node.is_buffer() || node.is<ir::Call>()) return dag_.Append(std::move(node));
    // A scatter into nothing still has its indices to check.
    if (IsEmpty(node.is<ir::Scatter>() ? dag_[node.operands[1]].shape : node.shape)) {
      return node.is<ir::Scatter>() ? node.operands[0] : Splat(node.dtype, 0, node.shape);
    }
    const std::optional<Value> simpler = Peephole(node);
    return simpler ? *simpler : Share(node);
  }

  // A stride of 0 repeats an element, which is then stored once.
  Value Materialize(DagNode node) {
    DagNode once =
        Like(ir::Slice{std::vector<Expr>(node.rank(), 0), std::vector<int64_t>(node.rank(), 1)},
             node.operands[0], node.shape);
    for (int d = 0; d < node.rank(); ++d) {
      if (node.strides[d] == 0) once.shape[d] = Min(node.shape[d], 1);
    }
    if (once.shape == node.shape || IsEmpty(node.shape)) return dag_.Append(std::move(node));
    DagNode stored = Like(ir::Materialize{}, Share(once), once.shape);
    stored.strides = node.strides;
    node.op = ir::Alias{};
    node.operands = {dag_.Append(std::move(stored))};
    return dag_.Append(std::move(node));
  }

  // Each of these returns a simpler value, or else may improve `node` in place.
  using Simpler = std::optional<Value>;

  Simpler Peephole(DagNode& node) {
    if (node.operands.empty()) return std::nullopt;
    const DagNode source = dag_[node.operands[0]];
    return std::visit([&](auto& op) { return Peephole(node, op, source); }, node.op);
  }

  Simpler Peephole(DagNode&, const auto& /*other*/, const DagNode&) { return std::nullopt; }

  Simpler Peephole(DagNode& node, ir::Pointwise& op, const DagNode& source) {
    const bool converts = op.op == Op::kCast || op.op == Op::kBitcast;
    return converts && source.dtype == node.dtype ? Simpler(node.operands[0]) : std::nullopt;
  }

  Simpler Peephole(DagNode& node, ir::Reshape&, const DagNode&) {
    return Reshape(node.operands[0], node.shape);
  }

  Simpler Peephole(DagNode& node, ir::Broadcast&, const DagNode& source) {
    if (WithoutOnes(node.shape) != WithoutOnes(source.shape)) return std::nullopt;
    return Reshape(node.operands[0], node.shape);
  }

  Simpler Peephole(DagNode& node, ir::Permute& op, const DagNode& source) {
    if (const auto* inner = source.as<ir::Permute>()) {
      for (int& d : op.dims) d = inner->dims[d];
      node.operands = source.operands;
    }
    Dims moved = op.dims;
    std::erase_if(moved, [&](int d) { return dag_[node.operands[0]].shape[d] == 1; });
    if (std::ranges::is_sorted(moved)) return Reshape(node.operands[0], node.shape);
    return std::nullopt;
  }

  Simpler Peephole(DagNode& node, ir::Slice& op, const DagNode& source) {
    if (node.shape == source.shape && std::ranges::count(op.steps, 1) == node.rank())
      return node.operands[0];
    if (!EndsLongChain(node)) return std::nullopt;
    ir::Slice both = *source.as<ir::Slice>();
    for (int d = 0; d < node.rank(); ++d) {
      both.starts[d] = both.starts[d] + op.starts[d] * both.steps[d];
      if (__builtin_mul_overflow(op.steps[d], both.steps[d], &both.steps[d])) return std::nullopt;
    }
    op = std::move(both);
    node.operands = source.operands;
    return std::nullopt;
  }

  Simpler Peephole(DagNode& node, ir::Pad& op, const DagNode& source) {
    if (IsEmpty(source.shape)) return Fill(node.operands[1], node.shape);
    if (std::ranges::all_of(Margins(node), [](const Expr& e) { return IsNonNegative(-e); })) {
      ir::Slice crop{op.low, std::vector<int64_t>(node.rank(), 1)};
      for (Expr& start : crop.starts) start = -start;
      node.op = std::move(crop);
      node.operands.pop_back();
      return Peephole(node);
    }
    // What an inner pad crops must not come back.
    if (EndsLongChain(node) && node.operands[1] == source.operands[1] &&
        std::ranges::all_of(Margins(source), [](const Expr& e) { return e.min() >= 0; })) {
      for (int d = 0; d < node.rank(); ++d) op.low[d] = op.low[d] + source.as<ir::Pad>()->low[d];
      node.operands = source.operands;
    }
    return std::nullopt;
  }

  Simpler Peephole(DagNode& node, ir::Cat&, const DagNode&) {
    std::erase_if(node.operands, [&](Value part) { return IsEmpty(dag_[part].shape); });
    if (node.operands.empty()) return Splat(node.dtype, 0, node.shape);
    return node.operands.size() == 1 ? Simpler(node.operands[0]) : std::nullopt;
  }

  Simpler Peephole(DagNode& node, ir::Scan& op, const DagNode& source) {
    return source.shape[op.dim] == 1 ? Simpler(node.operands[0]) : std::nullopt;
  }

  Simpler Peephole(DagNode& node, ir::Reduce& op, const DagNode&) {
    const Expr count = dag_.ReducedCount(node);
    const Reduction kind = op.reduction;
    if (count == 0)
      return Splat(node.dtype, kind == Reduction::kMean ? NAN : kind == Reduction::kProd,
                   node.shape);
    if (count != 1 || dag_.IsUnrolled(node)) return std::nullopt;
    const Value only = Reshape(node.operands[0], node.shape);
    if (kind == Reduction::kMean) return only;
    return Share({ir::Pointwise{Op::kSub}, node.dtype, node.shape, {only, only}, origin_});
  }

  // What a pad adds on each side of each dim.
  std::vector<Expr> Margins(const DagNode& pad) const {
    std::vector<Expr> margins = pad.as<ir::Pad>()->low;
    for (int d = 0; d < pad.rank(); ++d) {
      margins.push_back(pad.shape[d] - dag_[pad.operands[0]].shape[d] - margins[d]);
    }
    return margins;
  }

  // Whether many nodes of its kind lead up to it. A short chain is left alone: lowering composes it
  // anyway, and one of its links may be the best value to store.
  bool EndsLongChain(const DagNode& node) const {
    constexpr int kLongChain = 8;
    const DagNode* link = &node;
    for (int i = 0; i < kLongChain; ++i) {
      link = &dag_[link->operands[0]];
      if (link->op.index() != node.op.index()) return false;
    }
    return true;
  }

  const Dag& old_;
  Dag dag_;
  std::vector<Value> renamed_;
  absl::flat_hash_map<Computation, Value> shared_;
  absl::flat_hash_map<std::tuple<int32_t, Shape, std::vector<Expr>>, Value> buffers_;
  int origin_ = -1;
};

}  // namespace

Dag Simplify(const Dag& dag) { return Simplifier(dag).Run(); }

}  // namespace crossfuse
