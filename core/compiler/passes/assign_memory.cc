#include <algorithm>

#include "compiler/passes/layouts.h"
#include "compiler/passes/passes.h"

namespace crossfuse {
namespace {

// A fused concatenation tests every part for every element, so long ones are built in memory.
constexpr size_t kMaxFusedParts = 6;

class MemoryAssigner {
 public:
  explicit MemoryAssigner(const Dag& old)
      : old_(old),
        dag_{.hints = old.hints},
        uses_(old.size()),
        read_(old.size()),
        home_(old.size()),
        renamed_(old.size()) {}

  Dag Run() {
    CountUses();
    FindFreeValues();
    for (int id = 0; id < old_.size(); ++id) {
      if (uses_[id] > 0 && !renamed_[id].valid()) Emit(id);
    }
    for (Value input : old_.inputs) dag_.inputs.push_back(renamed_[input.id]);
    for (Value output : old_.outputs) dag_.outputs.push_back(renamed_[output.id]);
    for (const auto& [input, value] : old_.updates) {
      Value& source =
          dag_.updates.emplace_back(InputUpdate{renamed_[input.id], renamed_[value.id]}).value;
      if (old_[value].target() == input) continue;
      source = Append(Derived(ir::Snapshot{}, source));
    }
    for (auto& [input, value] : dag_.updates) {
      if (dag_[value].is<ir::Snapshot>()) value = Store(value, {input}, dag_[input].strides);
    }
    return std::move(dag_);
  }

 private:
  void CountUses() {
    for (Value output : old_.outputs) ++uses_[output.id];
    for (const InputUpdate& update : old_.updates) ++uses_[update.value.id];
    for (int id = old_.size() - 1; id >= 0; --id) {
      const DagNode& node = old_[id];
      // Inputs and calls are the host's business, whether or not anything uses them.
      if (node.is<ir::Input, ir::Call>()) ++uses_[id];
      if (uses_[id] == 0) continue;
      for (Value operand : node.operands) {
        ++uses_[operand.id];
        if (!node.is<ir::Call, ir::Alias>()) read_[operand.id] = true;
      }
      if (node.is<ir::Materialize>() && node.shape == old_[node.operands[0]].shape) {
        home_[node.operands[0].id] = {id};
      }
    }
  }

  void FindFreeValues() {
    for (const DagNode& node : old_.nodes) {
      free_.push_back(node.is_view()
                          ? free_[node.operands[0].id]
                          : node.is_buffer() || node.only_in_memory() || node.operands.empty());
    }
  }

  void Emit(int id) {
    DagNode node = old_[id];
    for (Value& operand : node.operands) operand = renamed_[operand.id];
    const Value home = home_[id];
    if (const Value input = node.target(); input.valid()) {
      std::get<ir::Scatter>(node.op).input = renamed_[input.id];
      renamed_[id] = Append(std::move(node));
      return;
    }
    const bool assemble =
        node.is<ir::Cat>() && (node.operands.size() > kMaxFusedParts ||
                               (home.valid() && uses_[id] == 1 && !read_[home.id]));
    if (assemble || node.is<ir::Scatter>()) {
      node.strides = home.valid() ? old_[home].strides : layouts_.Choose(node);
      renamed_[id] = assemble ? Assemble(std::move(node)) : Scatter(std::move(node));
      if (home.valid()) renamed_[home.id] = renamed_[id];
      return;
    }
    if (node.is<ir::LibraryMatmul>() && home.valid() && SameStrides(old_[home], node)) {
      node.strides = old_[home].strides;
      renamed_[id] = renamed_[home.id] = Append(std::move(node));
      return;
    }
    if (node.is<ir::Materialize>() && IsEmpty(node.shape)) {
      node.op = ir::Allocation{};
      node.operands.clear();
    }
    renamed_[id] = Append(std::move(node));
    if (home.valid()) {
      Emit(home.id);
      if (!free_[id]) renamed_[id] = renamed_[home.id];
    }
  }

  static bool SameStrides(const DagNode& a, const DagNode& b) {
    for (int d = 0; d < a.rank(); ++d) {
      if (a.shape[d] != 1 && a.strides[d] != b.strides[d]) return false;
    }
    return true;
  }

  // The stores come first, so their target is the node that will follow them.
  Value Assemble(DagNode cat) {
    const int dim = cat.as<ir::Cat>()->dim;
    const Value whole = {dag_.size() + static_cast<int>(cat.operands.size())};
    Expr start = 0;
    for (Value& part : cat.operands) {
      part = Store(part, {whole, start * cat.strides[dim]}, cat.strides);
      start = start + dag_[part].shape[dim];
    }
    cat.op = ir::Allocation{};
    return Append(std::move(cat));
  }

  Value Scatter(DagNode scatter) {
    scatter.operands[0] = Store(scatter.operands[0], {{dag_.size() + 1}}, scatter.strides);
    return Append(std::move(scatter));
  }

  DagNode Derived(ir::Operation op, Value x) const {
    return dag_.Unary(std::move(op), x, dag_[x].shape, dag_[x].origin);
  }

  Value Store(Value x, const ir::StoreInto& into, const std::vector<Expr>& strides) {
    DagNode store = Derived(into, x);
    store.strides = strides;
    return Append(std::move(store));
  }

  Value Append(DagNode node) {
    if (!node.has_memory()) node.strides = layouts_.Choose(node);
    return dag_.Append(std::move(node));
  }

  const Dag& old_;
  Dag dag_;
  // For each old node: its uses, whether a kernel reads it, its first Materialize, and its
  // new name.
  std::vector<int> uses_;
  std::vector<bool> read_;
  std::vector<Value> home_, renamed_;
  std::vector<bool> free_;  // Whether it costs less to compute than to load from a copy.
  Layouts layouts_{dag_};
};

}  // namespace

Dag AssignMemory(const Dag& dag) { return MemoryAssigner(dag).Run(); }

}  // namespace crossfuse
