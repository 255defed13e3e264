#pragma once

#include "machine/warp.h"

namespace crossfuse::cudasim {

enum class AccessKind { kRead, kWrite, kAtomic };

// One warp's access to memory.
struct Access {
  const Warp& warp;
  const Instruction& instruction;
  AccessKind kind;
  uint32_t bytes;  // For each lane.
  uint64_t address[kLanes];
  char* host[kLanes];

  // Works out the addresses of `instruction`, checks them and finds the host memory behind them.
  // Every load, store and atomic passes through here, and on to the sanitizers and the counters.
  Access(const Warp& warp, const Instruction& instruction, Mask lanes, AccessKind kind,
         uint32_t bytes, uint32_t alignment);
  Access(const Warp& warp, const Instruction& instruction, Mask lanes, AccessKind kind,
         uint32_t bytes)
      : Access(warp, instruction, lanes, kind, bytes, bytes) {}

  // A byte of what a store is about to write.
  char StoredByte(int lane, uint32_t index) const;

  // Throws a Fault that reads "PROBLEM shared write of 4 bytes at 0x400 (DETAIL) in kernel ...".
  [[noreturn]] void Reject(int lane, CUresult code, const char* problem,
                           const std::string& detail) const;
};

}  // namespace crossfuse::cudasim
