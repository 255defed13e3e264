#include "machine/access.h"

#include <algorithm>

#include "machine/profiler.h"
#include "machine/races.h"

namespace crossfuse::cudasim {
namespace {

Space SpaceOf(const Instruction& instruction, uint64_t address) {
  if (instruction.space != Space::kGeneric) return instruction.space;
  for (Space space : {Space::kShared, Space::kLocal, Space::kParam}) {
    if (address >> 56 == GenericWindow(space) >> 56) return space;
  }
  return Space::kGlobal;
}

const char* SpaceName(Space space) {
  switch (space) {
    case Space::kShared: return "shared";
    case Space::kLocal: return "local";
    case Space::kParam: return "param";
    case Space::kConst: return "const";
    default: return "global";
  }
}

// A region, with the allocation or the block that it belongs to, if either.
struct Place : Region {
  const Allocation* allocation = nullptr;
  Block* block = nullptr;
  bool is_local = false;

  std::string Describe(uint64_t at) const {
    return StrFormat("offset %d of %d bytes", static_cast<int64_t>(at - address), size);
  }
};

Place LocateGlobal(const Access& access, int lane) {
  const Launch& launch = access.warp.launch();
  const uint64_t address = access.address[lane];
  const Allocation*& found =
      access.warp.recent_allocations[&access.instruction - launch.kernel->code.data()];
  if (found != nullptr && found->Holds(address, access.bytes)) return {*found, found};
  found = launch.memory->Find(address);
  constexpr CUresult kIllegal = CUDA_ERROR_ILLEGAL_ADDRESS;
  if (found == nullptr || !found->Holds(address, access.bytes)) {
    access.Reject(lane, kIllegal, "out-of-bounds", launch.memory->Describe(address));
  }
  if (found->device != launch.device && found->kind != Allocation::kPinnedHost) {
    access.Reject(lane, kIllegal, "illegal", StrFormat("memory of device %d", found->device));
  }
  if (found->kind == Allocation::kConstant && access.kind != AccessKind::kRead) {
    access.Reject(lane, kIllegal, "illegal", "constant memory");
  }
  return {*found, found};
}

// The place that holds one lane's access. Faults if there is none.
Place Locate(const Access& access, int lane) {
  const Warp& warp = access.warp;
  const Launch& launch = warp.launch();
  const uint64_t address = access.address[lane];
  const Space space = SpaceOf(access.instruction, address);
  if (space == Space::kGlobal || space == Space::kConst) return LocateGlobal(access, lane);

  Place place{{access.instruction.space == Space::kGeneric ? GenericWindow(space) : 0}};
  if (space == Space::kShared) {
    place.block = warp.block;
    if (const uint64_t peer = (address - place.address) >> kClusterRankShift;
        peer != 0 && peer <= warp.block->cluster.size()) {
      place.block = &warp.block->cluster[peer - 1];
      place.address += peer << kClusterRankShift;
    }
    place.address += kSharedBase;
    place.size = place.block->shared.size();
    place.host = place.block->shared.data();
  } else if (space == Space::kLocal) {
    place.size = launch.kernel->local_bytes;
    place.host = warp.local + lane * place.size;
    place.is_local = true;
    if (access.kind == AccessKind::kAtomic) {
      access.Reject(lane, CUDA_ERROR_INVALID_ADDRESS_SPACE, "illegal",
                    "atomics need global or shared memory");
    }
  } else {
    place.size = launch.parameters.size();
    place.host = const_cast<char*>(launch.parameters.data());
    if (access.kind != AccessKind::kRead) {
      access.Reject(lane, CUDA_ERROR_ILLEGAL_ADDRESS, "illegal", "parameters are read-only");
    }
  }
  if (!place.Holds(address, access.bytes)) {
    access.Reject(lane, CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds", place.Describe(address));
  }
  return place;
}

// Another block's memory is there only between two cluster barriers.
void CheckPeer(const Access& access, Mask lanes, Block& peer) {
  const Warp& warp = access.warp;
  if (peer.live_threads == 0 || warp.cluster_phases_awaited == 0) {
    access.Reject(std::countr_zero(lanes), CUDA_ERROR_ILLEGAL_ADDRESS, "illegal",
                  peer.live_threads == 0
                      ? "its block in the cluster has exited"
                      : "no cluster barrier has shown that its block in the cluster has started");
  }
  const uint32_t phases = peer.cluster_phases + 1 + ((warp.arrived_at_cluster & lanes) != 0);
  peer.cluster_phases_needed = std::max(peer.cluster_phases_needed, phases);
}

// The kernel before this one in its stream may still be running.
void CheckEarlyAccess(const Access& access, int lane, const Allocation& allocation) {
  if (access.kind == AccessKind::kRead &&
      allocation.last_writer != access.warp.launch().previous_number) {
    return;
  }
  access.Reject(lane, CUDA_ERROR_LAUNCH_FAILED, "racing",
                "the kernel before may be using it until griddepcontrol.wait");
}

// An atomic may swap the word around a narrow element, so it needs only one defined byte.
void CheckDefined(const Access& access, Mask lanes, const Allocation& allocation) {
  const bool needs_all = !(access.instruction.ordering & kStrong);
  const uint32_t ones = ~uint32_t{0} >> (32 - access.bytes);
  ForEachLane(lanes, [&](int lane) {
    const uint64_t offset = access.host[lane] - allocation.host;
    uint32_t& word = allocation.defined[offset / 32];
    const uint32_t bits = ones << offset % 32;
    if (access.kind == AccessKind::kWrite) {
      word |= bits;
    } else if (needs_all ? (word & bits) != bits : (word & bits) == 0) {
      access.Reject(lane, CUDA_ERROR_LAUNCH_FAILED, "uninitialized",
                    access.warp.launch().memory->Describe(access.address[lane]));
    }
  });
}

void Observe(const Access& access, Mask lanes, const Place& place) {
  const Warp& warp = access.warp;
  if (place.block != nullptr) {
    if (place.block != warp.block) CheckPeer(access, lanes, *place.block);
    if (warp.races != nullptr) warp.races->CheckShared(access, lanes);
    if (warp.profiler != nullptr) warp.profiler->CountShared(access, lanes);
  } else if (const Allocation* const allocation = place.allocation) {
    if (const Mask early = lanes & warp.ahead_of_previous_grid) {
      CheckEarlyAccess(access, std::countr_zero(early), *allocation);
    }
    if (access.kind != AccessKind::kRead) allocation->last_writer = warp.launch().number;
    if (allocation->defined != nullptr) CheckDefined(access, lanes, *allocation);
    if (warp.races != nullptr) warp.races->CheckGlobal(access, lanes, *allocation);
    if (warp.profiler != nullptr) warp.profiler->CountGlobal(access, lanes, *allocation);
  }
}

}  // namespace

Access::Access(const Warp& warp, const Instruction& instruction, Mask lanes, AccessKind kind,
               uint32_t bytes, uint32_t alignment)
    : warp(warp), instruction(instruction), kind(kind), bytes(bytes) {
  const uint64_t* const base = warp.lanes<uint64_t>(instruction.operands[0]);
  const uint64_t offset = instruction.immediate;
  const int first = std::countr_zero(lanes);
  address[first] = base[first] + offset;
  const Place place = Locate(*this, first);

  // Nearly always, all lanes are aligned and in the first lane's place. A lane that is not sets
  // the top bit or a low bit of `trouble`.
  const uint64_t last = place.size - bytes, low_bits = alignment - 1, top_bit = uint64_t{1} << 63;
  uint64_t trouble = 0;
  for (int i = 0; i < kLanes; ++i) {
    const uint64_t at = base[i] + offset, within = at - place.address;
    address[i] = at;
    host[i] = reinterpret_cast<char*>(reinterpret_cast<uint64_t>(place.host) + within);
    trouble |=
        (((within | (last - within)) & top_bit) | (at & low_bits)) & -((uint64_t{lanes} >> i) & 1);
  }
  if (trouble == 0 && !place.is_local) {
    Observe(*this, lanes, place);
    return;
  }

  Place places[kLanes];
  ForEachLane(lanes, [&](int lane) {
    const Place& own = places[lane] = Locate(*this, lane);
    if (address[lane] & low_bits) {
      Reject(lane, CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned", own.Describe(address[lane]));
    }
    host[lane] = own.At(address[lane]);
  });
  while (lanes != 0) {
    const Place& next = places[std::countr_zero(lanes)];
    Mask alike = 0;
    ForEachLane(lanes,
                [&](int lane) { alike |= Mask{places[lane].address == next.address} << lane; });
    Observe(*this, alike, next);
    lanes &= ~alike;
  }
}

char Access::StoredByte(int lane, uint32_t index) const {
  const uint32_t size = instruction.element_bytes;
  const char* const reg = warp.lanes<char>(instruction.operands[1 + index / size]);
  return reg[lane * std::max(size, 4u) + index % size];
}

void Access::Reject(int lane, CUresult code, const char* problem, const std::string& detail) const {
  static constexpr const char* kKinds[] = {"read", "write", "atomic"};
  FailAt(warp, instruction, lane, code,
         StrFormat("%s %s %s of %u bytes at 0x%lx (%s)", problem,
                   SpaceName(SpaceOf(instruction, address[lane])), kKinds[static_cast<int>(kind)],
                   bytes, address[lane], detail));
}

}  // namespace crossfuse::cudasim
