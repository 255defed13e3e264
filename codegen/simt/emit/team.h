// Combining values across the threads that share a row: by shuffles within a subgroup, and through
// shared memory between subgroups. The order is fixed, so results repeat bit for bit.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "simt/emit/body.h"

namespace crossfuse::simt {

// By stage, a thread's state for each lane of the kept axes.
using States = std::map<int, std::vector<State>>;

// A block divided into equal teams, or a cluster of blocks that is one team. Every thread of the
// block must reach Reduce and Scan.
class Team {
 public:
  // A team's members are neighbours if `adjacent`. Otherwise neighbours belong to different teams.
  Team(BodyEmitter& body, int size, bool adjacent)
      : body_(body), code_(body.code), size_(size), adjacent_(adjacent) {}

  int size() const { return size_; }
  int teams_in_block() const { return std::max(code_.threads / size_, 1); }
  int cluster() const { return std::max(size_ / code_.threads, 1); }
  // The teams made of the threads that have the same number within these.
  Team Crosswise() const { return Team(body_, teams_in_block(), !adjacent_); }

  // The thread's number within its team, and its team's within the block.
  Value Member() const;
  Value Number() const { return Crosswise().Member(); }
  // The condition that holds for one member of each team.
  Value IsLeader() const { return size_ == 1 ? true : code_.Let(Member() == 0); }

  // Leaves every member with the whole team's states.
  void Reduce(States& states) const;

  struct Prefix {
    State before;  // Of the members before this one.
    State total;
  };
  // For a team within one block that is adjacent, or has one member.
  Prefix Scan(const Accumulator& accumulator, const State& state) const;

 private:
  struct Share {
    Accumulator accumulator;
    State& state;
  };

  int stride() const { return adjacent_ ? 1 : teams_in_block(); }
  State Shuffle(const Accumulator& accumulator, State state, Intrinsic shuffle,
                const Value& argument) const;
  void ClaimScratch() const;
  void Reduce(const std::vector<Share>& shares) const;
  void ReduceAcrossCluster(const std::vector<Share>& shares) const;
  void ReduceAcrossSubgroups(const std::vector<Share>& shares) const;

  BodyEmitter& body_;
  Part& code_;
  int size_;
  bool adjacent_;
  int subgroup_width_ = code_.resources.device.subgroup_width;
};

}  // namespace crossfuse::simt
