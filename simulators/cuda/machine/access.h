#pragma once

#include "machine/warp.h"

namespace crossfuse::cudasim {

enum class AccessKind { kRead, kWrite, kAtomic };

// One warp's access to memory.
struct Access {
  AccessKind kind;
  uint32_t bytes;  // For each lane.
  Mask lanes;
  uint64_t address[kLanes];
  char* host[kLanes];

  // Works out the addresses of `instruction`, checks them and finds the host memory behind them.
  // Every load, store and atomic passes through here, with the whole warp in view, so this is
  // where sanitizers and counters belong.
  Access(const Warp& warp, const Instruction& instruction, Mask lanes, AccessKind kind,
         uint32_t bytes, uint32_t alignment);
  Access(const Warp& warp, const Instruction& instruction, Mask lanes, AccessKind kind,
         uint32_t bytes)
      : Access(warp, instruction, lanes, kind, bytes, bytes) {}
};

}  // namespace crossfuse::cudasim
