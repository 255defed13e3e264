#include "schedule/loop_nest.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {
namespace {

int AddArray(LoopNest& nest, Array::Kind kind, DType dtype, std::vector<int> axes) {
  nest.arrays.push_back({kind, dtype, std::move(axes)});
  return static_cast<int>(nest.arrays.size()) - 1;
}

// Walks back from the roots, and returns the instructions at which `stop` ended the walk.
std::vector<int32_t> Frontier(const Section& section, absl::Span<const int32_t> roots,
                              absl::FunctionRef<bool(int32_t)> stop) {
  std::vector<int32_t> frontier;
  Slice(section, roots, [&](int32_t i) {
    const bool stops = stop(i);
    if (stops) frontier.push_back(i);
    return stops;
  });
  return frontier;
}

bool Varies(const LoopNest& nest, int32_t value, int axis) {
  return (nest.dependence[value].axes >> axis & 1) != 0;
}

// Saves the costly values that a later sweep needs again, in arrays as long as a row.
//
//   sweep 1: sum += exp(x - m)        becomes     sweep 1: e[i] = exp(x - m); sum += e[i]
//   sweep 2: y = exp(x - m) / sum                 sweep 2: y = e[i] / sum
void SaveBetweenSweeps(LoopNest& nest) {
  const Section& section = *nest.section;
  const int axis = nest.schedule.axis();
  std::vector<int> first_sweep(section.body.size(), -1);
  std::vector<int> cost(section.body.size());  // Of making it again, given what is saved.
  for (int number = 0; number < nest.sweeps.size(); ++number) {
    for (int i = 0; i < cost.size(); ++i) {
      const Instr& instr = section.body[i];
      cost[i] = 0;
      if (!Varies(nest, i, axis)) continue;
      cost[i] = Cost(instr);
      if (instr.kind == Instr::Kind::kLoad && StrideOf(instr.index, axis) != Expr(1)) {
        cost[i] = kReloadCost;
      }
      ForEachInput(instr, [&](int32_t x) { cost[i] = std::min(cost[i] + cost[x], kReloadCost); });
      if (nest.value_arrays.contains(i)) cost[i] = 1;
    }
    ScheduledSweep& sweep = nest.sweeps[number];
    sweep.restores = Frontier(section, sweep.inputs, [&](int32_t i) {
      if (nest.value_arrays.contains(i)) return true;
      if (first_sweep[i] < 0 || cost[i] < kReloadCost ||
          nest.value_arrays.size() >= kMostSavedValues) {
        return false;
      }
      nest.sweeps[first_sweep[i]].saves.push_back(i);
      nest.value_arrays[i] = AddArray(nest, Array::Kind::kTile, section.body[i].dtype,
                                      nest.Loops(section.inner_axes()));
      return true;
    });
    for (int32_t i : nest.Work(sweep)) {
      if (first_sweep[i] < 0) first_sweep[i] = number;
    }
  }
}

// Across rows, computes whatever is the same for a whole row once for the tile.
//
//   for column, row:                  becomes     for row: r[row] = rsqrt(var[row])
//     y = x * rsqrt(var[row])                     for column, row: y = x * r[row]
void HoistRowValues(LoopNest& nest) {
  const Section& section = *nest.section;
  const int axis = nest.schedule.axis();
  for (ScheduledSweep& sweep : nest.sweeps) {
    sweep.restores = Frontier(section, sweep.inputs, [&](int32_t i) {
      return Varies(nest, i, axis) && (nest.dependence[i].axes & section.inner_axes()) == 0 &&
             !nest.dependence[i].after_scan;
    });
    for (int32_t i : sweep.restores) {
      if (nest.value_arrays.contains(i)) continue;
      nest.value_arrays[i] = AddArray(nest, Array::Kind::kTile, section.body[i].dtype, {axis});
    }
  }
}

// Packs the last values that come only from loads which prefer the pack order.
//
//   for i0, i1:                       becomes     for i1, i0: p[i1][i0] = 2 * b[i1][i0]
//     y = a[i0][i1] + 2 * b[i1][i0]               q = transpose(p)
//                                                 for i0, i1: y = a[i0][i1] + q[i0][i1]
void PackTiles(LoopNest& nest) {
  const Section& section = *nest.section;
  const Schedule& schedule = nest.schedule;
  enum Origin { kNeutral = 0, kPackedLoad = 1, kOther = 2 };
  std::vector<int> origins;
  for (const Instr& instr : section.body) {
    int origin = kNeutral;
    if (instr.kind == Instr::Kind::kLoad && PrefersPackOrder(schedule, instr.index)) {
      origin = kPackedLoad;
    } else if (instr.kind == Instr::Kind::kResult ||
               (instr.kind == Instr::Kind::kLoad &&
                Varies(nest, origins.size(), schedule.axis()))) {
      origin = kOther;
    }
    ForEachInput(instr, [&](int32_t input) { origin |= origins[input]; });
    origins.push_back(origin);
  }
  for (ScheduledSweep& sweep : nest.sweeps) {
    sweep.restores =
        Frontier(section, sweep.inputs, [&](int32_t i) { return origins[i] == kPackedLoad; });
    for (int32_t i : sweep.restores) {
      if (std::ranges::count(nest.packed, i) == 0) nest.packed.push_back(i);
    }
  }
  const bool transposes = schedule.pack_order.back() != schedule.axis();
  for (int32_t i : nest.packed) {
    const DType dtype = section.body[i].dtype;
    nest.pack_arrays[i] = AddArray(nest, Array::Kind::kTile, dtype, schedule.pack_order);
    nest.value_arrays[i] = transposes ? AddArray(nest, Array::Kind::kTile, dtype, schedule.order)
                                      : nest.pack_arrays[i];
  }
}

void AddStageArrays(LoopNest& nest, int stage) {
  const Section& section = *nest.section;
  const int axis = nest.schedule.axis();
  const Stage::Kind kind = section.stages[stage].kind;
  StageArrays& arrays = nest.stage_arrays[stage];
  if (kind == Stage::Kind::kColumn) {
    arrays.partial = {AddArray(nest, Array::Kind::kPerBlock, nest.OperandType(stage),
                               nest.Loops(section.inner_axes()))};
    return;
  }
  for (DType dtype : nest.TotalTypes(stage)) {
    if (nest.schedule.kind == Schedule::Kind::kAcross) {
      arrays.total.push_back(AddArray(nest, Array::Kind::kTile, dtype, {axis}));
    }
    if (nest.schedule.split) {
      arrays.partial.push_back(
          AddArray(nest, Array::Kind::kPerPart, dtype, nest.Loops(section.parallel_axes())));
    }
  }
  arrays.running = arrays.total;
  if (nest.schedule.kind == Schedule::Kind::kAcross && kind == Stage::Kind::kRow &&
      nest.IsBlocked(stage)) {
    arrays.running = {AddArray(nest, Array::Kind::kTile, nest.OperandType(stage), {axis})};
  }
}

// A phase is needed wherever one tile reads what others have left. A softmax of split rows has:
//
//   phase 0: max[part] = ...    phase 1: sum[part] = ..., from all of max    phase 2: the store
void AddPhases(LoopNest& nest) {
  const Section& section = *nest.section;
  const uint64_t rows = section.parallel_axes(), columns = section.inner_axes();
  uint64_t whole = 0;
  for (int axis = 0; axis < section.rank(); ++axis) {
    const Expr& extent = section.extents[axis];
    if (extent == 1 || (axis == nest.schedule.axis() && extent.max() <= kLongestWholeAxis &&
                        !nest.schedule.piece)) {
      whole |= uint64_t{1} << axis;
    }
  }
  const int sweeps = static_cast<int>(nest.sweeps.size());
  const auto add = [&](Phase::Kind kind, int first, int end, uint64_t axes) {
    nest.phases.push_back({kind, first, end, axes, whole});
  };
  if (nest.schedule.kind == Schedule::Kind::kDots) {
    add(Phase::Kind::kRows, 0, 0, rows | columns);
  } else if (nest.schedule.split) {
    for (int i = 0; i < sweeps; ++i) add(Phase::Kind::kParts, i, i + 1, rows | columns);
    if (!nest.row_stores.empty()) add(Phase::Kind::kRows, sweeps, sweeps, rows);
  } else {
    add(Phase::Kind::kRows, 0, sweeps, rows | columns);
    if (!nest.schedule.ranged) nest.phases.back().whole |= columns;
  }
  if (!nest.column_stores.empty()) add(Phase::Kind::kColumns, sweeps, sweeps, columns);
}

}  // namespace

