#include "emit/phases.h"

#include <algorithm>
#include <map>

#include "emit/access.h"
#include "emit/dot_across.h"
#include "emit/dot_rows.h"
#include "emit/loops.h"
#include "emit/prefetch.h"
#include "emit/reduction.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {
namespace {

// A partial result that is held in registers across a loop.
class Accumulator {
 public:
  Accumulator(Ir& ir, const Partial& start) : ir_(ir) {
    for (Value* value : start) variables_.push_back(ir.Variable(value));
  }

  Partial Get() const {
    Partial partial;
    for (llvm::AllocaInst* variable : variables_) partial.push_back(ir_.Get(variable));
    return partial;
  }
  void Set(const Partial& partial) const {
    for (size_t i = 0; i < partial.size(); ++i) ir_.CreateStore(partial[i], variables_[i]);
  }
  void Add(const Reducer& reducer, const Partial& x) const { Set(reducer.Merge(Get(), x)); }

 private:
  Ir& ir_;
  std::vector<llvm::AllocaInst*> variables_;
};

Partial Read(const Point& point, const std::vector<int>& arrays, Value* part = nullptr) {
  Partial partial;
  for (int array : arrays) partial.push_back(point.ReadArray(array, part));
  return partial;
}

void Write(const Point& point, const std::vector<int>& arrays, const Partial& partial,
           Value* part = nullptr) {
  for (size_t i = 0; i < arrays.size(); ++i) point.WriteArray(arrays[i], partial[i], part);
}

// All of the loops but the vector loop.
absl::Span<const int> Outer(absl::Span<const int> loops) { return loops.first(loops.size() - 1); }

class PhaseEmitter {
 public:
  PhaseEmitter(Frame& frame, const Phase& phase)
      : frame_(frame),
        ir_(frame.ir()),
        nest_(frame.nest()),
        section_(frame.section()),
        schedule_(nest_.schedule),
        phase_(phase),
        rows_(nest_.Loops(section_.parallel_axes())),
        columns_(nest_.Loops(section_.inner_axes())) {
    for (int stage = 0; stage < section_.stages.size(); ++stage)
      reducers_.emplace_back(frame, stage);
  }

  void Emit() {
    const Point start(frame_);
    if (phase_.kind == Phase::Kind::kColumns) return FinishColumns(start);
    if (!TransposesInRegisters()) return Tile(start);
    const auto squares = [&]() -> Value* {
      const ScheduledSweep& sweep = nest_.sweeps[0];
      SquareLoops(start, nest_.packed[0], nest_.Work(sweep),
                  [&](Point& point) { Stores(point, sweep.stores); });
      return nullptr;
    };
    ir_.IfElse(HoldsSquares(start), squares, [&]() -> Value* { return Tile(start), nullptr; });
  }

 private:
  // A piece's tile is in the cache, so its time goes to the copies through the arrays. A square has
  // the body once for each line, and may run it twice for an element.
  bool TransposesInRegisters() const {
    const auto is_updated = [](const Buffer& buffer) {
      return buffer.access == Access::kReadWrite;
    };
    return schedule_.piece && schedule_.kind == Schedule::Kind::kMap && nest_.packed.size() == 1 &&
           schedule_.pack_order.back() != schedule_.axis() && nest_.sweeps.size() == 1 &&
           nest_.sweeps[0].cost <= kShortBody / 2 &&
           llvm::none_of(nest_.kernel->buffers, is_updated);
  }

  void Tile(const Point& start) {
    if (!nest_.packed.empty()) Pack(start);
    switch (schedule_.kind) {
      case Schedule::Kind::kMap:
        for (const ScheduledSweep& sweep : nest_.sweeps) Map(start, sweep);
        return;
      case Schedule::Kind::kAlong:
        StartColumns(start);
        return ScalarLoops(start, rows_, {}, [&](Point& row) { Along(row); });
      case Schedule::Kind::kAcross:
        return ScalarLoops(start, Outer(rows_), {}, [&](Point& tile) { Across(tile); });
      case Schedule::Kind::kDots: break;
    }
  }

