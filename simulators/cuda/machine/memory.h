#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "crossfuse/simulator/memory.h"

namespace crossfuse::cudasim {

using simulator::kPoison;

// A range of device addresses, and the host memory behind it.
struct Region {
  uint64_t address = 0;
  uint64_t size = 0;
  char* host = nullptr;

  bool Holds(uint64_t start, uint64_t bytes) const {
    return bytes <= size && start - address <= size - bytes;
  }
  char* At(uint64_t start) const { return host + (start - address); }
};

struct Allocation : Region {
  enum Kind { kDevice, kPinnedHost, kVariable, kConstant };

  Kind kind = kDevice;
  int device = 0;
  uint32_t* defined = nullptr;  // A bit for each byte that has been written, if that is tracked.
  mutable uint64_t last_writer = UINT64_MAX;  // The number of a launch.
  void* block = nullptr;                      // What `host` lies in.
};

// The unified address space of all devices. Device addresses lie outside the host's range, so the
// host faults on them. They have gaps between them and are never reused, so that an overrun or a
// stale pointer lands in no allocation. Pinned memory has one address on both sides.
class Memory {
 public:
  static bool IsDeviceAddress(uint64_t address) { return address >= kFirstAddress; }

  // What fresh memory holds. Zeros take none of the host's memory until they are touched.
  enum class Contents { kZeros, kPoisoned, kTracked };

  const Allocation& Allocate(Allocation::Kind kind, int device, uint64_t size, Contents contents);
  void Free(uint64_t address);
  void FreeAllOn(int device);

  // The allocation that holds this byte, or null.
  const Allocation* Find(uint64_t address) const;

  // Notes that a range was written: from the host, or with what `source` holds. Either may lie in
  // no allocation.
  void Define(uint64_t address, uint64_t bytes, uint64_t source = 0) const;

  // Says where an address lies relative to the allocations, for a message.
  std::string Describe(uint64_t address) const;

  uint64_t BytesUsedOn(int device) const;

 private:
  static constexpr uint64_t kFirstAddress = uint64_t{1} << 52;

  std::map<uint64_t, Allocation> allocations_;
  std::map<int, uint64_t> bytes_used_;
  uint64_t next_address_ = kFirstAddress;
};

}  // namespace crossfuse::cudasim
