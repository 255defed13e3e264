#include <algorithm>

#include "compiler/schedule/schedule.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse {
namespace {

Layout LayoutOf(const DagNode& node) {
  return {node.dtype, node.shape, node.strides, node.offset()};
}

// Lowering has tagged each check that can fail with its node in the graph.
Check DescribeCheck(const Graph& graph, const Instr& instr) {
  if (instr.tag < 0) return {};
  const auto describe = [&](const auto&... problem) {
    return graph.DescribeFault({instr.tag}, absl::StrCat(problem...));
  };
  if (instr.kind != Instr::Kind::kCheckIndex) {
    const std::string message = describe("integer division by zero");
    return {instr.tag, false, 0, message, message};
  }
  const std::string value(1, XF_MESSAGE_VALUE), size(1, XF_MESSAGE_SIZE);
  return {instr.tag, true, instr.index,
          describe("index ", value, " is out of range for size ", size),
          describe("an index is out of range for size ", size)};
}

std::vector<Check> DescribeChecks(const Graph& graph, const Kernel& kernel) {
  std::vector<Check> checks;
  for (const Section& section : kernel.sections) {
    for (const Instr& instr : section.body) {
      if (IsCheck(instr)) checks.push_back(DescribeCheck(graph, instr));
    }
  }
  if (std::ranges::count(checks, -1, &Check::order) == std::ssize(checks)) checks.clear();
  return checks;
}

class PlanBuilder {
 public:
  PlanBuilder(const Dag& dag, PlanDraft& draft)
      : dag_(dag),
        draft_(draft),
        plan_(draft.plan),
        slot_of_(dag.size(), -1),
        results_(dag.size()) {
    for (Value input : dag.inputs) plan_.slots[NewSlot(input.id)].visible = true;
    for (int id = 0; id < dag.size(); ++id) {
      const DagNode& node = dag[id];
      if (node.is<ir::Result>()) results_[node.operands[0].id].push_back(id);
      if (node.is<ir::Alias>() || node.must_be_stored()) {
        plan_.regions.push_back(
            {LayoutOf(node), LayoutOf(dag[dag.Owner(id)]), node.must_be_stored()});
      }
    }
  }

  absl::Status AddKernel(const Graph& graph, const std::vector<const Group*>& groups,
                         const Numerics& numerics) {
    Launch launch = MakeLaunch(dag_, groups, numerics);
    GeneratedKernel& kernel = std::get<GeneratedKernel>(launch.work);
    XF_RETURN_IF_ERROR(Verify(kernel.description));
    kernel.checks = DescribeChecks(graph, kernel.description);
    LaunchNotes notes;
    for (const Group* group : groups) {
      for (int id : group->lowered.computed) notes.nodes.push_back({dag_[id].origin});
      if (notes.boundary.empty()) notes.boundary = group->boundary;
    }
    std::ranges::sort(notes.nodes, {}, &Value::id);
    notes.nodes.erase(std::unique(notes.nodes.begin(), notes.nodes.end()), notes.nodes.end());
    AddLaunch(std::move(launch), std::move(notes));
    return absl::OkStatus();
  }

  void AddMatmul(int id, const Numerics& numerics) {
    const int a = dag_[id].operands[0].id, b = dag_[id].operands[1].id;
    const Shape shape = {dag_[a].shape[0], dag_[a].shape[1], dag_[b].shape[2]};
    const Layout c = {dag_[id].dtype, shape, RowMajorStrides(shape)};
    AddLaunch({"matmul",
               LibraryMatmul{{LayoutOf(dag_[a]), LayoutOf(dag_[b]), c}, numerics.fast},
               {dag_.Owner(a), dag_.Owner(b), id},
               DistinctBytes(dag_[a]) + DistinctBytes(dag_[b]),
               DistinctBytes(dag_[id])},
              {.nodes = {{dag_[id].origin}}});
  }