  // The row stages, or the column stages, of the sweeps [first, end).
  std::vector<int> StagesOf(int first, int end, std::vector<int> Sweep::* kind) const {
    std::vector<int> stages;
    for (int i = first; i < end; ++i) llvm::append_range(stages, nest_.sweeps[i].*kind);
    return stages;
  }

  void Restore(Point& point, const ScheduledSweep& sweep) const {
    for (int32_t i : sweep.restores) point.Set(i, point.ReadArray(nest_.value_arrays.at(i)));
  }

  // All values come first, since a store may change what a load reads.
  void Stores(Point& point, absl::Span<const int> stores) const {
    point.Compute(StoreInputs(section_, stores));
    EmitStores(point, stores);
  }

  Value* HasColumns(const Point& point) const { return point.Test({section_.columns() - 1}); }

  // Counts the terms of float sums. Null if there are none, or too few to fill a block.
  llvm::AllocaInst* BlockCounter(absl::Span<const int> stages, int64_t terms) const {
    if (terms <= kBlockTerms || llvm::none_of(stages, [&](int i) { return nest_.IsBlocked(i); })) {
      return nullptr;
    }
    return ir_.Variable(ir_.getInt64(0));
  }

  void AtEndOfBlock(llvm::AllocaInst* counter, absl::FunctionRef<void()> flush) const {
    if (!counter) return;
    Value* count = ir_.CreateAdd(ir_.Get(counter), ir_.getInt64(1));
    ir_.CreateStore(count, counter);
    ir_.If(ir_.CreateIsNull(ir_.CreateAnd(count, kBlockTerms - 1)), flush);
  }

  // Merges what a row stage left for each part of a row, or a column stage for each block of rows.
  Partial MergeParts(const Point& point, int stage) const {
    const Reducer& reducer = reducers_[stage];
    const bool column = section_.stages[stage].kind == Stage::Kind::kColumn;
    const Accumulator total(ir_, reducer.StartTotal(point.lanes().count));
    Value* count = frame_.Field(column ? offsetof(Task, blocks) : offsetof(Task, parts));
    ir_.For(ir_.getInt64(0), count, 1, [&](Value* part) {
      const Partial partial = Read(point, nest_.stage_arrays[stage].partial, part);
      total.Add(reducer, column ? reducer.ToTotal(partial) : partial);
    });
    return total.Get();
  }

  void WritePart(const Point& point, int stage, const Partial& total) const {
    Write(point, nest_.stage_arrays[stage].partial, total, frame_.Field(offsetof(Task, part)));
  }

  // Fills the arrays of the packed values for this tile, as loop_nest.cc shows.
  void Pack(const Point& start) {
    const std::vector<int>& order = schedule_.pack_order;
    const std::vector<int32_t> work = Slice(section_, nest_.packed);
    VectorLoops(start, order, work, [&](Point& point) {
      if (schedule_.kind == Schedule::Kind::kMap) {
        PrefetchRuns(point, work, order);
      } else {
        Prefetch(point, work, order[order.size() - 2], 8);  // A run is one step.
      }
      point.Compute(nest_.packed);
      for (int32_t i : nest_.packed) point.WriteArray(nest_.pack_arrays.at(i), point.Get(i));
    });
    for (int32_t i : nest_.packed) {
      const int from = nest_.pack_arrays.at(i), to = nest_.value_arrays.at(i);
      if (from != to) Transpose(start, from, to);
    }
  }

