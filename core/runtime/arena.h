// Places a run's temporaries in arenas, so that one allocation serves them all. Two share memory
// if their lifetimes do not meet:
//
//   t1: 512 bytes, steps 0 to 1          arena 0: 768 bytes, steps 0 to 3
//   t2: 256 bytes, steps 1 to 2     =>   t1 and t3 at offset 0, and t2 at 512
//   t3: 512 bytes, steps 2 to 3
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace crossfuse {

// Memory that is needed from one step to another, both included.
struct Lifetime {
  int first = 0, last = 0;
  int64_t bytes = 0;
};

struct Placement {
  int arena = -1;
  int64_t offset = 0;  // A multiple of 256 bytes, which is what vendors' libraries like.
};

struct ArenaLayout {
  std::vector<Lifetime> arenas;
  std::vector<Placement> placements;  // For each temporary.
};

// What else a run holds during one step.
struct StepMemory {
  int64_t bytes = 0;
  bool unknown = false;  // The host may take any amount more, so the step counts as a peak.
};

// How far a run's peak of memory may rise for the sake of fewer or earlier allocations.
template <typename Bytes>
Bytes SlackAbove(Bytes peak) {
  return peak / 64 + (512 << 10);
}

// There is one arena, unless holding that throughout would raise the run's peak by more than the
// slack. There are then several, each with a lifetime of its own.
ArenaLayout PlaceInArenas(absl::Span<const Lifetime> temporaries,
                          absl::Span<const StepMemory> steps);

}  // namespace crossfuse