  void AddCall(int id) {
    const ir::Call& op = *dag_[id].as<ir::Call>();
    Call call{.position = op.position, .name = op.name, .pure = op.traits.pure};
    for (Value operand : dag_[id].operands) call.operands.push_back(VisibleSlot(operand.id));
    for (int result : results_[id]) {
      const size_t position = dag_[result].as<ir::Result>()->position;
      call.results.resize(std::max(call.results.size(), position + 1), -1);
      call.results[position] = NewSlot(result);
      plan_.slots.back().visible = true;
    }
    plan_.steps.push_back(step::Call{static_cast<int>(plan_.calls.size())});
    plan_.calls.push_back(std::move(call));
  }

  int VisibleSlot(int id) {
    const int slot = SlotOf(id);
    plan_.slots[slot].visible = true;
    return slot;
  }

 private:
  static Expr DistinctBytes(const DagNode& node) {
    return DistinctElements<Expr>(node, std::identity()) * ByteSize(node.dtype);
  }

  void AddLaunch(Launch launch, LaunchNotes notes) {
    for (int& buffer : launch.buffers) buffer = SlotOf(buffer);
    plan_.steps.push_back(step::Launch{static_cast<int>(plan_.launches.size())});
    plan_.launches.push_back(std::move(launch));
    draft_.notes.push_back(std::move(notes));
  }

  int NewSlot(int id) {
    plan_.slots.push_back({LayoutOf(dag_[id])});
    draft_.stored_whole.push_back(!dag_[id].only_in_memory() && !dag_[id].is<ir::Scatter>());
    return slot_of_[id] = std::ssize(plan_.slots) - 1;
  }

  // Adds the step that gives it memory, if this is its first use.
  int SlotOf(int id) {
    const bool view = dag_[id].is<ir::Alias>();
    if (!view) id = dag_.Owner(id);
    if (slot_of_[id] >= 0) return slot_of_[id];
    const int base = view ? VisibleSlot(dag_.Owner(id)) : -1, slot = NewSlot(id);
    plan_.steps.push_back(view ? Step(step::View{slot, base}) : step::Allocate{slot});
    return slot;
  }

  const Dag& dag_;
  PlanDraft& draft_;
  Plan& plan_;
  std::vector<int> slot_of_;
  std::vector<std::vector<int>> results_;  // Of each call node.
};

}  // namespace

double PlanDraft::Bytes(int slot) const {
  const Layout& layout = plan.slots[slot].layout;
  double bytes = ByteSize(layout.dtype);
  for (size_t d = 0; d < layout.sizes.size(); ++d) {
    if (layout.strides[d] != 0) bytes *= static_cast<double>(Evaluate(layout.sizes[d], hints));
  }
  return bytes;
}

absl::StatusOr<PlanDraft> BuildPlan(const Graph& graph, const Signature& signature, const Dag& dag,
                                    const std::vector<Group>& groups,
                                    const std::vector<Batch>& batches, const Numerics& numerics) {
  PlanDraft draft{.plan = {.symbols = static_cast<int>(dag.hints.size()),
                           .inputs = static_cast<int>(dag.inputs.size()),
                           .updated = std::vector<bool>(dag.inputs.size()),
                           .call_symbols = signature.symbols},
                  .hints = dag.hints};
  Plan& plan = draft.plan;
  for (Value scalar : graph.scalars()) plan.scalars.push_back(graph.dtype(scalar));
  for (const InputUpdate& update : graph.updates())
    plan.updated[graph.node(update.input).ref] = true;
  PlanBuilder builder(dag, draft);
  for (const Batch& batch : batches) {
    const int first = groups[batch[0]].members[0];
    if (dag[first].is<ir::Call>()) {
      builder.AddCall(first);
    } else if (dag[first].is<ir::LibraryMatmul>()) {
      builder.AddMatmul(first, numerics);
    } else {
      std::vector<const Group*> sections;
      for (int group : batch) sections.push_back(&groups[group]);
      XF_RETURN_IF_ERROR(builder.AddKernel(graph, sections, numerics));
    }
  }
  for (Value output : dag.outputs) plan.outputs.push_back(builder.VisibleSlot(output.id));
  return draft;
}

}  // namespace crossfuse
