#include "machine/causality.h"

#include <algorithm>

namespace crossfuse::cudasim {
namespace {

// An empty clock knows nothing.
void Merge(std::vector<Time>& into, const std::vector<Time>& from) {
  if (into.empty()) into.resize(from.size());
  for (size_t i = 0; i < from.size(); ++i) into[i] = std::max(into[i], from[i]);
}

}  // namespace

Causality::Causality(size_t blocks, size_t warps_per_block, size_t cluster_size)
    : warps_per_block_(warps_per_block),
      cluster_size_(cluster_size),
      width_(warps_per_block * cluster_size),
      warps_(blocks * warps_per_block),
      barriers_(blocks),
      clusters_(blocks / cluster_size) {}

Time Causality::Record(const Warp& warp, const Instruction& instruction, bool in_flight) {
  events_.push_back({warp.block->turn, instruction.line, static_cast<uint16_t>(PlaceOf(warp)),
                     (instruction.ordering & kStrong) != 0, in_flight});
  return now() - 1;
}

bool Causality::Precedes(Time time, int earlier_lane, const Warp& warp, int lane,
                         bool strong) const {
  const MemoryEvent& earlier = events_[time];
  if (earlier.in_flight) return false;
  const WarpClocks& clocks = warps_[warp.resident];
  const bool same_cluster = earlier.cluster == warp.block->turn;
  if (same_cluster) {
    if (clocks.known[earlier.warp] > time) return true;
    if (earlier.warp == PlaceOf(warp)) {
      if (earlier_lane == lane) return true;
      const Mask both = Mask{1} << lane | Mask{1} << earlier_lane;
      for (const auto& [members, met] : clocks.meetings) {
        if ((members & both) == both && met > time) return true;
      }
    }
  }
  const auto published = published_.find(earlier.cluster);
  if (published == published_.end()) return false;
  const Clock& released = published->second[!same_cluster];
  return !released.empty() && released[earlier.warp] > time &&
         clocks.known[strong ? observed() : acquired()] > time;
}

void Causality::StartBlock(const Block& block) {
  for (size_t i = 0; i < warps_per_block_; ++i) {
    WarpClocks& clocks = warps_[block.resident * warps_per_block_ + i];
    clocks.known.assign(width_ + 2, 0);
    for (Clock& clock : clocks.fenced) clock.clear();
    clocks.meetings.clear();
  }
  for (Clock& clock : barriers_[block.resident]) clock.clear();
  ClusterOf(block) = {};
}

void Causality::Contribute(const Warp& warp, Clock& clock) const {
  Merge(clock, warps_[warp.resident].known);
  clock[PlaceOf(warp)] = now();
}

void Causality::MeetInWarp(const Warp& warp, Mask members) {
  WarpClocks& clocks = warps_[warp.resident];
  if ((warp.live & ~members) == 0) {
    clocks.known[PlaceOf(warp)] = now();
    return;
  }
  std::erase_if(clocks.meetings, [&](const auto& met) { return (met.first & ~members) == 0; });
  clocks.meetings.emplace_back(members, now());
}

void Causality::Arrive(const Warp& warp, int barrier) {
  Contribute(warp, barriers_[warp.block->resident][barrier]);
}

void Causality::Leave(const Warp& warp, int barrier, bool whole_block) {
  Clock& known = warps_[warp.resident].known;
  Merge(known, barriers_[warp.block->resident][barrier]);
  // This includes the warps that have exited.
  if (whole_block) {
    std::fill_n(&known[warp.block->rank() * warps_per_block_], warps_per_block_, now());
  }
}

void Causality::ArriveAtCluster(const Warp& warp, bool relaxed) {
  Clock& gathering = ClusterOf(*warp.block).gathering;
  relaxed ? Merge(gathering, warps_[warp.resident].fenced[0]) : Contribute(warp, gathering);
}

void Causality::CompleteCluster(const Block& block) {
  ClusterOf(block).completed = ClusterOf(block).gathering;
}

void Causality::LeaveCluster(const Warp& warp) {
  Merge(warps_[warp.resident].known, ClusterOf(*warp.block).completed);
}

void Causality::Exit(const Warp& warp) {
  if (cluster_size_ > 1) ArriveAtCluster(warp, false);
}

void Causality::Fence(const Warp& warp, bool device_wide) {
  WarpClocks& clocks = warps_[warp.resident];
  clocks.known[acquired()] = clocks.known[observed()];
  for (int scope = 0; scope <= device_wide; ++scope) Contribute(warp, clocks.fenced[scope]);
}

void Causality::StrongRead(const Warp& warp) { warps_[warp.resident].known[observed()] = now(); }

void Causality::StrongWrite(const Warp& warp) {
  const Scopes& fenced = warps_[warp.resident].fenced;
  if (fenced[0].empty()) return;
  Scopes& published = published_[warp.block->turn];
  for (int scope = 0; scope < 2; ++scope) Merge(published[scope], fenced[scope]);
}

}  // namespace crossfuse::cudasim
