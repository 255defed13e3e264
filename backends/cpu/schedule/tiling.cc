#include "schedule/tiling.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "crossfuse/internal/grid.h"
#include "runtime/launch_table.h"

namespace crossfuse::cpu {
namespace {

Expr CeilDiv(const Expr& a, const Expr& b) { return FloorDiv(a + b - 1, b); }

class Tiler {
 public:
  Tiler(const MachineModel& machine, const LoopNest& nest, std::vector<Expr>& exprs)
      : machine_(machine),
        nest_(nest),
        section_(*nest.section),
        schedule_(nest.schedule),
        exprs_(exprs) {}

  std::unique_ptr<table::RoutineT> Describe(int number) {
    auto routine = std::make_unique<table::RoutineT>();
    for (int axis = 0; axis < section_.rank(); ++axis) {
      routine->axes.emplace_back(Add(section_.extents[axis]), schedule_.Unit(axis));
    }
    routine->parallel = section_.parallel;
    routine->order.assign(schedule_.order.begin(), schedule_.order.end());
    if (std::ranges::any_of(section_.stores, IsScatter)) routine->ordered = kAllAxes;
    for (int axis : schedule_.disjoint) routine->ordered &= ~AxisBit(axis);
    routine->streams = schedule_.stream;
    for (int i = 0; const Phase& phase : nest_.phases) {
      table::PhaseT& out = *routine->phases.emplace_back(std::make_unique<table::PhaseT>());
      out.function = PhaseName(number, i++);
      out.axes = phase.axes;
      // Spanning the ordered axes frees the others for threads, unless it makes the arrays huge.
      out.spanned = phase.whole | ~phase.axes | (nest_.arrays.empty() ? routine->ordered : 0);
      if (!schedule_.piece) AddSteps(phase);
      out.steps = std::exchange(steps_, {});
      out.cost = Add(CostOf(phase));
    }
    for (const Array& array : nest_.arrays) routine->arrays.push_back(Describe(array));
    return routine;
  }

 private:
  uint32_t Add(const Expr& e) {
    exprs_.push_back(e);
    return exprs_.size() - 1;
  }

  Expr Variable(int which) const {
    return Expr::Symbol(static_cast<int>(nest_.kernel->symbols.size()) + which);
  }
  Expr TileSize(uint64_t axes) const {
    Expr size = 1;
    for (int axis : nest_.Loops(axes)) size = size * Variable(kFirstTileSize + axis);
    return size;
  }

  // Widens the tile along these loops, innermost first, until they hold about `budget` positions.
  void Widen(const std::vector<int>& loops, const Expr& budget) {
    uint64_t inner = 0;
    for (auto axis = loops.rbegin(); axis != loops.rend(); inner |= AxisBit(*axis++)) {
      steps_.emplace_back(*axis, Add(FloorDiv(budget, TileSize(inner))));
    }
  }

  void AddSteps(const Phase& phase) {
    const uint64_t rows = section_.parallel_axes(), columns = section_.inner_axes();
    if (phase.kind == Phase::Kind::kColumns) return Widen(nest_.Loops(columns), 2 * kLongRun);
    if (schedule_.packs() && schedule_.kind == Schedule::Kind::kAlong) {
      return Widen({schedule_.pack_order.back()}, schedule_.lanes);
    }
    if (schedule_.packs()) {
      // Long runs in both orders come first, and then the tile fills the room that it has.
      Widen(schedule_.pack_order, 2 * kLongRun);
      Widen(schedule_.order, kLongRun);
      for (auto axis = schedule_.order.rbegin(); axis != schedule_.order.rend(); ++axis) {
        Widen({*axis}, FloorDiv(machine_.packed_tile_elements, TileSize(~AxisBit(*axis))));
      }
      return;
    }
    // Short axes that lie inside the vector axis in memory share its cache lines, so stay whole.
    for (int axis = schedule_.axis() + 1; axis < section_.parallel; ++axis) {
      const Expr& extent = section_.extents[axis];
      Widen({axis}, FloorDiv(kShortRowAxis - 1, extent * TileSize(rows)) * extent);
    }
    const Expr length = Max(section_.columns(), 1);
    Expr budget = FloorDiv(kTileElements, length);
    if (schedule_.kind == Schedule::Kind::kMap) {
      budget = Min(budget, Max(FloorDiv(kTileWork, CostOf(phase)), 4 * kLongRun));
    } else if (schedule_.kind == Schedule::Kind::kAcross) {
      Widen({schedule_.axis()}, machine_.tile_rows);
      // A tile that has only a piece of the vector axis grows along no other.
      budget = budget * Min(FloorDiv(machine_.tile_rows, section_.extents[schedule_.axis()]), 1);
    } else if (!nest_.column_stores.empty()) {
      // Each block of rows leaves a row of partial sums, so blocks are neither short nor inexact.
      budget = Min(Max(FloorDiv(section_.rows(), 8), 8), kBlockTerms);
    }
    Widen(nest_.Loops(rows), budget);
    if (phase.kind != Phase::Kind::kParts) return;
    const Expr parts = CeilDiv(kSplitTiles, Max(Variable(kBlocks), 1));
    Widen(nest_.Loops(columns),
          Max(CeilDiv(length, parts), FloorDiv(kPartElements, TileSize(rows))));
  }

