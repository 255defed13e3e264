// What a schedule implies for a section: its sweeps, its temporary arrays and its phases. Both the
// code and the launch table are made from this.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/internal/sweeps.h"
#include "schedule/schedule.h"

namespace crossfuse::cpu {

// A temporary with an element for each position along some axes. The last axis is padded to whole
// steps, so that it is accessed without masks, and holds each step in the order of its lanes.
struct Array {
  enum class Kind : uint8_t {
    kTile,      // Covers one tile, in the thread's scratch memory.
    kPerPart,   // Covers all rows once for each part of a split row, in the workspace.
    kPerBlock,  // Covers all columns once for each block of rows, in the workspace.
  };

  Kind kind = Kind::kTile;
  DType dtype = DType::kF32;
  std::vector<int> axes;

  bool is_local() const { return kind == Kind::kTile; }
};

// Arrays are named by their position in LoopNest::arrays. A stage has one for each of its results.
struct StageArrays {
  std::vector<int> running;  // Across rows: the accumulators.
  std::vector<int> total;    // Across rows: the sum of the finished blocks.
  std::vector<int> partial;  // What a part or a block leaves for a later phase.
};

struct ScheduledSweep : Sweep {
  std::vector<int32_t> inputs;  // The values that its stages and stores read.
  std::vector<int32_t> saves;   // Values that it leaves in arrays for later sweeps.
  // Values that it takes from arrays: the packed ones, those saved earlier, and across rows those
  // that are the same for a whole row.
  std::vector<int32_t> restores;
  int cost = 0;
};

// A function that is run over the tiles of a grid. Phases run one after another.
struct Phase {
  enum class Kind : uint8_t {
    kRows,     // Runs its sweeps over whole rows, and then the row stores.
    kParts,    // Runs one sweep over parts of split rows.
    kColumns,  // Adds up the blocks of rows, and runs the column stores.
  };

  Kind kind = Kind::kRows;
  int first_sweep = 0, end_sweep = 0;
  uint64_t axes = 0;   // Those of the grid.
  uint64_t whole = 0;  // Those that every tile spans.
};

struct LoopNest {
  const Kernel* kernel = nullptr;
  const Section* section = nullptr;
  Schedule schedule;
  std::vector<Dependence> dependence;

  std::vector<ScheduledSweep> sweeps;
  std::vector<int> row_stores, column_stores;
  std::vector<int32_t> packed;  // Computed for a whole tile, in the pack order, before any sweep.
  std::vector<Phase> phases;

  std::vector<Array> arrays;
  std::vector<StageArrays> stage_arrays;
  absl::flat_hash_map<int32_t, int> value_arrays;  // For each value that a sweep restores.
  absl::flat_hash_map<int32_t, int> pack_arrays;   // A packed value, before it is transposed.

  // The schedule's loops over some of the axes.
  std::vector<int> Loops(uint64_t axes) const;
  // The instructions that a sweep computes itself.
  std::vector<int32_t> Work(const ScheduledSweep& sweep) const;
  DType OperandType(int stage) const;
  // Float sums are gathered in blocks, whose totals are added in f64.
  bool IsBlocked(int stage) const;
  // The types of a stage's results while they are partial.
  std::vector<DType> TotalTypes(int stage) const;
};

// The section is normalized, and it and the kernel must outlive the result.
LoopNest MakeLoopNest(const Kernel& kernel, const Section& section, Schedule schedule);

// A rough count of the vector instructions behind an instruction's own result.
int Cost(const Instr& instr);

std::string PhaseName(int routine, int phase);

}  // namespace crossfuse::cpu
