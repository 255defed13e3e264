// What a schedule implies for a section: its passes, its temporary arrays and its phases. The
// emitter and the launcher both work from this.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/device_api/analysis.h"
#include "schedule.h"

namespace crossfuse::cpu {

// A temporary with an element for each position along some axes. The last axis is padded to whole
// steps, so that it is accessed without masks, and holds each step in the order of its lanes.
struct Array {
  enum class Kind : uint8_t {
    kTask,      // Covers one task's box, in the thread's scratch memory.
    kStaged,    // The same, with odd pitches so that strided access spreads over cache sets.
    kPerPart,   // Covers all rows once for each part of a split row, in the workspace.
    kPerBlock,  // Covers all columns once for each block of rows, in the workspace.
  };

  Kind kind = Kind::kTask;
  DType dtype = DType::kF32;
  std::vector<int> axes;

  bool is_local() const { return kind == Kind::kTask || kind == Kind::kStaged; }
};

// Arrays are named by their position in Plan::arrays. A stage has one for each of its results.
struct StageArrays {
  std::vector<int> running;  // Across rows: the accumulators.
  std::vector<int> total;    // Across rows: the sum of the finished blocks.
  std::vector<int> partial;
};

// One sweep over a row's elements.
struct Pass {
  std::vector<int> stages;  // Row and column stages. Scans run where they are read.
  std::vector<int> stores;
  std::vector<int32_t> roots;  // Every instruction that the pass must have.
  std::vector<int32_t> saves;  // Values that it leaves in arrays for later passes.
  // Values that it takes from arrays: the staged ones, those saved earlier, and across rows those
  // that are the same for a whole row.
  std::vector<int32_t> restores;
  int cost = 0;
};

// A function that is run over the boxes of a grid. Phases run one after another.
struct Phase {
  enum class Kind : uint8_t {
    kWhole,         // Every pass and the row stores.
    kPass,          // One pass over parts of split rows.
    kRowStores,     // Ends split rows.
    kColumnStores,  // Adds up the blocks of rows.
  };

  Kind kind = Kind::kWhole;
  int pass = 0;
  uint64_t axes = 0;   // Those of the grid.
  uint64_t whole = 0;  // Those among them that every box spans.
};

struct Plan {
  const Kernel* kernel = nullptr;
  const Section* section = nullptr;
  Schedule schedule;
  std::vector<Dependence> dependence;

  std::vector<Pass> passes;
  std::vector<int> row_stores, column_stores;
  std::vector<int> scans;       // They belong to the last pass.
  std::vector<int32_t> staged;  // Computed for a whole box, in the source order, before any pass.
  std::vector<Phase> phases;

  std::vector<Array> arrays;
  std::vector<StageArrays> stage_arrays;
  absl::flat_hash_map<int32_t, int> value_arrays;   // For each value that a pass restores.
  absl::flat_hash_map<int32_t, int> source_arrays;  // A staged value, before it is transposed.

  // The schedule's loops over some of the axes.
  std::vector<int> Loops(uint64_t axes) const;
  // The instructions that these stores read.
  std::vector<int32_t> Inputs(absl::Span<const int> stores) const;
  DType OperandType(int stage) const;
  // Float sums are gathered in blocks, whose totals are added in f64.
  bool IsBlocked(int stage) const;
  // The types of a stage's results while they are partial.
  std::vector<DType> TotalTypes(int stage) const;
};

// The kernel is normalized, and must outlive the plan.
Plan MakePlan(const Kernel& kernel, const Section& section, Schedule schedule);

// A rough count of the vector instructions behind an instruction's own result.
int Cost(const Instr& instr);

// The most terms that one accumulator adds up before its block ends.
inline constexpr int64_t kBlockTerms = 64;

inline constexpr int64_t kNoCheck = INT64_MAX;

// What a phase's function receives. The emitter relies on every field having 8 bytes.
struct Task {
  const void* buffers;  // xf_pointer entries.
  const uint64_t* scalars;
  const int64_t* symbols;
  const int64_t* array_offsets;  // In bytes, from `workspace` or `scratch`.
  char* workspace;
  char* scratch;
  int64_t part, parts;    // This box's number among those along the inner axes.
  int64_t block, blocks;  // The same along the parallel axes.
  int64_t begin[kMaxAxes + 1];
  int64_t end[kMaxAxes + 1];
  // Out: the lowest of the section's checks that has failed, with its first bad value and its size.
  int64_t failed = kNoCheck;
  int64_t value, size;
};
using PhaseFunction = void (*)(Task*);

std::string PhaseName(int section, int phase);

}  // namespace crossfuse::cpu
