#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "compiler/passes.h"

namespace crossfuse {
namespace {

class Simplifier {
 public:
  explicit Simplifier(const Dag& old) : old_(old), dag_{.hints = old.hints} {}

  Dag Run() {
    const std::vector<bool> visible = FindVisibleBuffers(), escapes = FindEscapingBuffers();
    const std::vector<bool> nested = FindNestedCats();
    for (int id = 0; id < old_.size(); ++id) {
      DagNode node = old_[id];
      origin_ = node.origin;
      if (node.kind == NodeKind::kCat && !nested[id]) node.operands = Parts(node, nested);
      for (Value& operand : node.operands) {
        operand = node.kind == NodeKind::kCall ? AsBuffer(operand) : renamed_[operand.id];
      }
      const bool unseen = node.kind == NodeKind::kMaterialize && !visible[id];
      const bool shareable = node.kind == NodeKind::kMaterialize && !escapes[id];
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
      if (node.kind != NodeKind::kCall && node.kind != NodeKind::kAlias) continue;
      for (Value operand : node.operands) visible[operand.id] = true;
    }
    return visible;
  }

  // Memory that the caller may get, since a call can return a view of its operand.
  std::vector<bool> FindEscapingBuffers() const {
    std::vector<bool> escapes(old_.size());
    for (Value output : old_.outputs) escapes[output.id] = true;
    for (int id = old_.size() - 1; id >= 0; --id) {
      const NodeKind kind = old_[id].kind;
      if (kind != NodeKind::kCall && kind != NodeKind::kResult && kind != NodeKind::kAlias)
        continue;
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
        nested[part.id] = ++uses[part.id] == 1 && node.kind == NodeKind::kCat &&
                          old_[part].kind == NodeKind::kCat && old_[part].dims == node.dims;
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
    DagNode copy = Like(NodeKind::kMaterialize, renamed_[old.id], node.shape);
    copy.strides = RowMajorStrides(node.shape);
    return dag_.Append(std::move(copy));
  }

  DagNode Like(NodeKind kind, Value operand, Shape shape) const {
    return {{.kind = kind,
             .dtype = dag_[operand].dtype,
             .shape = std::move(shape),
             .operands = {operand}},
            origin_};
  }

  Value Share(const DagNode& node) {
    std::vector<int32_t> operands;
    for (Value operand : node.operands) operands.push_back(operand.id);
    const auto [it, fresh] = shared_.try_emplace(
        Key(node.kind, node.dtype, node.op, node.reduction, node.combines, node.literal.bits,
            node.ref, operands, node.shape, node.dims, node.sizes, node.steps));
    if (fresh) it->second = dag_.Append(node);
    return it->second;
  }

  Value Fill(Value scalar, const Shape& shape) {
    return shape.empty() ? scalar : Share(Like(NodeKind::kBroadcast, scalar, shape));
  }

  Value Splat(DType dtype, double value, const Shape& shape) {
    const Literal literal = Literal::FromDouble(dtype, value);
    return Fill(Share({{.kind = NodeKind::kConstant, .dtype = dtype, .literal = literal}, origin_}),
                shape);
  }

  Value Reshape(Value x, const Shape& shape) {
    if (dag_[x].shape != shape && dag_[x].kind == NodeKind::kReshape) x = dag_[x].operands[0];
    return dag_[x].shape == shape ? x : Share(Like(NodeKind::kReshape, x, shape));
  }

  Value Rewrite(DagNode node) {
    switch (node.kind) {
      case NodeKind::kAlias:
        if (const DagNode& base = dag_[node.operands[0]]; base.kind == NodeKind::kAlias) {
          node.operands = base.operands;  // A repeating buffer became an alias, at offset 0.
        }
        return dag_.Append(std::move(node));
      case NodeKind::kInput:
      case NodeKind::kCall:
      case NodeKind::kResult: return dag_.Append(std::move(node));
      case NodeKind::kMaterialize: return Materialize(std::move(node));
      default: break;
    }
    // A scatter into nothing still has its indices to check.
    if (IsEmpty(node.kind == NodeKind::kScatter ? dag_[node.operands[1]].shape : node.shape)) {
      return node.kind == NodeKind::kScatter ? node.operands[0] : Splat(node.dtype, 0, node.shape);
    }
    const std::optional<Value> simpler = Peephole(node);
    return simpler ? *simpler : Share(node);
  }

  // A stride of 0 repeats an element, which is then stored once.
  Value Materialize(DagNode node) {
    DagNode once = Like(NodeKind::kSlice, node.operands[0], node.shape);
    for (int d = 0; d < node.rank(); ++d) {
      if (node.strides[d] == 0) once.shape[d] = Min(node.shape[d], 1);
    }
    if (once.shape == node.shape || IsEmpty(node.shape)) return dag_.Append(std::move(node));
    once.sizes.assign(node.rank(), 0);
    once.steps.assign(node.rank(), 1);
    DagNode stored = Like(NodeKind::kMaterialize, Share(once), once.shape);
    stored.strides = node.strides;
    node.kind = NodeKind::kAlias;
    node.operands = {dag_.Append(std::move(stored))};
    return dag_.Append(std::move(node));
  }

  // May also improve `node` in place and return nothing.
  std::optional<Value> Peephole(DagNode& node) {
    if (node.operands.empty()) return std::nullopt;
    const Value x = node.operands[0];
    const DagNode source = dag_[x];
    switch (node.kind) {
      case NodeKind::kPointwise:
        if (node.op <= Op::kBitcast && source.dtype == node.dtype) return x;
        break;
      case NodeKind::kReshape: return Reshape(x, node.shape);
      case NodeKind::kBroadcast:
        if (WithoutOnes(node.shape) == WithoutOnes(source.shape)) return Reshape(x, node.shape);
        break;
      case NodeKind::kPermute: return Permute(node, source);
      case NodeKind::kPad:
        if (IsEmpty(source.shape)) return Fill(node.operands[1], node.shape);
        if (OnlyCrops(node, source)) return Crop(node);
        if (EndsLongChain(node)) ComposePads(node, source);
        break;
      case NodeKind::kSlice:
        if (node.shape == source.shape && std::ranges::count(node.steps, 1) == node.rank())
          return x;
        if (EndsLongChain(node)) ComposeSlices(node, source);
        break;
      case NodeKind::kCat:
        std::erase_if(node.operands, [&](Value part) { return IsEmpty(dag_[part].shape); });
        if (node.operands.empty()) return Splat(node.dtype, 0, node.shape);
        if (node.operands.size() == 1) return node.operands[0];
        break;
      case NodeKind::kScan:
        if (source.shape[node.dims[0]] == 1) return x;
        break;
      case NodeKind::kReduce: return Reduce(node);
      default: break;
    }
    return std::nullopt;
  }

  std::optional<Value> Permute(DagNode& node, const DagNode& source) {
    if (source.kind == NodeKind::kPermute) {
      for (int& d : node.dims) d = source.dims[d];
      node.operands = source.operands;
    }
    Dims moved = node.dims;
    std::erase_if(moved, [&](int d) { return dag_[node.operands[0]].shape[d] == 1; });
    if (std::ranges::is_sorted(moved)) return Reshape(node.operands[0], node.shape);
    return std::nullopt;
  }

  // Whether many nodes of its kind lead up to it. A short chain is left alone: lowering composes it
  // anyway, and one of its links may be the best value to store.
  bool EndsLongChain(const DagNode& node) const {
    constexpr int kLongChain = 8;
    const DagNode* link = &node;
    for (int i = 0; i < kLongChain; ++i) {
      link = &dag_[link->operands[0]];
      if (link->kind != node.kind) return false;
    }
    return true;
  }

  static void ComposeSlices(DagNode& outer, const DagNode& inner) {
    std::vector<int64_t> steps(outer.rank());
    for (int d = 0; d < outer.rank(); ++d) {
      if (__builtin_mul_overflow(outer.steps[d], inner.steps[d], &steps[d])) return;
    }
    for (int d = 0; d < outer.rank(); ++d) {
      outer.sizes[d] = inner.sizes[d] + outer.sizes[d] * inner.steps[d];
    }
    outer.steps = std::move(steps);
    outer.operands = inner.operands;
  }

  // What the inner one crops must not come back.
  void ComposePads(DagNode& outer, const DagNode& inner) const {
    if (outer.operands[1] != inner.operands[1]) return;
    for (int d = 0; d < inner.rank(); ++d) {
      const Expr high = inner.shape[d] - dag_[inner.operands[0]].shape[d] - inner.sizes[d];
      if (inner.sizes[d].min() < 0 || high.min() < 0) return;
    }
    for (int d = 0; d < outer.rank(); ++d) outer.sizes[d] = outer.sizes[d] + inner.sizes[d];
    outer.operands = inner.operands;
  }

  static bool OnlyCrops(const DagNode& pad, const DagNode& source) {
    for (int d = 0; d < pad.rank(); ++d) {
      const Expr high = pad.shape[d] - source.shape[d] - pad.sizes[d];
      if (!IsNonNegative(-pad.sizes[d]) || !IsNonNegative(-high)) return false;
    }
    return true;
  }

  std::optional<Value> Crop(DagNode& pad) {
    pad.kind = NodeKind::kSlice;
    pad.operands.pop_back();
    for (Expr& start : pad.sizes) start = -start;
    pad.steps.assign(pad.rank(), 1);
    return Peephole(pad);
  }

  std::optional<Value> Reduce(const DagNode& node) {
    const Expr count = dag_.ReducedCount(node);
    if (count == 0) {
      const Reduction kind = node.reduction;
      return Splat(node.dtype, kind == Reduction::kMean ? NAN : kind == Reduction::kProd,
                   node.shape);
    }
    if (count != 1 || dag_.IsUnrolled(node)) return std::nullopt;
    const Value only = Reshape(node.operands[0], node.shape);
    if (node.reduction == Reduction::kMean) return only;
    DagNode deviation = Like(NodeKind::kPointwise, only, node.shape);
    deviation.op = Op::kSub;
    deviation.operands.push_back(only);
    return Share(deviation);
  }

  using Key =
      std::tuple<NodeKind, DType, Op, Reduction, bool, uint64_t, int32_t, std::vector<int32_t>,
                 Shape, Dims, std::vector<Expr>, std::vector<int64_t>>;

  const Dag& old_;
  Dag dag_;
  std::vector<Value> renamed_;
  absl::flat_hash_map<Key, Value> shared_;
  absl::flat_hash_map<std::tuple<int32_t, Shape, std::vector<Expr>>, Value> buffers_;
  int origin_ = -1;
};

}  // namespace

Dag Rebuild(const Dag& old, absl::FunctionRef<Value(Dag&, DagNode, int)> replace) {
  Dag dag{.hints = old.hints};
  std::vector<Value> renamed;
  for (DagNode node : old.nodes) {
    for (Value& operand : node.operands) operand = renamed[operand.id];
    renamed.push_back(replace(dag, std::move(node), std::ssize(renamed)));
  }
  for (Value input : old.inputs) dag.inputs.push_back(renamed[input.id]);
  for (Value output : old.outputs) dag.outputs.push_back(renamed[output.id]);
  for (const auto& [input, value] : old.updates)
    dag.updates.push_back({renamed[input.id], renamed[value.id]});
  return dag;
}

Dag Simplify(const Dag& dag) { return Simplifier(dag).Run(); }

}  // namespace crossfuse
