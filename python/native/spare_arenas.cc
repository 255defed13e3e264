#include "spare_arenas.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "crossfuse/internal/huge_pages.h"

namespace crossfuse::python {
namespace {

constexpr int64_t kMostSpareBytes = 256 << 20;

// By size. They are never destroyed, since Python may have ended by then.
std::vector<Tensor>& spares = *new std::vector<Tensor>;

int64_t SizeOf(const Tensor& arena) { return arena.sizes[0]; }
bool IsIdle(const Tensor& arena) { return arena.owner.use_count() == 1; }

}  // namespace

Tensor TakeSpareArena(const TorchTensors& torch, int64_t bytes) {
  for (const Tensor& arena : spares) {
    if (SizeOf(arena) >= bytes && IsIdle(arena)) return arena;
  }
  {
    // The idle ones are too small. Freeing a tensor may let other threads in, so that comes last.
    const std::vector<Tensor> all = spares;
    std::erase_if(spares, [](const Tensor& arena) { return arena.owner.use_count() == 2; });
  }
  Tensor arena = torch.Allocate(DType::kU8, {bytes}, {1});
  AskForHugePages(arena);
  int64_t total = bytes;
  for (const Tensor& other : spares) total += SizeOf(other);
  if (total <= kMostSpareBytes) {
    spares.insert(std::ranges::upper_bound(spares, bytes, {}, SizeOf), arena);
  }
  return arena;
}

void ReleaseSpareArenas() { std::exchange(spares, {}); }

}  // namespace crossfuse::python
