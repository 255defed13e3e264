#include "compiler/plan.h"

#include <algorithm>

#include "compiler/launches.h"
#include "compiler/matmul.h"
#include "compiler/overwrite.h"
#include "compiler/passes.h"
#include "crossfuse/device_api/status.h"
#include "runtime/log.h"

namespace crossfuse {
namespace {

// Allocates each tensor just before its first use, and frees it just after its last.
class StepWriter {
 public:
  explicit StepWriter(Plan& plan)
      : plan_(plan), dag_(plan.dag), slot_of_(dag_.size(), -1), results_(dag_.size()) {
    for (Value input : dag_.inputs) plan_.slots[NewSlot(input.id)].visible = true;
    for (int id = 0; id < dag_.size(); ++id) {
      if (dag_[id].kind == NodeKind::kResult) results_[dag_[id].operands[0].id].push_back(id);
    }
  }

  void AddLaunch(Launch launch) {
    for (int& buffer : launch.buffers) buffer = Provide(buffer);
    Add({Step::Kind::kLaunch, static_cast<int>(plan_.launches.size())}, launch.buffers);
    plan_.launches.push_back(std::move(launch));
  }

  void AddMatmul(int call) {
    Launch launch{.name = dag_[call].name};
    launch.buffers =
        launch.matrices = {dag_[call].operands[0].id, dag_[call].operands[1].id, results_[call][0]};
    for (int& buffer : launch.buffers) {
      launch.kernel.buffers.push_back({dag_[buffer].dtype, Access::kRead});
      buffer = dag_.Owner(buffer);
    }
    launch.kernel.buffers.back().access = Access::kWrite;
    AddLaunch(std::move(launch));
  }

  void AddCall(int node) {
    // Simplifying may have left the product without a reader.
    if (dag_[node].ref == kLibraryMatmul) return results_[node].empty() ? void() : AddMatmul(node);
    CallSite call{node};
    for (Value operand : dag_[node].operands) call.operands.push_back(Show(operand.id));
    std::vector<int> used = call.operands;
    for (int result : results_[node]) {
      const size_t position = dag_[result].ref;
      call.results.resize(std::max(call.results.size(), position + 1), -1);
      used.push_back(call.results[position] = NewSlot(result));
      plan_.slots.back().visible = true;
    }
    Add({Step::Kind::kCall, static_cast<int>(plan_.calls.size())}, used);
    plan_.calls.push_back(std::move(call));
  }

  void Finish(absl::Span<const int> donated) {
    for (Value output : dag_.outputs) plan_.outputs.push_back(Show(output.id));
    std::vector<bool> kept(plan_.slots.size());
    for (int slot : plan_.outputs) kept[slot] = true;
    for (const InputUpdate& update : dag_.updates) kept[slot_of_[update.input.id]] = true;
    for (int input : donated) {
      if (!kept[input]) TryTakingOver(input, kept);
    }
    std::vector<std::vector<int>> frees(steps_.size());
    for (size_t slot = 0; slot < plan_.slots.size(); ++slot) {
      // The caller lets go of its inputs when the run ends.
      if (slot < dag_.inputs.size() && last_use_[slot] + 1 >= steps_.size()) continue;
      if (!kept[slot]) frees[last_use_[slot]].push_back(static_cast<int>(slot));
    }
    for (size_t i = 0; i < steps_.size(); ++i) {
      plan_.steps.push_back(steps_[i]);
      for (int slot : frees[i]) plan_.steps.push_back({Step::Kind::kFree, slot});
    }
  }

 private:
  void TryTakingOver(int input, const std::vector<bool>& kept) {
    const size_t last = last_use_[input];
    if (last >= steps_.size() || steps_[last].kind != Step::Kind::kLaunch) return;
    Launch& launch = plan_.launches[steps_[last].index];
    const auto buffer = std::ranges::find(launch.buffers, input);
    if (buffer == launch.buffers.end()) return;
    for (size_t slot = 0; slot < plan_.slots.size(); ++slot) {
      if (plan_.slots[slot].base == input && (kept[slot] || last_use_[slot] > last)) return;
    }
    const int heir = OverwriteInput(plan_, launch, buffer - launch.buffers.begin());
    if (heir < 0) return;
    plan_.slots[heir].base = input;
    for (Step& step : steps_) {
      if (step.kind == Step::Kind::kAllocate && step.index == heir)
        step.kind = Step::Kind::kTakeOver;
    }
  }

  int NewSlot(int node) {
    plan_.slots.push_back({node});
    last_use_.push_back(0);
    return slot_of_[node] = std::ssize(plan_.slots) - 1;
  }

  void Add(Step step, const std::vector<int>& slots) {
    for (int slot : slots) last_use_[slot] = steps_.size();
    steps_.push_back(step);
  }

  int Provide(int node) {
    if (dag_[node].kind != NodeKind::kAlias) node = dag_.Owner(node);
    if (slot_of_[node] >= 0) return slot_of_[node];
    const bool view = dag_[node].kind == NodeKind::kAlias;
    const int base = view ? Show(dag_.Owner(node)) : -1, slot = NewSlot(node);
    plan_.slots[slot].base = base;
    Add({view ? Step::Kind::kView : Step::Kind::kAllocate, slot}, {slot, view ? base : slot});
    return slot;
  }

  int Show(int node) {
    const int slot = Provide(node);
    plan_.slots[slot].visible = true;
    return slot;
  }

  Plan& plan_;
  const Dag& dag_;
  std::vector<int> slot_of_;
  std::vector<std::vector<int>> results_;  // Of each call node.
  std::vector<Step> steps_;
  std::vector<size_t> last_use_;
};

void Dump(const char* when, const Dag& dag) {
  if (IsLogged(Topic::kGraph)) Log(Topic::kGraph, absl::StrCat(when, "\n", ToString(dag)));
}

}  // namespace

absl::StatusOr<Plan> MakePlan(const Dag& specialized, const FusionOptions& options,
                              const Numerics& numerics, absl::Span<const int> donated) {
  Dump("specialized", specialized);
  const Dag simplified = SplitReductions(FoldOneHotSums(Simplify(specialized)));
  Dump("simplified", simplified);
  Plan plan{AssignMemory(simplified)};
  Dump("with memory assigned", plan.dag);
  absl::StatusOr<std::vector<Group>> groups = Fuse(plan.dag, options);
  if (!groups.ok()) {
    return absl::InternalError(absl::StrCat("an op did not lower: ", groups.status().message()));
  }

  StepWriter writer(plan);
  XF_ASSIGN_OR_RETURN(const auto batches, OrderGroups(plan.dag, *groups, options));
  for (const std::vector<int>& batch : batches) {
    if (const int first = (*groups)[batch[0]].members[0]; plan.dag[first].kind == NodeKind::kCall) {
      writer.AddCall(first);
      continue;
    }
    std::vector<Group> sections;
    for (int group : batch) sections.push_back(std::move((*groups)[group]));
    Launch launch = MakeLaunch(plan.dag, std::move(sections), numerics);
    if (IsLogged(Topic::kKernels))
      Log(Topic::kKernels, launch.name + "\n" + ToString(launch.kernel));
    if (const absl::Status valid = Verify(launch.kernel); !valid.ok()) {
      return absl::InternalError(absl::StrCat("fusion made an invalid ", valid.message()));
    }
    writer.AddLaunch(std::move(launch));
  }
  writer.Finish(donated);
  return plan;
}

}  // namespace crossfuse