std::vector<int> LoopNest::Loops(uint64_t axes) const {
  std::vector<int> loops;
  for (int axis : schedule.order) {
    if (axes >> axis & 1) loops.push_back(axis);
  }
  return loops;
}

std::vector<int32_t> LoopNest::Work(const ScheduledSweep& sweep) const {
  return Slice(*section, sweep.inputs,
               [&](int32_t i) { return std::ranges::count(sweep.restores, i) > 0; });
}

DType LoopNest::OperandType(int stage) const {
  return section->body[section->stages[stage].operands[0]].dtype;
}

bool LoopNest::IsBlocked(int stage) const {
  return section->stages[stage].combiner == Combiner::kSum && IsFloat(OperandType(stage));
}

std::vector<DType> LoopNest::TotalTypes(int stage) const {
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

LoopNest MakeLoopNest(const Kernel& kernel, const Section& section, Schedule schedule) {
  LoopNest nest{&kernel, &section, std::move(schedule), AnalyzeDependence(section)};
  for (const Sweep& sweep : AssignSweeps(section, kernel.buffers, nest.dependence)) {
    nest.sweeps.push_back({sweep, SweepInputs(section, sweep)});
  }
  for (int i = 0; i < section.stores.size(); ++i) {
    if (section.stores[i].scope == Store::Scope::kRow) nest.row_stores.push_back(i);
    if (section.stores[i].scope == Store::Scope::kColumn) nest.column_stores.push_back(i);
  }
  if (nest.schedule.packs()) PackTiles(nest);
  if (nest.schedule.keep) SaveBetweenSweeps(nest);
  if (nest.schedule.kind == Schedule::Kind::kAcross) HoistRowValues(nest);
  nest.stage_arrays.resize(section.stages.size());
  for (int stage = 0; stage < section.stages.size(); ++stage) AddStageArrays(nest, stage);
  for (ScheduledSweep& sweep : nest.sweeps) {
    sweep.cost = sweep.row_stages.size() + sweep.column_stages.size() + sweep.stores.size();
    for (int32_t i : nest.schedule.keep ? nest.Work(sweep) : Slice(section, sweep.inputs)) {
      if (Varies(nest, i, nest.schedule.axis())) sweep.cost += Cost(section.body[i]);
    }
  }
  AddPhases(nest);
  return nest;
}

int Cost(const Instr& instr) {
  if (instr.kind != Instr::Kind::kOp || instr.op != Op::kCast) return BaseCost(instr);
  // A bf16 is already an f32 in its register, but rounding to one takes integer arithmetic.
  return instr.dtype == DType::kF32 ? 0 : instr.dtype == DType::kBF16 ? 5 : 2;
}

std::string PhaseName(int routine, int phase) {
  return absl::StrCat("routine", routine, "_phase", phase);
}

}  // namespace crossfuse::cpu