  // A map is the schedule's loops around one body. `y[i0, i1] = x[i0, i1] + b[i0]` is:
  //
  //   for i0 in tile:
  //     v = b[i0]
  //     for i1 in tile, 32 at a time: y[i0, i1:+32] = x[i0, i1:+32] + v
  //     the same for the rest of i1, with a mask
  void Map(const Point& start, const ScheduledSweep& sweep) {
    const std::vector<int32_t> work = nest_.Work(sweep);
    VectorLoops(start, schedule_.order, work, [&](Point& point) {
      if (!sweep.restores.empty()) {
        PrefetchRuns(point, work, schedule_.order);
      } else {
        Prefetch(point, work, schedule_.axis(), kPrefetchElements);
      }
      Restore(point, sweep);
      Stores(point, sweep.stores);
    });
  }

  // Along rows, accumulators stay in registers. `y[i0, i1] = x[i0, i1] / (row sum of x)` is:
  //
  //   for i0 in tile:
  //     for i1, 32 at a time:
  //       running += x[i0, i1:+32]
  //       after each block of steps: total += f64(fold(running)); running = 0
  //     for i1, 32 at a time: y[i0, i1:+32] = x[i0, i1:+32] / f32(total)
  //
  // If rows are split, a phase runs one sweep over a part of the row and writes total[part][i0].
  // The phases after it start by merging those.
  void Along(Point& row) {
    for (int stage : StagesOf(0, phase_.first_sweep, &Sweep::row_stages)) {
      row.SetResults(stage, reducers_[stage].ToResults(MergeParts(row, stage)));
    }
    for (int i = phase_.first_sweep; i < phase_.end_sweep; ++i) SweepAlong(row, i);
    if (phase_.kind != Phase::Kind::kParts) Stores(row, nest_.row_stores);
  }

  void SweepAlong(Point& row, int number) {
    const ScheduledSweep& sweep = nest_.sweeps[number];
    const std::vector<int>& stages = sweep.row_stages;
    // For each stage: a vector of partial results, and the total of the finished blocks or steps.
    std::map<int, Accumulator> running, totals;
    for (int stage : stages)
      running.try_emplace(stage, ir_, reducers_[stage].Start(schedule_.lanes));
    for (int stage : llvm::concat<const int>(stages, sweep.scans)) {
      totals.try_emplace(stage, ir_, reducers_[stage].StartTotal(1));
    }
    const auto fold = [&](int stage) {
      return reducers_[stage].ToTotal(reducers_[stage].Fold(running.at(stage).Get()));
    };
    const int64_t line = std::max<int64_t>(section_.extents[schedule_.axis()].max(), 1);
    llvm::AllocaInst* counter =
        BlockCounter(stages, section_.columns().max() / std::min<int64_t>(line, schedule_.lanes));
    const std::vector<int32_t> work = nest_.Work(sweep);

    const auto step = [&](Point& point) {
      PrefetchAlong(point, number);
      Restore(point, sweep);
      for (int stage : sweep.scans) ScanAlong(point, stage, totals.at(stage));
      point.Compute(sweep.saves);
      point.Compute(sweep.inputs);
      for (int32_t i : sweep.saves) point.WriteArray(nest_.value_arrays.at(i), point.Get(i));
      for (int stage : stages) {
        const Partial operands = reducers_[stage].ActiveOperands(point, schedule_.lanes);
        running.at(stage).Set(reducers_[stage].Accumulate(running.at(stage).Get(), operands));
      }
      for (int stage : sweep.column_stages) {
        const Reducer& reducer = reducers_[stage];
        const std::vector<int>& partial = nest_.stage_arrays[stage].partial;
        Write(point, partial, reducer.Merge(Read(point, partial, Block()), reducer.Operands(point)),
              Block());
      }
      Stores(point, sweep.stores);
      AtEndOfBlock(counter, [&] {
        for (int stage : stages) {
          if (!nest_.IsBlocked(stage)) continue;
          totals.at(stage).Add(reducers_[stage], fold(stage));
          running.at(stage).Set(reducers_[stage].Start(schedule_.lanes));
        }
      });
    };
    ir_.If(HasColumns(row), [&] { VectorLoops(row, columns_, work, step); });

    for (int stage : stages) {
      const Reducer& reducer = reducers_[stage];
      const Partial total =
          counter ? reducer.Merge(totals.at(stage).Get(), fold(stage)) : fold(stage);
      if (schedule_.split) WritePart(row, stage, total);
      row.SetResults(stage, reducer.ToResults(total));
    }
  }

