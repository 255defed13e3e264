// Writes the code in which teams of threads sweep along rows, and the way of a reduction's states
// from those threads to its results.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "simt/emit/team.h"

namespace crossfuse::simt {

// Partial results in the workspace: `count` for each position along `axes`.
struct Partials {
  uint64_t axes = 0;
  Expr count;
  std::map<int, State> arrays;  // By stage, an array for each field.
};

// There is a row for each position along `kept_axes`, and it runs along the other axes. For column
// stages, the section's columns are the rows.
class SweepEmitter {
 public:
  SweepEmitter(BodyEmitter& body, uint64_t kept_axes, const SweepSchedule& schedule);

  // Each of these writes a whole part. In the first, a team loops over its row for each sweep.
  void EmitWholeRows();
  // One sweep, with a team for each chunk of a row. Its reductions are added to `partials`.
  void EmitChunks(const Sweep& sweep, Partials& partials);
  // Combines the partials of `stages`, and then does `stores`.
  static void EmitFinish(BodyEmitter& body, const Partials& partials,
                         const std::vector<int>& stages, const std::vector<int>& stores);

 protected:
  // A team takes a step's worth of vectors at `begin`, and again after each `stride`.
  struct Range {
    Value begin, end;
    Expr stride;
  };

  // For a team that has one position of each row.
  SweepEmitter(BodyEmitter& body, uint64_t kept_axes, Team team);

  int step() const { return team_.size() * schedule_.unroll; }
  Place LocateRow(const Value& row_block, bool may_be_past_end);
  void EnterRow(const Value& row_block);
  Position VectorAt(const Value& vector, Value valid);
  // The thread's element among those before and after a peeled row's whole vectors.
  Position RaggedEnd();
  // Asks the cache for those of `instrs` that load a row's own data.
  void Prefetch(const std::vector<int32_t>& instrs, const Place& row,
                const std::vector<Position>& vectors);

  // Starts the sweep's scans, and computes what is the same all along the row.
  void BeginSweep(const Sweep& sweep, const Partials* totals = nullptr, const Value& chunk = {});
  // Does the sweep's work at these positions, and gives the thread's states. `before_stores` is
  // called with the number of each.
  States Run(
      const Sweep& sweep, const std::vector<Position>& vectors,
      absl::FunctionRef<void(int)> before_stores = [](int) {});
  // The same in a loop, and at the row's ragged ends where `does_ends` holds. It gives the team's.
  States RunLoop(const Sweep& sweep, Range range, const Value& does_ends);
  void RunScan(int stage, const Position& position);
  // Makes finished stages' results known to the code that follows, and to later device kernels.
  void Publish(const States& states);
  void StoreOncePerRow(const std::vector<int>& stores);

  // States in variables.
  States Declare(const std::vector<int>& stages, int lanes);
  void Update(const States& variables, const States& states);
  States Read(States variables);

  void AllocatePartials(int stage, Partials& partials);
  Value PartialArray(const Partials& partials, int stage, int field, const Value& number);
  // Stores a state for each lane of the position, as its partial number `number`.
  void WritePartial(const Partials& partials, int stage, const Value& number,
                    const Position& position, const Value& condition,
                    absl::Span<const State> states);
  // Gives every member of the team the merger of its row's first `count` partials.
  States MergePartials(const Partials& partials, const std::vector<int>& stages,
                       const Value& count);

  BodyEmitter& body_;
  Part& code_ = body_.code;
  const SectionFacts& facts_ = body_.facts;
  const Layout& layout_ = body_.layout;
  uint64_t kept_axes_, swept_axes_ = facts_.all_axes() & ~kept_axes_;
  bool along_ = swept_axes_ & AxisBit(layout_.axis);  // Whether vectors lie along the rows.
  SweepSchedule schedule_;
  Team team_;
  Expr row_vectors_, row_blocks_, swept_vectors_;

  Position row_;
  Value head_, whole_vectors_;  // Of a peeled row.
  States scan_carries_;
};

}  // namespace crossfuse::simt
