#include "machine/memory.h"

#include <cstdlib>
#include <cstring>

#include "fault.h"

namespace crossfuse::cudasim {
namespace {

constexpr uint64_t kAlignment = 256;  // All that the driver promises.
constexpr uint64_t kGap = uint64_t{1} << 24;

}  // namespace

const Allocation& Memory::Allocate(Allocation::Kind kind, int device, uint64_t size) {
  void* host = nullptr;
  if (posix_memalign(&host, kAlignment, size) != 0) {
    Fail(CUDA_ERROR_OUT_OF_MEMORY, "the host cannot provide %lu bytes", size);
  }
  std::memset(host, kPoison, size);
  uint64_t address = reinterpret_cast<uint64_t>(host);
  if (kind != Allocation::kPinnedHost) {
    address = next_address_ + kGap + kAlignment;
    next_address_ += (size / kGap + 3) * kGap;
    bytes_used_[device] += size;
  }
  return allocations_[address] = {{address, size, static_cast<char*>(host)}, kind, device};
}

void Memory::Free(uint64_t address) {
  const auto node = allocations_.extract(address);
  if (node.empty()) return;
  const Allocation& allocation = node.mapped();
  if (allocation.kind != Allocation::kPinnedHost) bytes_used_[allocation.device] -= allocation.size;
  std::free(allocation.host);
}

void Memory::FreeAllOn(int device) {
  for (auto next = allocations_.begin(); next != allocations_.end();) {
    const Allocation& allocation = next++->second;
    if (allocation.device == device) Free(allocation.address);
  }
}

const Allocation* Memory::Find(uint64_t address) const {
  auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  const Allocation& allocation = (--after)->second;
  return allocation.Holds(address, 1) ? &allocation : nullptr;
}

std::string Memory::Describe(uint64_t address) const {
  // Finds the last allocation that starts below the address or a little above it.
  auto after = allocations_.upper_bound(Find(address) ? address : address + kGap / 2);
  if (after != allocations_.begin()) {
    const Allocation& near = (--after)->second;
    const int64_t offset = address - near.address;
    if (IsDeviceAddress(address) ? offset < static_cast<int64_t>(near.size + kGap / 2)
                                 : near.Holds(address, 1)) {
      return Format("offset %ld of an allocation of %lu bytes", offset, near.size);
    }
  }
  return IsDeviceAddress(address) ? "in no allocation; it may have been freed"
                                  : "not a device address";
}

uint64_t Memory::BytesUsedOn(int device) const {
  const auto used = bytes_used_.find(device);
  return used == bytes_used_.end() ? 0 : used->second;
}

}  // namespace crossfuse::cudasim
