#include "machine/access.h"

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

[[noreturn]] void Reject(const Warp& warp, const Instruction& instruction, const Access& access,
                         int lane, CUresult code, const char* problem, const std::string& where) {
  static constexpr const char* kKinds[] = {"read", "write", "atomic"};
  const uint64_t address = access.address[lane];
  FailAt(warp, instruction, lane, code,
         Format("%s %s %s of %u bytes at 0x%lx (%s)", problem,
                SpaceName(SpaceOf(instruction, address)), kKinds[static_cast<int>(access.kind)],
                access.bytes, address, where.c_str()));
}

// The region that holds one lane's access. Faults if there is none.
Region Locate(const Warp& warp, const Instruction& instruction, const Access& access, int lane) {
  const Launch& launch = warp.launch();
  const uint64_t address = access.address[lane];
  const Space space = SpaceOf(instruction, address);
  const auto reject = [&](CUresult code, const char* problem, const std::string& where) {
    Reject(warp, instruction, access, lane, code, problem, where);
  };

  if (space == Space::kGlobal || space == Space::kConst) {
    const Allocation*& found = warp.recent_allocations[&instruction - launch.kernel->code.data()];
    if (found != nullptr && found->Holds(address, access.bytes)) return *found;
    found = launch.memory->Find(address);
    if (found == nullptr || !found->Holds(address, access.bytes)) {
      reject(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds", launch.memory->Describe(address));
    }
    if (found->device != launch.device && found->kind != Allocation::kPinnedHost) {
      reject(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal", Format("memory of device %d", found->device));
    }
    if (found->kind == Allocation::kConstant && access.kind != AccessKind::kRead) {
      reject(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal", "constant memory");
    }
    return *found;
  }

  Region region{instruction.space == Space::kGeneric ? GenericWindow(space) : 0};
  if (space == Space::kShared) {
    Block* block = warp.block;
    if (const uint64_t peer = (address - region.address) >> kClusterRankShift;
        peer != 0 && peer <= block->cluster.size()) {
      block = &block->cluster[peer - 1];
      region.address += peer << kClusterRankShift;
      if (block->live_threads == 0) {
        reject(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal", "its block in the cluster has exited");
      }
    }
    region = {region.address + kSharedBase, block->shared.size(), block->shared.data()};
  } else if (space == Space::kLocal) {
    region.size = launch.kernel->local_bytes;
    region.host = warp.local + lane * region.size;
    if (access.kind == AccessKind::kAtomic) {
      reject(CUDA_ERROR_INVALID_ADDRESS_SPACE, "illegal", "atomics need global or shared memory");
    }
  } else {
    region.size = launch.parameters.size();
    region.host = const_cast<char*>(launch.parameters.data());
    if (access.kind != AccessKind::kRead) {
      reject(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal", "parameters are read-only");
    }
  }
  if (!region.Holds(address, access.bytes)) {
    reject(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds",
           Format("offset %ld of %lu bytes", address - region.address, region.size));
  }
  return region;
}

}  // namespace

Access::Access(const Warp& warp, const Instruction& instruction, Mask lanes, AccessKind kind,
               uint32_t bytes, uint32_t alignment)
    : kind(kind), bytes(bytes), lanes(lanes) {
  const uint64_t* const base = warp.lanes<uint64_t>(instruction.operands[0]);
  const uint64_t offset = instruction.immediate;
  const int first = std::countr_zero(lanes);
  address[first] = base[first] + offset;
  const Region region = Locate(warp, instruction, *this, first);

  // Nearly always, all lanes are aligned and in the first lane's region. A lane that is not sets
  // the top bit or a low bit of `trouble`.
  const uint64_t last = region.size - bytes, low_bits = alignment - 1, top_bit = uint64_t{1} << 63;
  uint64_t trouble = 0;
  for (int i = 0; i < kLanes; ++i) {
    const uint64_t at = base[i] + offset, within = at - region.address;
    address[i] = at;
    host[i] = reinterpret_cast<char*>(reinterpret_cast<uint64_t>(region.host) + within);
    trouble |=
        (((within | (last - within)) & top_bit) | (at & low_bits)) & -((uint64_t{lanes} >> i) & 1);
  }
  if (trouble == 0 && SpaceOf(instruction, address[first]) != Space::kLocal) return;

  ForEachLane(lanes, [&](int lane) {
    const Region own = Locate(warp, instruction, *this, lane);
    if (address[lane] & low_bits) {
      Reject(warp, instruction, *this, lane, CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned",
             Format("offset %ld of %lu bytes", address[lane] - own.address, own.size));
    }
    host[lane] = own.At(address[lane]);
  });
}

}  // namespace crossfuse::cudasim
