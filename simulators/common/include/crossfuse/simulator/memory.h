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
};

// Each allocation starts as poison, and ends as near as its alignment allows to a page that cannot
// be touched. Addresses are never used again, so a stale pointer lands in no allocation.
class Memory {
 public:
  // Null if the owner would then have more than `capacity`. `alignment` is at most a page.
  char* Allocate(int owner, size_t size, size_t alignment, size_t capacity);
  void Free(const Allocation& allocation);

  // The allocation that holds this byte, or null.
  const Allocation* Find(const void* address) const;
  // Says where an address lies relative to the allocations, for a message.
  std::string Describe(const void* address) const;
  // An allocation next to which something has been written, or null.
  const Allocation* FindOverrun() const;

 private:
  std::map<const void*, Allocation> allocations_;
  std::map<int, size_t> used_;
};

}  // namespace crossfuse::simulator
