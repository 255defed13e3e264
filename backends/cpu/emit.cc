#include "emit.h"

#include <algorithm>

#include "access.h"
#include "loops.h"
#include "reduction.h"

namespace crossfuse::cpu {
namespace {

// Prefetches aim about this many elements ahead.
constexpr int64_t kPrefetchElements = 512;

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

Partial Read(const Point& point, const std::vector<int>& arrays, Value* slab = nullptr) {
  Partial partial;
  for (int array : arrays) partial.push_back(point.ReadArray(array, slab));
  return partial;
}

void Write(const Point& point, const std::vector<int>& arrays, const Partial& partial,
           Value* slab = nullptr) {
  for (size_t i = 0; i < arrays.size(); ++i) point.WriteArray(arrays[i], partial[i], slab);
}

class PhaseEmitter {
 public:
  PhaseEmitter(Frame& frame, const Phase& phase)
      : frame_(frame),
        ir_(frame.ir()),
        plan_(frame.plan()),
        section_(frame.section()),
        schedule_(plan_.schedule),
        phase_(phase),
        rows_(plan_.Loops(section_.parallel_axes())),
        columns_(plan_.Loops(section_.inner_axes())) {}

  void Emit() {
    const Point start(frame_);
    if (phase_.kind == Phase::Kind::kColumnStores) return FinishColumns(start);
    if (!plan_.staged.empty()) StageBox(start);
    switch (schedule_.kind) {
      case Schedule::Kind::kMap:
        for (const Pass& pass : plan_.passes) Map(start, pass);
        return;
      case Schedule::Kind::kAlong:
        StartColumns(start);
        return ScalarLoops(start, rows_, {}, [&](Point& row) { Along(row); });
      case Schedule::Kind::kAcross:
        return ScalarLoops(start, absl::MakeConstSpan(rows_).first(rows_.size() - 1), {},
                           [&](Point& tile) { Across(tile); });
    }
  }

 private:
  // The passes that earlier phases ran are [0, first), and this one runs [first, last).
  int FirstPass() const {
    return phase_.kind == Phase::Kind::kRowStores ? static_cast<int>(plan_.passes.size())
                                                  : phase_.pass;
  }
  int LastPass() const {
    return phase_.kind == Phase::Kind::kPass ? phase_.pass + 1
                                             : static_cast<int>(plan_.passes.size());
  }

  std::vector<int> StagesOf(int first_pass, int last_pass, Stage::Kind kind) const {
    std::vector<int> stages;
    for (int pass = first_pass; pass < last_pass; ++pass) {
      for (int stage : plan_.passes[pass].stages) {
        if (section_.stages[stage].kind == kind) stages.push_back(stage);
      }
    }
    return stages;
  }
  std::vector<int> ScansOf(int pass) const {
    return pass + 1 == plan_.passes.size() ? plan_.scans : std::vector<int>();
  }

  // What a pass computes itself.
  std::vector<int32_t> Work(const Pass& pass) const {
    return Slice(section_, pass.roots,
                 [&](int32_t i) { return llvm::is_contained(pass.restores, i); });
  }

  void Restore(Point& point, const Pass& pass) const {
    for (int32_t i : pass.restores) point.Set(i, point.ReadArray(plan_.value_arrays.at(i)));
  }

  // All values come first, since a store may change what a load reads.
  void Stores(Point& point, absl::Span<const int> stores) const {
    point.Compute(plan_.Inputs(stores));
    EmitStores(point, stores);
  }

  void Prefetch(const Point& point, absl::Span<const int32_t> work, int axis, int64_t distance,
                CacheLevel level = CacheLevel::kFirst) const {
    if (!schedule_.stream) return;
    for (int32_t i : work) {
      const Instr& instr = section_.body[i];
      if (instr.kind == Instr::Kind::kLoad) EmitPrefetch(point, instr, axis, distance, level);
    }
  }

  // Updates in place, such as an optimizer's, are slower with the usual prefetches than with none.
  // They gain from nearer ones that stop at the second level.
  void PrefetchAhead(const Point& point, absl::Span<const int32_t> work) const {
    bool updates = false, writes = false;
    for (const Store& store : section_.stores) {
      if (store.scope != Store::Scope::kElement) continue;
      (plan_.kernel->buffers[store.buffer].access == Access::kReadWrite ? updates : writes) = true;
    }
    if (updates && !writes) {
      return Prefetch(point, work, schedule_.axis(), kPrefetchElements / 2, CacheLevel::kSecond);
    }
    Prefetch(point, work, schedule_.axis(), kPrefetchElements);
  }

