// Collects the parts of one section, and writes those that several kinds of schedule have.
#pragma once

#include <deque>
#include <vector>

#include "simt/emit/sweep.h"

namespace crossfuse::simt {

class SectionEmitter {
 public:
  SectionEmitter(Resources& resources, const SectionFacts& facts, const Layout& layout,
                 std::deque<Part>& parts)
      : facts(facts), resources_(resources), layout_(layout), parts_(parts) {}

  const SectionFacts& facts;

  // Calls the schedule's Emit, and then applies the stores that had to be deferred.
  void Emit(const SectionSchedule& schedule);

  // A part with the layout's threads, unless others are given. `write` sets its blocks.
  void AddPart(absl::FunctionRef<void(BodyEmitter&)> write, int threads = 0);
  // Parts that are added from now on wait for those before.
  void NextStep() { ++step_; }
  // Has the results of row stages kept in the workspace, for later steps.
  void SaveResults();

  // The stores of one scope, if there are any, with consecutive threads on consecutive vectors.
  void AddMap(Store::Scope scope, const Map& map = {});
  // A part with a team for each whole row, and then the columns.
  void AddRows(const Rows& schedule, absl::FunctionRef<void(BodyEmitter&)> write);
  // The column stages in a sweep of their own, and the column stores.
  void AddColumns(const SweepSchedule& schedule);
  // As SweepEmitter::EmitFinish, in the next step.
  void AddFinish(const Partials& partials, const std::vector<int>& stages,
                 const std::vector<int>& stores);

 private:
  Resources& resources_;
  const Layout& layout_;
  std::deque<Part>& parts_;
  SectionArrays arrays_;
  int step_ = 0;
};

}  // namespace crossfuse::simt
