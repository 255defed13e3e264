// Device memory that kernels compiled for the host can address.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace crossfuse::simulator {

// Fills memory that nothing has written. It reads as NaN in every floating-point type.
inline constexpr int kPoison = 0xff;

struct Range {
  char* begin = nullptr;
  size_t size = 0;

  bool Holds(const void* start, size_t bytes) const {
    return bytes <= size &&
           reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(begin) <= size - bytes;
  }
};

struct Allocation : Range {
  static constexpr int kHost = -1;
  int owner = kHost;  // Or a device, as its simulator numbers them.

  bool on_device() const { return owner != kHost; }
};

// Each allocation starts as poison, and ends as near as its alignment allows to a page that cannot
// be touched. Addresses are never used again, so a stale pointer lands in no allocation.
class Memory {
 public:
  // The vendor's codes for a bad argument and for a lack of memory.
  Memory(int invalid, int exhausted) : invalid_(invalid), exhausted_(exhausted) {}

  // `alignment` is at most a page.
  char* Allocate(int owner, size_t size, size_t alignment);
  void Free(const Allocation& allocation);

  // The allocation that holds this byte, or null.
  const Allocation* Find(const void* address) const;
  // The allocation that starts here. Fails unless there is one on that side.
  const Allocation& StartingAt(const void* address, bool on_device) const;
  // Fails unless one end of a copy is on that side. Only the host's may be in no allocation.
  void CheckCopy(const void* address, size_t size, bool on_device) const;
  // Says where an address lies relative to the allocations, for a message.
  std::string Describe(const void* address) const;
  // An allocation next to which something has been written, or null.
  const Allocation* FindOverrun() const;

 private:
  int invalid_, exhausted_;
  std::map<const void*, Allocation> allocations_;
  std::map<int, size_t> used_;
};

}  // namespace crossfuse::simulator
