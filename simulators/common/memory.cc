#include "crossfuse/simulator/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "crossfuse/simulator/fault.h"

namespace crossfuse::simulator {
namespace {

constexpr size_t kCapacity = size_t{16} << 30;  // For each owner.
constexpr char kFence = 0x5a;                   // Fills the rest of an allocation's pages.
constexpr size_t kCheckedFenceBytes = 256;
constexpr int kReserve = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

size_t RoundUp(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

Range PagesOf(const Range& range) {
  const size_t page = getpagesize();
  const size_t before = reinterpret_cast<uintptr_t>(range.begin) % page;
  return {range.begin - before, RoundUp(before + range.size, page)};
}

}  // namespace

char* Memory::Allocate(int owner, size_t size, size_t alignment) {
  if (size > kCapacity - used_[owner]) throw Fault{exhausted_};
  const size_t page = getpagesize();
  const size_t span = RoundUp(size, page);
  void* const reserved = mmap(nullptr, span + 2 * page, PROT_NONE, kReserve, -1, 0);
  if (reserved == MAP_FAILED) throw Fault{exhausted_};
  char* const pages = static_cast<char*>(reserved) + page;
  if (mprotect(pages, span, PROT_READ | PROT_WRITE) != 0) {
    munmap(reserved, span + 2 * page);
    throw Fault{exhausted_};
  }
  char* const begin = pages + span - RoundUp(size, alignment);
  std::fill(pages, begin, kFence);
  std::memset(begin, kPoison, size);
  std::fill(begin + size, pages + span, kFence);
  used_[owner] += size;
  allocations_[begin] = {{begin, size}, owner};
  return begin;
}

void Memory::Free(const Allocation& allocation) {
  const Range pages = PagesOf(allocation);
  mmap(pages.begin, pages.size, PROT_NONE, kReserve | MAP_FIXED, -1, 0);
  used_[allocation.owner] -= allocation.size;
  allocations_.erase(allocation.begin);
}

const Allocation* Memory::Find(const void* address) const {
  auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  return (--after)->second.Holds(address, 1) ? &after->second : nullptr;
}

const Allocation& Memory::StartingAt(const void* address, bool on_device) const {
  const Allocation* const found = Find(address);
  if (found != nullptr && found->begin == address && found->on_device() == on_device) return *found;
  Fail(invalid_, "%s is not the start of a live allocation of that kind", Describe(address));
}

void Memory::CheckCopy(const void* address, size_t size, bool on_device) const {
  const Allocation* const found = Find(address);
  if (found ? found->on_device() == on_device && found->Holds(address, size) : !on_device) return;
  Fail(invalid_, "the %zu bytes at %s are not in %s memory", size, Describe(address),
       on_device ? "device" : "host");
}

std::string Memory::Describe(const void* address) const {
  const auto distance = [&](const Range& range) {
    return reinterpret_cast<intptr_t>(address) - reinterpret_cast<intptr_t>(range.begin);
  };
  for (const auto& [begin, allocation] : allocations_) {
    const intptr_t offset = distance(allocation);
    if (offset < -getpagesize() ||
        offset >= static_cast<intptr_t>(allocation.size) + getpagesize()) {
      continue;
    }
    return absl::StrFormat("%p (offset %td of an allocation of %zu bytes)", address, offset,
                           allocation.size);
  }
  return absl::StrFormat("%p (near no allocation)", address);
}

const Allocation* Memory::FindOverrun() const {
  const auto intact = [](const char* begin, const char* end) {
    return std::all_of(begin, end, [](char byte) { return byte == kFence; });
  };
  for (const auto& [begin, allocation] : allocations_) {
    const Range pages = PagesOf(allocation);
    const size_t before = std::min<size_t>(allocation.begin - pages.begin, kCheckedFenceBytes);
    if (!intact(allocation.begin - before, allocation.begin) ||
        !intact(allocation.begin + allocation.size, pages.begin + pages.size)) {
      return &allocation;
    }
  }
  return nullptr;
}

}  // namespace crossfuse::simulator
