// Writes the device code in which teams of threads sweep along rows.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "simt/body_emitter.h"
#include "simt/schedule.h"
#include "simt/stage_states.h"
#include "simt/team.h"

namespace crossfuse::simt {

// A sweep has a row for each position along `kept_axes`, and runs along the rest. For column stages
// the section's columns are its rows. Each method writes a whole part and returns its block count.
class SweepEmitter {
 public:
  SweepEmitter(BodyEmitter& body, uint64_t kept_axes, const Sweep& sweep);

  // Every pass and the row stores, with one team for each row. Fused column stages leave
  // `column_partials`.
  Expr EmitWholeRows(const std::vector<Pass>& passes, Partials& column_partials);
  // One pass, with one team for each chunk of a row. Its reductions are added to `partials`.
  Expr EmitChunks(const Pass& pass, Partials& partials);

  int cluster() const { return team_.cluster(); }
  const Expr& dynamic_shared_bytes() const { return dynamic_shared_bytes_; }

 private:
  // A team takes a step's worth of vectors at `begin`, and again after each `stride`.
  struct Range {
    std::string begin, end;
    Expr stride;
  };

  int step() const { return team_.size() * unroll_; }
  Accumulator AccumulatorOf(int stage) const;
  Coordinates LocateRow(const std::string& row_block, bool may_be_past_end);
  void EnterRows(const std::string& row_block);
  Position Slot(const std::string& vector, std::string valid);
  Coordinates RaggedEnd();
  void PlaceRegisterSlots();
  void WarmCache(const std::vector<int32_t>& instrs, const Coordinates& row,
                 const std::vector<Coordinates>& places);
  void StartLoads(const std::vector<Pass>& passes, const std::string& row_block,
                  const Expr& blocks);
  void AllocateSharedRows(const std::vector<Pass>& passes);

  // Runs the pass over those vectors of the row, and over its ragged ends where `does_ends` holds.
  // Every member of the team gets the reductions' states.
  States RunPass(const Pass& pass, Range range, const std::string& does_ends);
  void RunLoop(const Pass& pass, const Range& range, const States& variables);
  States RunSlots(const Pass& pass, const std::vector<Position>& slots);
  void RunScan(int stage, const Position& slot);
  void AccumulateColumns(int stage, int slot_number, const Position& slot);
  void Update(const States& variables, const States& states);
  void StartScans(const Pass& pass, const Partials* totals, const std::string& chunk);
  void LeaveColumnPartials(Partials& partials);

  BodyEmitter& body_;
  SectionContext& context_;
  const SectionSchedule& schedule_;
  Code& code_;
  IndexEmitter& index_;
  uint64_t kept_axes_, swept_axes_;
  bool along_;  // Whether vectors lie along the rows, or else across them.
  int unroll_;
  Team team_;
  Expr row_vectors_, row_blocks_, swept_vectors_;

  Position row_;
  std::string head_, whole_vectors_;         // Of a peeled row.
  std::vector<Coordinates> register_slots_;  // The places that a thread holds in registers.
  States scan_carries_;
  States column_variables_;  // One for each lane of each register slot.
  std::map<int32_t, std::string> shared_rows_;
  Expr dynamic_shared_bytes_;
};

}  // namespace crossfuse::simt
