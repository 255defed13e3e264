#include "plan.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"

namespace crossfuse::cpu {
namespace {

// Recomputing is preferred to saving below this cost.
constexpr int kSaveCost = 3;
// Each saved value is another stream through the cache.
constexpr size_t kMostSaved = 8;
// A vector axis up to this long is never divided, so that its loop has constant bounds.
constexpr int64_t kShortAxis = 256;

int PassOf(const Plan& plan, absl::Span<const int32_t> values) {
  int pass = 0;
  for (int32_t value : values) pass = std::max(pass, plan.dependence[value].pass);
  return pass;
}

int AddArray(Plan& plan, Array::Kind kind, DType dtype, std::vector<int> axes) {
  plan.arrays.push_back({kind, dtype, std::move(axes)});
  return static_cast<int>(plan.arrays.size()) - 1;
}

std::vector<int> LiveStages(const Plan& plan) {
  const Section& section = *plan.section;
  std::vector<bool> live(section.body.size()), live_stages(section.stages.size());
  const auto mark = [&](int32_t i) { live[i] = true; };
  for (const Store& store : section.stores) ForEachInput(store, mark);
  for (int i = static_cast<int>(live.size()) - 1; i >= 0; --i) {
    if (!live[i]) continue;
    const Instr& instr = section.body[i];
    ForEachInput(instr, mark);
    if (instr.kind != Instr::Kind::kResult) continue;
    live_stages[instr.ref] = true;
    for (int32_t operand : section.stages[instr.ref].operands) mark(operand);
  }
  std::vector<int> stages;
  for (int i = 0; i < live_stages.size(); ++i) {
    if (live_stages[i]) stages.push_back(i);
  }
  return stages;
}

// Everything runs as early as it can, but for scans and in-place stores, which go last.
void AssignPasses(Plan& plan) {
  const Section& section = *plan.section;
  const auto pass = [&](int number) -> Pass& {
    if (number >= plan.passes.size()) plan.passes.resize(number + 1);
    return plan.passes[number];
  };
  for (int i : LiveStages(plan)) {
    const Stage& stage = section.stages[i];
    Pass& home = pass(PassOf(plan, stage.operands));
    (stage.kind == Stage::Kind::kScan ? plan.scans : home.stages).push_back(i);
  }
  std::vector<int> last;
  for (int i = 0; i < section.stores.size(); ++i) {
    const Store& store = section.stores[i];
    if (store.scope != Store::Scope::kElement) {
      (store.scope == Store::Scope::kRow ? plan.row_stores : plan.column_stores).push_back(i);
      continue;
    }
    const std::vector<int32_t> inputs = plan.Inputs({i});
    const bool waits = plan.kernel->buffers[store.buffer].access == Access::kReadWrite ||
                       std::any_of(inputs.begin(), inputs.end(),
                                   [&](int32_t x) { return plan.dependence[x].after_scan; });
    Pass& home = pass(PassOf(plan, inputs));
    (waits ? last : home.stores).push_back(i);
  }
  for (int i : last) plan.passes.back().stores.push_back(i);
  for (Pass& p : plan.passes) {
    p.roots = plan.Inputs(p.stores);
    std::vector<int> stages = p.stages;
    if (&p == &plan.passes.back())
      stages.insert(stages.end(), plan.scans.begin(), plan.scans.end());
    for (int i : stages) {
      const std::vector<int32_t>& operands = section.stages[i].operands;
      p.roots.insert(p.roots.end(), operands.begin(), operands.end());
    }
  }
}

// Walks back from the roots, and returns the instructions at which `stop` ended the walk.
std::vector<int32_t> Frontier(const Section& section, absl::Span<const int32_t> roots,
                              absl::FunctionRef<bool(int32_t)> stop) {
  std::vector<bool> needed(section.body.size());
  for (int32_t root : roots) needed[root] = true;
  std::vector<int32_t> frontier;
  for (int i = static_cast<int>(needed.size()) - 1; i >= 0; --i) {
    if (!needed[i]) continue;
    if (stop(i)) {
      frontier.push_back(i);
    } else {
      ForEachInput(section.body[i], [&](int32_t input) { needed[input] = true; });
    }
  }
  return frontier;
}

bool Varies(const Plan& plan, int32_t value, int axis) {
  return (plan.dependence[value].axes >> axis & 1) != 0;
}

bool Restores(const Pass& pass, int32_t value) {
  return std::find(pass.restores.begin(), pass.restores.end(), value) != pass.restores.end();
}

void KeepBetweenPasses(Plan& plan) {
  const Section& section = *plan.section;
  const int axis = plan.schedule.axis();
  std::vector<int> first_pass(section.body.size(), -1);
  std::vector<int> cost(section.body.size());  // Of making it again, given what is saved.
  for (int number = 0; number < plan.passes.size(); ++number) {
    for (int i = 0; i < cost.size(); ++i) {
      const Instr& instr = section.body[i];
      cost[i] = 0;
      if (!Varies(plan, i, axis)) continue;
      cost[i] = Cost(instr);
      if (instr.kind == Instr::Kind::kLoad && StrideOf(instr.index, axis) != Expr(1)) cost[i] += 4;
      ForEachInput(instr, [&](int32_t x) { cost[i] = std::min(cost[i] + cost[x], kSaveCost); });
      if (plan.value_arrays.contains(i)) cost[i] = 1;
    }
    Pass& pass = plan.passes[number];
    pass.restores = Frontier(section, pass.roots, [&](int32_t i) {
      if (plan.value_arrays.contains(i)) return true;
      if (first_pass[i] < 0 || cost[i] < kSaveCost || plan.value_arrays.size() >= kMostSaved) {
        return false;
      }
      plan.passes[first_pass[i]].saves.push_back(i);
      plan.value_arrays[i] = AddArray(plan, Array::Kind::kTask, section.body[i].dtype,
                                      plan.Loops(section.inner_axes()));
      return true;
    });
    for (int32_t i : Slice(section, pass.roots, [&](int32_t x) { return Restores(pass, x); })) {
      if (first_pass[i] < 0) first_pass[i] = number;
    }
  }
}

// Across rows, whatever is the same for a whole row is computed once for the tile.
void KeepRowValues(Plan& plan) {
  const Section& section = *plan.section;
  const int axis = plan.schedule.axis();
  for (Pass& pass : plan.passes) {
    pass.restores = Frontier(section, pass.roots, [&](int32_t i) {
      return Varies(plan, i, axis) && (plan.dependence[i].axes & section.inner_axes()) == 0 &&
             !plan.dependence[i].after_scan;
    });
    for (int32_t i : pass.restores) {
      if (plan.value_arrays.contains(i)) continue;
      plan.value_arrays[i] = AddArray(plan, Array::Kind::kTask, section.body[i].dtype, {axis});
    }
  }
}

// Stages the last values that come only from loads which prefer the source order.
void StageTiles(Plan& plan) {
  const Section& section = *plan.section;
  const Schedule& schedule = plan.schedule;
  enum Origin { kNeutral = 0, kSource = 1, kOther = 2 };
  std::vector<int> origins;
  for (const Instr& instr : section.body) {
    int origin = kNeutral;
    if (instr.kind == Instr::Kind::kLoad && PrefersSourceOrder(schedule, instr)) {
      origin = kSource;
    } else if (instr.kind == Instr::Kind::kResult ||
               (instr.kind == Instr::Kind::kLoad &&
                Varies(plan, origins.size(), schedule.axis()))) {
      origin = kOther;
    }
    ForEachInput(instr, [&](int32_t input) { origin |= origins[input]; });
    origins.push_back(origin);
  }
  for (Pass& pass : plan.passes) {
    pass.restores = Frontier(section, pass.roots, [&](int32_t i) { return origins[i] == kSource; });
    for (int32_t i : pass.restores) {
      if (std::ranges::count(plan.staged, i) == 0) plan.staged.push_back(i);
    }
  }
  const bool transposes = schedule.source_order.back() != schedule.axis();
  for (int32_t i : plan.staged) {
    const DType dtype = section.body[i].dtype;
    plan.source_arrays[i] = AddArray(plan, Array::Kind::kStaged, dtype, schedule.source_order);
    plan.value_arrays[i] = transposes ? AddArray(plan, Array::Kind::kStaged, dtype, schedule.order)
                                      : plan.source_arrays[i];
  }
}

void AddStageArrays(Plan& plan, int stage) {
  const Section& section = *plan.section;
  const int axis = plan.schedule.axis();
  const Stage::Kind kind = section.stages[stage].kind;
  StageArrays& arrays = plan.stage_arrays[stage];
  if (kind == Stage::Kind::kColumn) {
    arrays.partial = {AddArray(plan, Array::Kind::kPerBlock, plan.OperandType(stage),
                               plan.Loops(section.inner_axes()))};
    return;
  }
  for (DType dtype : plan.TotalTypes(stage)) {
    if (plan.schedule.kind == Schedule::Kind::kAcross) {
      arrays.total.push_back(AddArray(plan, Array::Kind::kTask, dtype, {axis}));
    }
    if (plan.schedule.split) {
      arrays.partial.push_back(
          AddArray(plan, Array::Kind::kPerPart, dtype, plan.Loops(section.parallel_axes())));
    }
  }
  arrays.running = arrays.total;
  if (plan.schedule.kind == Schedule::Kind::kAcross && kind == Stage::Kind::kRow &&
      plan.IsBlocked(stage)) {
    arrays.running = {AddArray(plan, Array::Kind::kTask, plan.OperandType(stage), {axis})};
  }
}

void AddPhases(Plan& plan) {
  const Section& section = *plan.section;
  const uint64_t rows = section.parallel_axes(), columns = section.inner_axes();
  uint64_t whole = 0;
  for (int axis = 0; axis < section.rank(); ++axis) {
    const Expr& extent = section.extents[axis];
    if (extent == 1 || (axis == plan.schedule.axis() && extent.max() <= kShortAxis)) {
      whole |= uint64_t{1} << axis;
    }
  }
  if (!plan.schedule.split) {
    plan.phases.push_back({Phase::Kind::kWhole, 0, rows | columns, whole | columns});
  } else {
    for (int pass = 0; pass < plan.passes.size(); ++pass) {
      plan.phases.push_back({Phase::Kind::kPass, pass, rows | columns, whole});
    }
    if (!plan.row_stores.empty()) plan.phases.push_back({Phase::Kind::kRowStores, 0, rows, whole});
  }
  if (!plan.column_stores.empty()) {
    plan.phases.push_back({Phase::Kind::kColumnStores, 0, columns, whole});
  }
}

}  // namespace

std::vector<int> Plan::Loops(uint64_t axes) const {
  std::vector<int> loops;
  for (int axis : schedule.order) {
    if (axes >> axis & 1) loops.push_back(axis);
  }
  return loops;
}

std::vector<int32_t> Plan::Inputs(absl::Span<const int> stores) const {
  std::vector<int32_t> inputs;
  for (int i : stores) ForEachInput(section->stores[i], [&](int32_t x) { inputs.push_back(x); });
  return inputs;
}

DType Plan::OperandType(int stage) const {
  return section->body[section->stages[stage].operands[0]].dtype;
}

bool Plan::IsBlocked(int stage) const {
  return section->stages[stage].combiner == Combiner::kSum && IsFloat(OperandType(stage));
}

std::vector<DType> Plan::TotalTypes(int stage) const {
  if (const std::vector<int32_t>& operands = section->stages[stage].operands;
      operands.size() == 2) {
    const Expr& position = section->body[operands[1]].index;
    const bool narrow = position.min() >= 0 && position.max() < std::numeric_limits<int32_t>::max();
    return {OperandType(stage), narrow ? DType::kI32 : DType::kI64};
  }
  const bool running_product = section->stages[stage].kind == Stage::Kind::kScan &&
                               section->stages[stage].combiner == Combiner::kProd &&
                               IsFloat(OperandType(stage));
  return {IsBlocked(stage) || running_product ? DType::kF64 : OperandType(stage)};
}

Plan MakePlan(const Kernel& kernel, const Section& section, Schedule schedule) {
  Plan plan{&kernel, &section, std::move(schedule), AnalyzeDependence(section)};
  AssignPasses(plan);
  if (!plan.schedule.source_order.empty()) StageTiles(plan);
  if (plan.schedule.keep) KeepBetweenPasses(plan);
  if (plan.schedule.kind == Schedule::Kind::kAcross) KeepRowValues(plan);

  plan.stage_arrays.resize(section.stages.size());
  for (int stage : plan.scans) AddStageArrays(plan, stage);
  for (Pass& pass : plan.passes) {
    for (int stage : pass.stages) AddStageArrays(plan, stage);
    const auto restored = [&](int32_t i) { return plan.schedule.keep && Restores(pass, i); };
    pass.cost = static_cast<int>(pass.stages.size() + pass.stores.size());
    for (int32_t i : Slice(section, pass.roots, restored)) {
      if (Varies(plan, i, plan.schedule.axis())) pass.cost += Cost(section.body[i]);
    }
  }
  AddPhases(plan);
  return plan;
}

int Cost(const Instr& instr) {
  switch (instr.kind) {
    case Instr::Kind::kConstant:
    case Instr::Kind::kScalar:
    case Instr::Kind::kResult: return 0;
    case Instr::Kind::kOp:
      if (instr.op != Op::kCast) return Info(instr.op).cost;
      return instr.dtype == DType::kF32 ? 0 : instr.dtype == DType::kBF16 ? 5 : 2;
    default: return 1;
  }
}

std::string PhaseName(int section, int phase) {
  return absl::StrCat("section", section, "_phase", phase);
}

}  // namespace crossfuse::cpu
