// Which memory accesses of a launch happen before which. Every access is an event, and an event's
// number is its time. Each warp has a vector clock over the warps of its cluster, which barriers
// merge. Beyond that, an access is ordered only if its thread published it with a fence and an
// atomic, and the later thread then acquired with an atomic and a fence.

#pragma once

#include <unordered_map>
#include <vector>

#include "machine/warp.h"

namespace crossfuse::cudasim {

using Time = uint32_t;

// One warp's execution of one instruction.
struct MemoryEvent {
  uint32_t cluster = 0;  // Counted in the order of running.
  int line = 0;
  uint16_t warp = 0;  // Within the cluster.
  bool strong = false;
  bool in_flight = false;  // A cp.async that has not been waited for.
};

class Causality {
 public:
  Causality(size_t blocks, size_t warps_per_block, size_t cluster_size);

  Time now() const { return static_cast<Time>(events_.size()); }
  const MemoryEvent& event(Time time) const { return events_[time]; }
  Time Record(const Warp& warp, const Instruction& instruction, bool in_flight);

  // Whether a lane's part of an earlier event comes before what this thread does now. A strong
  // access goes past the caches, so it needs no fence in order to acquire.
  bool Precedes(Time time, int earlier_lane, const Warp& warp, int lane, bool strong) const;

  void StartBlock(const Block& block);
  void MeetInWarp(const Warp& warp, Mask members);
  void Arrive(const Warp& warp, int barrier);
  void Leave(const Warp& warp, int barrier, bool whole_block);
  // A relaxed arrival passes on only what the warp has fenced.
  void ArriveAtCluster(const Warp& warp, bool relaxed);
  void CompleteCluster(const Block& block);
  void LeaveCluster(const Warp& warp);
  void Exit(const Warp& warp);

  void Fence(const Warp& warp, bool device_wide);
  void StrongRead(const Warp& warp);
  void StrongWrite(const Warp& warp);

 private:
  // Entry w is the time before which warp w's events are known. Two more follow: the time of the
  // last strong read that is known, and of the last one that a fence followed.
  using Clock = std::vector<Time>;
  // For the cluster alone, and for the whole device.
  using Scopes = std::array<Clock, 2>;

  struct WarpClocks {
    Clock known;
    Scopes fenced;
    std::vector<std::pair<Mask, Time>> meetings;  // Of some of its lanes.
  };
  struct ClusterClocks {
    Clock gathering, completed;
  };

  size_t PlaceOf(const Warp& warp) const { return warp.resident % width_; }
  size_t observed() const { return width_; }
  size_t acquired() const { return width_ + 1; }
  ClusterClocks& ClusterOf(const Block& block) { return clusters_[block.resident / cluster_size_]; }
  // Adds all that the warp has done, and knows of, to a clock.
  void Contribute(const Warp& warp, Clock& clock) const;

  const size_t warps_per_block_, cluster_size_, width_;
  std::vector<MemoryEvent> events_{1};  // Time zero stands for no event.
  std::vector<WarpClocks> warps_;
  std::vector<std::array<Clock, kBarriersPerBlock>> barriers_;
  std::vector<ClusterClocks> clusters_;
  std::unordered_map<uint32_t, Scopes> published_;  // By cluster.
};

}  // namespace crossfuse::cudasim