  Expr CostOf(const Phase& phase) const {
    Expr cost = kLoopCost;
    for (int i = phase.first_sweep; i < phase.end_sweep; ++i) cost = cost + nest_.sweeps[i].cost;
    // Adding one block's partial result takes about four instructions.
    return phase.kind == Phase::Kind::kColumns ? cost + FloorDiv(4 * section_.rows(), kBlockTerms)
                                               : cost;
  }

  // Point::ArrayAddress has the same layout.
  std::unique_ptr<table::ArrayT> Describe(const Array& array) {
    auto out = std::make_unique<table::ArrayT>();
    out->local = array.is_local();
    out->factors = {Add(ByteSize(ComputeType(array.dtype)))};  // A bf16 is kept as an f32.
    if (!out->local) {
      out->factors.push_back(Add(Variable(array.kind == Array::Kind::kPerPart ? kParts : kBlocks)));
    }
    for (int axis : array.axes) {
      const int unit = schedule_.Unit(axis);
      const Expr steps =
          CeilDiv(out->local ? TileSize(AxisBit(axis)) : section_.extents[axis], unit);
      // After a peeled head, a step can start at the last element.
      out->factors.push_back(Add(steps * unit + (schedule_.peel && unit > 1 ? unit : 0)));
    }
    return out;
  }

  const MachineModel& machine_;
  const LoopNest& nest_;
  const Section& section_;
  const Schedule& schedule_;
  std::vector<Expr>& exprs_;
  std::vector<table::TileStep> steps_;
};

// The extent of the outermost loop of a map that has several, or else -1.
Expr MapRows(const LoopNest& nest) {
  const bool has_rows = nest.schedule.kind == Schedule::Kind::kMap && nest.section->rank() > 1;
  return has_rows ? nest.section->extents[nest.schedule.order.front()] : -1;
}

}  // namespace

std::string MakeLaunchTable(const MachineModel& machine, const Kernel& kernel, LaunchTable table,
                            absl::Span<const LoopNest> nests, absl::Span<const RoutineCall> calls) {
  const Target& target = machine.target;
  table.target = absl::StrCat(target.architecture, ":", target.cpu, ":", target.features);
  table.threaded_work = kThreadedWork;
  for (int i = 0; i < nests.size(); ++i) {
    table.routines.push_back(Tiler(machine, nests[i], table.expr_list).Describe(i));
  }
  // Maps over the same rows of a buffer, such as the parts of a concatenation, form a group. Taking
  // turns, they find each other's cache lines:
  //
  //   a0 a1 a2 ... b0 b1 b2 ...     becomes     a0 b0 a1 b1 a2 b2 ...
  for (uint32_t leader = 0; const RoutineCall& call : calls) {
    const Expr rows = MapRows(nests[call.routine]);
    if (rows == -1 || rows != MapRows(nests[calls[leader].routine]) ||
        std::ranges::find_first_of(call.buffers, calls[leader].buffers) == call.buffers.end()) {
      leader = table.calls.size();
    }
    table.calls.push_back(
        std::make_unique<table::CallT>(table::CallT{{}, call.routine, call.buffers, leader}));
  }
  return WriteLaunchTable(std::move(table), kernel);
}

}  // namespace crossfuse::cpu