  // A tile's runs are too short for the processor to find, so each fetches a later one.
  void PrefetchRuns(const Point& point, absl::Span<const int32_t> work,
                    const std::vector<int>& order) const {
    double run = 1;
    for (int axis : llvm::reverse(order)) {
      if (run >= 128) return Prefetch(point, work, axis, 2);
      run *= static_cast<double>(section_.extents[axis].max());
    }
  }

  Value* HasColumns(const Point& point) const { return point.Test({section_.columns() - 1}); }

  // Counts the terms of float sums. Null if there are none, or too few to fill a block.
  llvm::AllocaInst* BlockCounter(absl::Span<const int> stages, int64_t terms) const {
    if (terms <= kBlockTerms || llvm::none_of(stages, [&](int i) { return plan_.IsBlocked(i); })) {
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

  // Merges the partial totals that a stage left for each part of a row.
  Partial MergeParts(const Point& point, int stage) const {
    const Reducer reducer(frame_, stage);
    const Accumulator total(ir_, reducer.ToTotal(reducer.Start(point.lanes().count)));
    ir_.For(ir_.getInt64(0), frame_.Field(offsetof(Task, parts)), 1, [&](Value* part) {
      total.Add(reducer, Read(point, plan_.stage_arrays[stage].partial, part));
    });
    return total.Get();
  }

  void LeavePart(const Point& point, int stage, const Partial& total) const {
    Write(point, plan_.stage_arrays[stage].partial, total, frame_.Field(offsetof(Task, part)));
  }

  void StageBox(const Point& start) {
    const std::vector<int>& order = schedule_.source_order;
    const std::vector<int32_t> work = Slice(section_, plan_.staged, [](int32_t) { return false; });
    VectorLoops(start, order, work, [&](Point& point) {
      if (schedule_.kind == Schedule::Kind::kMap) {
        PrefetchRuns(point, work, order);
      } else {
        Prefetch(point, work, order[order.size() - 2], 8);  // A run is one step.
      }
      point.Compute(plan_.staged);
      for (int32_t i : plan_.staged) point.WriteArray(plan_.source_arrays.at(i), point.Get(i));
    });
    for (int32_t i : plan_.staged) {
      const int from = plan_.source_arrays.at(i), to = plan_.value_arrays.at(i);
      if (from != to) Transpose(start, from, to);
    }
  }

  void Map(const Point& start, const Pass& pass) {
    const std::vector<int32_t> work = Work(pass);
    VectorLoops(start, schedule_.order, work, [&](Point& point) {
      if (!pass.restores.empty()) {
        PrefetchRuns(point, work, schedule_.order);
      } else {
        PrefetchAhead(point, work);
      }
      Restore(point, pass);
      Stores(point, pass.stores);
    });
  }

  void Along(Point& row) {
    for (int stage : StagesOf(0, FirstPass(), Stage::Kind::kRow)) {
      row.SetResults(stage, Reducer(frame_, stage).ToResults(MergeParts(row, stage)));
    }
    for (int pass = FirstPass(); pass < LastPass(); ++pass) PassAlong(row, pass);
    if (phase_.kind != Phase::Kind::kPass) Stores(row, plan_.row_stores);
  }

  // A load is fetched ahead in the pass that first reads it. If the row then stays in the
  // cache, the costliest later pass also has time to fetch the whole of the next row.
  void PrefetchAlong(const Point& point, int number) const {
    if (!schedule_.keep || rows_.empty()) {
      return PrefetchAhead(point, Work(plan_.passes[number]));
    }
    std::vector<int32_t> seen;
    for (int first = 0; first <= number; ++first) {
      std::vector<int32_t> fresh = Work(plan_.passes[first]);
      std::erase_if(fresh, [&](int32_t i) {
        return (plan_.dependence[i].axes >> rows_.back() & 1) == 0 || llvm::is_contained(seen, i);
      });
      seen.insert(seen.end(), fresh.begin(), fresh.end());
      const auto costliest =
          std::max_element(plan_.passes.begin() + first + 1, plan_.passes.end(),
                           [](const Pass& a, const Pass& b) { return a.cost < b.cost; });
      if (first == number) {
        Prefetch(point, fresh, schedule_.axis(), kPrefetchElements);
      } else if (costliest - plan_.passes.begin() == number) {
        Prefetch(point, fresh, rows_.back(), 1);
      }
    }
  }

  void PassAlong(Point& row, int number) {
    const Pass& pass = plan_.passes[number];
    const std::vector<int> stages = StagesOf(number, number + 1, Stage::Kind::kRow);
    const std::vector<int> scans = ScansOf(number);
    std::vector<Reducer> reducers;
    std::vector<Accumulator> running, totals, carries;
    for (int stage : stages) {
      const Reducer& reducer = reducers.emplace_back(frame_, stage);
      running.emplace_back(ir_, reducer.Start(schedule_.lanes));
      totals.emplace_back(ir_, reducer.ToTotal(reducer.Start(1)));
    }
    for (int stage : scans) {
      const Reducer reducer(frame_, stage);
      carries.emplace_back(ir_, reducer.ToTotal(reducer.Start(1)));
    }
    const auto flush = [&](size_t i) {
      totals[i].Add(reducers[i], reducers[i].ToTotal(reducers[i].Fold(running[i].Get())));
      running[i].Set(reducers[i].Start(schedule_.lanes));
    };
    const int64_t line = std::max<int64_t>(section_.extents[schedule_.axis()].max(), 1);
    llvm::AllocaInst* counter =
        BlockCounter(stages, section_.columns().max() / std::min<int64_t>(line, schedule_.lanes));
    const std::vector<int32_t> work = Work(pass);

    const auto step = [&](Point& point) {
      PrefetchAlong(point, number);
      Restore(point, pass);
      for (size_t i = 0; i < scans.size(); ++i) ScanAlong(point, scans[i], carries[i]);
      point.Compute(pass.saves);
      point.Compute(pass.roots);
      for (int32_t i : pass.saves) point.WriteArray(plan_.value_arrays.at(i), point.Get(i));
      for (size_t i = 0; i < stages.size(); ++i) {
        const Partial operands = reducers[i].ActiveOperands(point, schedule_.lanes);
        running[i].Set(reducers[i].Accumulate(running[i].Get(), operands));
      }
      for (int stage : StagesOf(number, number + 1, Stage::Kind::kColumn)) {
        const Reducer reducer(frame_, stage);
        const std::vector<int>& partial = plan_.stage_arrays[stage].partial;
        Write(point, partial, reducer.Merge(Read(point, partial, Block()), reducer.Operands(point)),
              Block());
      }
      Stores(point, pass.stores);
      AtEndOfBlock(counter, [&] {
        for (size_t i = 0; i < stages.size(); ++i) {
          if (plan_.IsBlocked(stages[i])) flush(i);
        }
      });
    };
    ir_.If(HasColumns(row), [&] { VectorLoops(row, columns_, work, step); });

    for (size_t i = 0; i < stages.size(); ++i) {
      if (counter) {
        flush(i);
      } else {
        totals[i].Set(reducers[i].ToTotal(reducers[i].Fold(running[i].Get())));
      }
      if (schedule_.split) LeavePart(row, stages[i], totals[i].Get());
      row.SetResults(stages[i], reducers[i].ToResults(totals[i].Get()));
    }
  }

  void ScanAlong(Point& point, int stage, const Accumulator& carry) const {
    const Reducer reducer(frame_, stage);
    const int lanes = point.lanes().count;
    point.Compute(section_.stages[stage].operands);
    const Partial prefix = reducer.Prefix(reducer.ToTotal(reducer.ActiveOperands(point, lanes)));
    point.SetResults(stage, reducer.ToResults(reducer.Merge(carry.Get(), prefix)));
    carry.Add(reducer, {ir_.Extract(prefix[0], lanes - 1, 1)});
  }

  Value* Block() const { return frame_.Field(offsetof(Task, block)); }

  void StartColumns(const Point& start) {
    const std::vector<int> stages = StagesOf(FirstPass(), LastPass(), Stage::Kind::kColumn);
    if (stages.empty()) return;
    ScalarLoops(start, absl::MakeConstSpan(columns_).first(columns_.size() - 1), {},
                [&](Point& line) {
                  PaddedLoop(line, schedule_.axis(), [&](Point& point) {
                    for (int stage : stages) {
                      Write(point, plan_.stage_arrays[stage].partial,
                            Reducer(frame_, stage).Start(1), Block());
                    }
                  });
                });
  }

  void FinishColumns(const Point& start) {
    const int passes = static_cast<int>(plan_.passes.size());
    VectorLoops(start, columns_, {}, [&](Point& point) {
      for (int stage : StagesOf(0, passes, Stage::Kind::kColumn)) {
        const Reducer reducer(frame_, stage);
        const Accumulator total(ir_, reducer.ToTotal(reducer.Start(point.lanes().count)));
        ir_.For(ir_.getInt64(0), frame_.Field(offsetof(Task, blocks)), 1, [&](Value* block) {
          total.Add(reducer,
                    reducer.ToTotal(Read(point, plan_.stage_arrays[stage].partial, block)));
        });
        point.SetResults(stage, reducer.ToResults(total.Get()));
      }
      Stores(point, plan_.column_stores);
    });
  }

  void Across(const Point& tile) {
    const int axis = schedule_.axis();
    for (int stage : StagesOf(0, FirstPass(), Stage::Kind::kRow)) {
      PaddedLoop(tile, axis, [&](Point& point) {
        Write(point, plan_.stage_arrays[stage].total, MergeParts(point, stage));
      });
    }
    for (int pass = FirstPass(); pass < LastPass(); ++pass) PassAcross(tile, pass);
    if (phase_.kind == Phase::Kind::kPass || plan_.row_stores.empty()) return;
    VectorLoop(tile, axis, [&](Point& point) {
      ReadResults(point, LastPass());
      Stores(point, plan_.row_stores);
    });
  }

  void ReadResults(Point& point, int passes) const {
    for (int stage : StagesOf(0, passes, Stage::Kind::kRow)) {
      point.SetResults(
          stage, Reducer(frame_, stage).ToResults(Read(point, plan_.stage_arrays[stage].total)));
    }
  }

  // The accumulators of a tile of rows are arrays, so that each column is read in one long run.
  void PassAcross(const Point& tile, int number) {
    const int axis = schedule_.axis();
    const Pass& pass = plan_.passes[number];
    const std::vector<int> scans = ScansOf(number);
    PaddedLoop(tile, axis, [&](Point& point) {
      for (int stage : llvm::concat<const int>(pass.stages, scans)) {
        const Reducer reducer(frame_, stage);
        const StageArrays& arrays = plan_.stage_arrays[stage];
        Write(point, arrays.total, reducer.ToTotal(reducer.Start(1)));
        if (arrays.running != arrays.total) Write(point, arrays.running, reducer.Start(1));
      }
    });
    const auto flush = [&](Point& point) {
      for (int stage : pass.stages) {
        if (!plan_.IsBlocked(stage)) continue;
        const Reducer reducer(frame_, stage);
        const StageArrays& arrays = plan_.stage_arrays[stage];
        Write(
            point, arrays.total,
            reducer.Merge(Read(point, arrays.total), reducer.ToTotal(Read(point, arrays.running))));
        Write(point, arrays.running, reducer.Start(1));
      }
    };
    llvm::AllocaInst* counter = BlockCounter(pass.stages, section_.columns().max());
    const std::vector<int32_t> work = Work(pass);
    const int64_t ahead =
        1 + kPrefetchElements / std::max<int64_t>(section_.extents[axis].max(), 1);

    const auto step = [&](Point& point) {
      Prefetch(point, work, columns_.back(), ahead);
      Restore(point, pass);
      for (int stage : scans) {
        const Reducer reducer(frame_, stage);
        const std::vector<int>& arrays = plan_.stage_arrays[stage].total;
        point.Compute(section_.stages[stage].operands);
        const Partial total =
            reducer.Merge(Read(point, arrays), reducer.ToTotal(reducer.Operands(point)));
        Write(point, arrays, total);
        point.SetResults(stage, reducer.ToResults(total));
      }
      point.Compute(pass.roots);
      for (int stage : pass.stages) {
        const Reducer reducer(frame_, stage);
        const std::vector<int>& arrays = plan_.stage_arrays[stage].running;
        Write(point, arrays, reducer.Accumulate(Read(point, arrays), reducer.Operands(point)));
      }
      Stores(point, pass.stores);
    };
    ir_.If(HasColumns(tile), [&] {
      if (!pass.restores.empty()) {
        VectorLoop(tile, axis, [&](Point& point) {
          ReadResults(point, number);
          point.Compute(pass.restores);
          for (int32_t i : pass.restores) point.WriteArray(plan_.value_arrays.at(i), point.Get(i));
        });
      }
      ScalarLoops(tile, columns_, work, [&](Point& column) {
        VectorLoop(column, axis, step);
        AtEndOfBlock(counter, [&] { PaddedLoop(tile, axis, flush); });
      });
    });
    if (pass.stages.empty()) return;
    PaddedLoop(tile, axis, [&](Point& point) {
      flush(point);
      if (!schedule_.split) return;
      for (int stage : pass.stages)
        LeavePart(point, stage, Read(point, plan_.stage_arrays[stage].total));
    });
  }

  Frame& frame_;
  Ir& ir_;
  const Plan& plan_;
  const Section& section_;
  const Schedule& schedule_;
  const Phase& phase_;
  const std::vector<int> rows_, columns_;  // The loops over the parallel and the inner axes.
};

}  // namespace

void EmitSection(llvm::Module& module, const Target& target, const Plan& plan, int section) {
  Ir ir(module, target);
  for (int i = 0; i < plan.phases.size(); ++i) {
    Frame frame(ir, plan, plan.phases[i], PhaseName(section, i));
    PhaseEmitter(frame, plan.phases[i]).Emit();
    frame.Return();
  }
}

}  // namespace crossfuse::cpu
