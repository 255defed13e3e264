// Combining values across the threads that share a row: by shuffles within a subgroup, and through
// shared memory between subgroups. The order is fixed, so results repeat bit for bit.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "simt/accumulator.h"
#include "simt/code.h"

namespace crossfuse::simt {

// One thread's share of a reduction.
struct Partial {
  Accumulator accumulator;
  State state;
};

// A block divided into equal teams, or a cluster of blocks that is one team. Every thread of the
// block must reach Reduce and Scan.
class Team {
 public:
  // A team's members are neighbours if `adjacent`. Otherwise neighbours belong to different teams.
  Team(int block_threads, int subgroup_width, int size, bool adjacent);

  int size() const { return size_; }
  int teams_in_block() const { return std::max(block_threads_ / size_, 1); }
  int cluster() const { return std::max(size_ / block_threads_, 1); }
  // The teams made of the threads that have the same number within these.
  Team Crosswise() const;

  // The thread's number within its team, and its team's within the block. Both are u32.
  std::string Member(Code& code) const;
  std::string Number(Code& code) const;
  // The condition that holds for one member of each team.
  std::string IsLeader(Code& code) const;

  // Leaves every member with the whole team's states.
  void Reduce(Code& code, std::vector<Partial>& partials) const;

  struct Prefix {
    State before;  // Of the members before this one.
    State total;
  };
  // For a team within one block that is adjacent, or has one member.
  Prefix Scan(Code& code, const Accumulator& accumulator, const State& state) const;

 private:
  int stride() const { return adjacent_ ? 1 : teams_in_block(); }
  void ReduceAcrossCluster(Code& code, std::vector<Partial>& partials) const;
  void ReduceAcrossSubgroups(Code& code, std::vector<Partial>& partials) const;

  int block_threads_;
  int subgroup_width_;
  int size_;
  bool adjacent_;
};

}  // namespace crossfuse::simt