  void ScanAlong(Point& point, int stage, const Accumulator& carry) const {
    const Reducer& reducer = reducers_[stage];
    const int lanes = point.lanes().count;
    point.Compute(section_.stages[stage].operands);
    const Partial prefix = reducer.Prefix(reducer.ToTotal(reducer.ActiveOperands(point, lanes)));
    point.SetResults(stage, reducer.ToResults(reducer.Merge(carry.Get(), prefix)));
    carry.Add(reducer, {ir_.Extract(prefix[0], lanes - 1, 1)});
  }

  Value* Block() const { return frame_.Field(offsetof(Task, block)); }

  // A column stage shares a sweep along the rows, and a last phase adds up what the tiles left.
  // `z[i1] = column sum of x` is:
  //
  //   phase 0: partial[block][:] = 0; for i0 in tile, i1: partial[block][i1:+32] += x[i0, i1:+32]
  //   phase 1: for i1 in tile: z[i1:+32] = sum over the blocks of f64(partial[block][i1:+32])
  void StartColumns(const Point& start) {
    const std::vector<int> stages =
        StagesOf(phase_.first_sweep, phase_.end_sweep, &Sweep::column_stages);
    if (stages.empty()) return;
    ScalarLoops(start, Outer(columns_), {}, [&](Point& line) {
      PaddedLoop(line, schedule_.axis(), [&](Point& point) {
        for (int stage : stages) {
          Write(point, nest_.stage_arrays[stage].partial, reducers_[stage].Start(1), Block());
        }
      });
    });
  }

  void FinishColumns(const Point& start) {
    VectorLoops(start, columns_, {}, [&](Point& point) {
      for (int stage : StagesOf(0, phase_.end_sweep, &Sweep::column_stages)) {
        point.SetResults(stage, reducers_[stage].ToResults(MergeParts(point, stage)));
      }
      Stores(point, nest_.column_stores);
    });
  }

  // Across rows, the accumulators of a tile are arrays, so that each column is read in one long
  // run. `y[i0] = row sum of x[i1, i0]` is:
  //
  //   for i1:
  //     for i0 in tile, 32 at a time: running[i0:+32] += x[i1, i0:+32]
  //     after each block of columns: total[:] += f64(running[:]); running[:] = 0
  //   for i0 in tile, 32 at a time: y[i0:+32] = f32(total[i0:+32])
  void Across(const Point& tile) {
    const int axis = schedule_.axis();
    for (int stage : StagesOf(0, phase_.first_sweep, &Sweep::row_stages)) {
      PaddedLoop(tile, axis, [&](Point& point) {
        Write(point, nest_.stage_arrays[stage].total, MergeParts(point, stage));
      });
    }
    for (int i = phase_.first_sweep; i < phase_.end_sweep; ++i) SweepAcross(tile, i);
    if (phase_.kind == Phase::Kind::kParts || nest_.row_stores.empty()) return;
    VectorLoop(tile, axis, [&](Point& point) {
      ReadResults(point, phase_.end_sweep);
      Stores(point, nest_.row_stores);
    });
  }

  Partial Total(const Point& point, int stage) const {
    return Read(point, nest_.stage_arrays[stage].total);
  }

  void ReadResults(Point& point, int sweeps) const {
    for (int stage : StagesOf(0, sweeps, &Sweep::row_stages)) {
      point.SetResults(stage, reducers_[stage].ToResults(Total(point, stage)));
    }
  }

