#include "machine/races.h"

#include <algorithm>

namespace crossfuse::cudasim {
namespace {

// These bound the memory that the history takes, to 256 MB each.
constexpr Time kMaxEvents = 1 << 24;
constexpr uint64_t kMaxGlobalStamps = 1 << 26;

Time TimeOf(uint32_t stamp) { return stamp / kLanes; }
int LaneOf(uint32_t stamp) { return static_cast<int>(stamp % kLanes); }

// Threads may store the value that another has stored, as when all of them set one flag.
bool StoresTheSame(const Access& access, int lane, uint32_t begin, uint32_t size, int rival_lane) {
  if (access.instruction.role != Role::kStore) return false;
  for (uint32_t i = begin; i < begin + size; ++i) {
    const char there = rival_lane < 0 ? access.host[lane][i] : access.StoredByte(rival_lane, i);
    if (access.StoredByte(lane, i) != there) return false;
  }
  return true;
}

}  // namespace

RaceDetector::RaceDetector(const Launch& launch, size_t blocks, std::span<const char> shared)
    : kernel_(*launch.kernel),
      warps_per_block_(launch.warps_per_block()),
      causality_(blocks, warps_per_block_, Volume(launch.cluster)),
      shared_(shared.data()),
      shared_stride_(shared.size() / blocks),
      shared_cells_(shared.size() / kernel_.smallest_shared_store) {}

void RaceDetector::StartBlock(const Block& block) {
  causality_.StartBlock(block);
  const size_t cells = shared_stride_ / kernel_.smallest_shared_store;
  std::fill_n(shared_cells_.data() + block.resident * cells, cells, ShadowCell{});
}

bool RaceDetector::IsFull() const { return causality_.now() >= kMaxEvents; }

template <typename Check>
void RaceDetector::Ordered(const Access& access, bool record, Check check) {
  const int ordering = access.instruction.ordering;
  const bool device_wide = !(ordering & kNarrowScope);
  if (ordering & kRelease) causality_.Fence(access.warp, device_wide);
  if (record) check(causality_.Record(access.warp, access.instruction, ordering & kAsynchronous));
  if (!(ordering & kStrong)) return;
  if (access.kind != AccessKind::kRead) causality_.StrongWrite(access.warp);
  if (access.kind != AccessKind::kWrite) causality_.StrongRead(access.warp);
  if (ordering & kAcquire) causality_.Fence(access.warp, false);
}

bool RaceDetector::Conflicts(Stamp earlier, const Access& access, int lane) const {
  if (earlier == 0) return false;
  const bool strong = access.instruction.ordering & kStrong;
  const MemoryEvent& event = causality_.event(TimeOf(earlier));
  if (strong && event.strong) return false;
  return !causality_.Precedes(TimeOf(earlier), LaneOf(earlier), access.warp, lane, strong);
}

void RaceDetector::NoteRead(ShadowCell& cell, Stamp stamp, const Access& access, int lane) const {
  const auto thread = [&](Stamp s) {
    const MemoryEvent& event = causality_.event(TimeOf(s));
    return uint64_t{event.cluster} << 32 | event.warp / warps_per_block_ << 16 |
           event.warp % warps_per_block_ * kLanes | LaneOf(s);
  };
  const auto distance = [&](Stamp s) { return std::bit_width(thread(s) ^ thread(stamp)); };
  if (cell.read != 0 &&
      (cell.other_read == 0 ||
       (TimeOf(cell.read) != TimeOf(stamp) && Conflicts(cell.read, access, lane) &&
        distance(cell.read) >= distance(cell.other_read)) ||
       !Conflicts(cell.other_read, access, lane))) {
    cell.other_read = cell.read;
  }
  cell.read = stamp;
}

void RaceDetector::Report(Stamp earlier, const char* kind, const Access& access, int lane) const {
  const MemoryEvent& event = causality_.event(TimeOf(earlier));
  const size_t rank = event.warp / warps_per_block_;
  const std::string whose = event.cluster != access.warp.block->turn ? " of another block"
                            : rank != access.warp.block->rank()
                                ? StrFormat(" of block %zu of the cluster", rank)
                                : "";
  access.Reject(lane, CUDA_ERROR_LAUNCH_FAILED, "racing",
                StrFormat("%s the %s by thread %zu%s at %s",
                          event.in_flight ? "nothing waited for" : "nothing orders it after", kind,
                          event.warp % warps_per_block_ * kLanes + LaneOf(earlier), whose,
                          QuoteLine(kernel_.ptx, event.line)));
}

void RaceDetector::CheckShared(const Access& access, Mask lanes) {
  if (IsFull()) return;
  const uint32_t grain = kernel_.smallest_shared_store;
  const int shift = std::countr_zero(grain);
  Ordered(access, true, [&](Time time) {
    ForEachLane(lanes, [&](int lane) {
      const Stamp stamp = time * kLanes + lane;
      ShadowCell* cell = &shared_cells_[(access.host[lane] - shared_) >> shift];
      Stamp cleared = 0;  // Neighbouring cells mostly have one writer.
      for (uint32_t at = 0; at < access.bytes; at += grain, ++cell) {
        if (cell->write == 0 && access.kind != AccessKind::kWrite) {
          access.Reject(lane, CUDA_ERROR_LAUNCH_FAILED, "uninitialized", "nothing has written it");
        }
        if (cell->write != cleared && Conflicts(cell->write, access, lane)) {
          const int rival = TimeOf(cell->write) == time ? LaneOf(cell->write) : -1;
          if (causality_.event(TimeOf(cell->write)).in_flight ||
              !StoresTheSame(access, lane, at, grain, rival)) {
            Report(cell->write, "write", access, lane);
          }
        } else {
          cleared = cell->write;
        }
        if (access.kind == AccessKind::kRead) {
          NoteRead(*cell, stamp, access, lane);
        } else {
          for (const Stamp read : {cell->read, cell->other_read}) {
            if (Conflicts(read, access, lane)) Report(read, "read", access, lane);
          }
          *cell = {stamp};
        }
      }
    });
  });
}

void RaceDetector::LandAsyncCopy(const Warp& warp, const Instruction& wait, const AsyncCopy& copy) {
  if (IsFull()) return;
  const Stamp stamp = causality_.Record(warp, wait, false) * kLanes + copy.lane;
  const uint32_t grain = kernel_.smallest_shared_store;
  std::fill_n(&shared_cells_[(copy.to - shared_) / grain], copy.size / grain, ShadowCell{stamp});
}

// This looks for what running blocks one at a time would hide: a read that happened to follow its
// write. Bytes that are read first are being updated in place, and are left alone, since idle
// threads load them and drop the value. Two stores may race, since a scatter with repeated indices
// lets either win. Atomics and strong stores leave no history.
void RaceDetector::CheckGlobal(const Access& access, Mask lanes, const Allocation& allocation) {
  constexpr Stamp kReadFirst = 1;
  if (IsFull()) return;
  const int ordering = access.instruction.ordering;
  const uint32_t grain = kernel_.smallest_global_store;
  const int shift = std::countr_zero(grain);
  const bool leaves_history = !(ordering & (kStrong | kNonCoherent));
  Stamp* writes = nullptr;
  if (const auto found = global_writes_.find(&allocation); found != global_writes_.end()) {
    writes = found->second.get();
  } else if (const uint64_t count = (allocation.size >> shift) + 1;
             leaves_history && count <= kMaxGlobalStamps) {
    writes = static_cast<Stamp*>(std::calloc(count, sizeof(Stamp)));
    global_writes_[&allocation].reset(writes);
  }
  const bool checked = writes != nullptr && (leaves_history || access.kind == AccessKind::kRead);
  Ordered(access, checked, [&](Time time) {
    ForEachLane(lanes, [&](int lane) {
      Stamp* write = &writes[(access.host[lane] - allocation.host) >> shift];
      for (uint32_t at = 0; at < access.bytes; at += grain, ++write) {
        if (*write == kReadFirst) continue;
        if (access.kind == AccessKind::kWrite) {
          *write = time * kLanes + lane;
        } else if (*write == 0) {
          *write = kReadFirst;
        } else if (ordering & kNonCoherent) {
          access.Reject(lane, CUDA_ERROR_LAUNCH_FAILED, "non-coherent",
                        "this kernel wrote it at " +
                            QuoteLine(kernel_.ptx, causality_.event(TimeOf(*write)).line));
        } else if (Conflicts(*write, access, lane)) {
          Report(*write, "write", access, lane);
        }
      }
    });
  });
}

}  // namespace crossfuse::cudasim
