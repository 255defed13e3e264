#include "machine/memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "fault.h"

namespace crossfuse::cudasim {
namespace {

constexpr uint64_t kAlignment = 256;  // All that the driver promises.
constexpr uint64_t kGap = uint64_t{1} << 24;

}  // namespace

const Allocation& Memory::Allocate(Allocation::Kind kind, int device, uint64_t size,
                                   Contents contents) {
  // One block holds the memory, and then its bits.
  const uint64_t padded = (size + kAlignment - 1) / kAlignment * kAlignment;
  const bool tracked = contents == Contents::kTracked;
  void* const block = std::calloc(kAlignment + padded + (tracked ? padded / 8 : 0), 1);
  if (block == nullptr) Fail(CUDA_ERROR_OUT_OF_MEMORY, "the host cannot provide %lu bytes", size);
  char* const host = static_cast<char*>(block) + -reinterpret_cast<uint64_t>(block) % kAlignment;
  if (contents != Contents::kZeros) std::memset(host, kPoison, size);
  uint64_t address = reinterpret_cast<uint64_t>(host);
  if (kind != Allocation::kPinnedHost) {
    address = next_address_ + kGap + kAlignment;
    next_address_ += (size / kGap + 3) * kGap;
    bytes_used_[device] += size;
  }
  return allocations_[address] = {{address, size, host},
                                  kind,
                                  device,
                                  tracked ? reinterpret_cast<uint32_t*>(host + padded) : nullptr,
                                  UINT64_MAX,
                                  block};
}

void Memory::Free(uint64_t address) {
  const auto node = allocations_.extract(address);
  if (node.empty()) return;
  const Allocation& allocation = node.mapped();
  if (allocation.kind != Allocation::kPinnedHost) bytes_used_[allocation.device] -= allocation.size;
  std::free(allocation.block);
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

void Memory::Define(uint64_t address, uint64_t bytes, uint64_t source) const {
  const Allocation *const to = Find(address), *const from = Find(source);
  if (to == nullptr || to->defined == nullptr) return;
  for (uint64_t done = 0; done < bytes;) {
    const uint64_t at = address - to->address + done;
    uint64_t count = std::min(bytes - done, 32 - at % 32);
    uint32_t bits = ~uint32_t{0};
    if (from != nullptr && from->defined != nullptr) {
      const uint64_t source_at = source - from->address + done;
      count = std::min(count, 32 - source_at % 32);
      bits = from->defined[source_at / 32] >> source_at % 32;
    }
    const uint32_t mask = ~uint32_t{0} >> (32 - count) << at % 32;
    uint32_t& word = to->defined[at / 32];
    word = (word & ~mask) | (bits << at % 32 & mask);
    done += count;
  }
}

std::string Memory::Describe(uint64_t address) const {
  // Finds the last allocation that starts below the address or a little above it.
  auto after = allocations_.upper_bound(Find(address) ? address : address + kGap / 2);
  if (after != allocations_.begin()) {
    const Allocation& near = (--after)->second;
    const int64_t offset = address - near.address;
    if (IsDeviceAddress(address) ? offset < static_cast<int64_t>(near.size + kGap / 2)
                                 : near.Holds(address, 1)) {
      return StrFormat("offset %ld of an allocation of %lu bytes", offset, near.size);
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
