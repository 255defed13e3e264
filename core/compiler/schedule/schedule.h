// The passes from fused groups to a host plan, in the order in which they run.
#pragma once

#include <string>
#include <vector>

#include "compiler/compiler.h"
#include "compiler/fusion/fuse.h"

namespace crossfuse {

using Batch = std::vector<int>;  // The groups of one launch, or one external group.

// Puts the groups in an order that stays close to the program's, and packs independent sections
// into shared launches, so that a hundred small tensors do not take a hundred launches.
//
//   group 0   group 1   group 2 after 0   =>   batch 0: groups 0 1   batch 1: groups 2
absl::StatusOr<std::vector<Batch>> OrderGroups(const Dag& dag, const std::vector<Group>& groups,
                                               const PlanOptions& options);
absl::Status Verify(const std::vector<Group>& groups, const std::vector<Batch>& batches);
std::string ToString(const std::vector<Batch>& batches);

// A plan, with what the passes over it need to know of the Dag.
struct PlanDraft {
  Plan plan;
  std::vector<LaunchNotes> notes;
  std::vector<int64_t> hints;
  std::vector<bool> stored_whole;  // For each slot, whether one store gives it all of its contents.

  double Bytes(int slot) const;  // At the hinted sizes.
};

// One kernel for the groups. Its buffers, scalars and symbols are numbered by first use, so that
// equal work gives equal bytes, and whatever the host can work out is passed as a symbol.
// Launch::buffers holds nodes, not yet slots.
Launch MakeLaunch(const Dag& dag, const std::vector<const Group*>& groups,
                  const Numerics& numerics);

// Makes a step of each batch, and gives each tensor a slot and memory just before its first use.
//
//   batch 0: groups 0   =>   allocate t1
//                            launch sum reads t0 writes t1
absl::StatusOr<PlanDraft> BuildPlan(const Graph& graph, const Signature& signature, const Dag& dag,
                                    const std::vector<Group>& groups,
                                    const std::vector<Batch>& batches, const Numerics& numerics);

// Moves a pure call or a product later if its result would lie unused at the peak of memory. The
// gradient of a language model's last weights is such a result: it is large, and comes while every
// activation is still alive.
//
//   call mm t0 t1 -> t2   (large)        launch ... reads t3   (t3's last use)
//   launch ... reads t3             =>   call mm t0 t1 -> t2
void PostponeCalls(PlanDraft& draft, absl::Span<const int> donated);

// Gives kernels copies on the device of the visible slots, which are in host memory.
//
//   allocate t1                          allocate t1; upload t0 to t2; allocate t3
//   launch exp reads t0 writes t1   =>   launch exp reads t2 writes t3
//   return t1                            download t3 to t1; return t1
void Offload(Plan& plan);

// Frees each slot just after its last use, unless the caller gets it.
//
//   launch exp reads t1 writes t2   =>   launch exp reads t1 writes t2; free t1
void InsertFrees(Plan& plan);
// For each slot, the last step that needs its memory. The caller's need is after the last step.
std::vector<int> LastUses(const Plan& plan);

// Writes a large result over a donated input that its kernel is the last to read, which saves the
// result's memory. It comes after fusion, so it never costs a launch.
//
//   allocate t1                          reuse t0 as t1
//   launch exp reads t0 writes t1   =>   launch exp writes t1
void ReuseDonated(PlanDraft& draft, absl::Span<const int> donated);

}  // namespace crossfuse
