// Where a bound plan's hidden slots and workspaces lie, and when its memory is taken and let go.
//
//   allocate t1                            allocate a0
//   launch exp reads t0 writes t1          launch exp, with t1 at the start of a0
//   allocate t2                       =>   allocate t2
//   launch sum reads t1 writes t2          launch sum
//   free t1                                free a0
#pragma once

#include <vector>

#include "plan/plan.h"
#include "runtime/arena.h"
#include "runtime/prepared_launch.h"

namespace crossfuse {

struct MemoryPlan {
  // Arenas are allocated and freed as slots are, and their numbers follow those of the plan's.
  std::vector<Step> steps;
  std::vector<int64_t> arena_bytes;
  // For each slot and each launch. The arena is -1 for a slot that has memory of its own.
  std::vector<Placement> slots, workspaces;
  // For each slot and arena that needs a tensor of the run's own, its number among those.
  std::vector<int> owners;
  int owner_count = 0;
};

// `steps` are those of the plan that will run, `layouts` its slots', and `launches` are prepared.
// If they should be `unbroken`, memory is taken ahead of them wherever the peak allows.
MemoryPlan PlanMemory(const Plan& plan, absl::Span<const Step> steps,
                      absl::Span<const Tensor> layouts, absl::Span<const BoundLaunch> launches,
                      bool unbroken);

}  // namespace crossfuse