  void SweepAcross(const Point& tile, int number) {
    const int axis = schedule_.axis();
    const ScheduledSweep& sweep = nest_.sweeps[number];
    PaddedLoop(tile, axis, [&](Point& point) {
      for (int stage : llvm::concat<const int>(sweep.row_stages, sweep.scans)) {
        const Reducer& reducer = reducers_[stage];
        const StageArrays& arrays = nest_.stage_arrays[stage];
        Write(point, arrays.total, reducer.StartTotal(1));
        if (arrays.running != arrays.total) Write(point, arrays.running, reducer.Start(1));
      }
    });
    const auto flush = [&](Point& point) {
      for (int stage : sweep.row_stages) {
        if (!nest_.IsBlocked(stage)) continue;
        const Reducer& reducer = reducers_[stage];
        const StageArrays& arrays = nest_.stage_arrays[stage];
        const Partial block = reducer.ToTotal(Read(point, arrays.running));
        Write(point, arrays.total, reducer.Merge(Read(point, arrays.total), block));
        Write(point, arrays.running, reducer.Start(1));
      }
    };
    llvm::AllocaInst* counter = BlockCounter(sweep.row_stages, section_.columns().max());
    const std::vector<int32_t> work = nest_.Work(sweep);
    const int64_t ahead =
        1 + kPrefetchElements / std::max<int64_t>(section_.extents[axis].max(), 1);

    const auto step = [&](Point& point) {
      Prefetch(point, work, columns_.back(), ahead);
      Restore(point, sweep);
      for (int stage : sweep.scans) {
        const Reducer& reducer = reducers_[stage];
        const std::vector<int>& arrays = nest_.stage_arrays[stage].total;
        point.Compute(section_.stages[stage].operands);
        const Partial total =
            reducer.Merge(Read(point, arrays), reducer.ToTotal(reducer.Operands(point)));
        Write(point, arrays, total);
        point.SetResults(stage, reducer.ToResults(total));
      }
      point.Compute(sweep.inputs);
      for (int stage : sweep.row_stages) {
        const Reducer& reducer = reducers_[stage];
        const std::vector<int>& arrays = nest_.stage_arrays[stage].running;
        Write(point, arrays, reducer.Accumulate(Read(point, arrays), reducer.Operands(point)));
      }
      Stores(point, sweep.stores);
    };
    ir_.If(HasColumns(tile), [&] {
      if (!sweep.restores.empty()) {
        VectorLoop(tile, axis, [&](Point& point) {
          ReadResults(point, number);
          point.Compute(sweep.restores);
          for (int32_t i : sweep.restores) point.WriteArray(nest_.value_arrays.at(i), point.Get(i));
        });
      }
      ScalarLoops(tile, columns_, work, [&](Point& column) {
        VectorLoop(column, axis, step);
        AtEndOfBlock(counter, [&] { PaddedLoop(tile, axis, flush); });
      });
    });
    if (sweep.row_stages.empty()) return;
    PaddedLoop(tile, axis, [&](Point& point) {
      flush(point);
      if (!schedule_.split) return;
      for (int stage : sweep.row_stages) WritePart(point, stage, Total(point, stage));
    });
  }

  Frame& frame_;
  Ir& ir_;
  const LoopNest& nest_;
  const Section& section_;
  const Schedule& schedule_;
  const Phase& phase_;
  const std::vector<int> rows_, columns_;  // The loops over the parallel and the inner axes.
  std::vector<Reducer> reducers_;          // One for each stage.
};

}  // namespace

void EmitPhases(llvm::Module& module, const Target& target, const LoopNest& nest, int routine) {
  Ir ir(module, target);
  for (int i = 0; i < nest.phases.size(); ++i) {
    Frame frame(ir, nest, nest.phases[i], PhaseName(routine, i));
    if (nest.schedule.kind == Schedule::Kind::kDots) {
      nest.schedule.axis() < nest.section->parallel ? EmitDotAcross(frame) : EmitDotRows(frame);
    } else {
      PhaseEmitter(frame, nest.phases[i]).Emit();
    }
    ir.CreateRetVoid();
  }
}

}  // namespace crossfuse::cpu
