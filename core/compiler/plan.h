// The host plan: all that one call does, as a flat list of steps, with sizes still symbolic.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compiler/dag.h"
#include "compiler/fuse.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

// One kernel, or one call of the device's library, with the arguments that it takes.
struct Launch {
  Kernel kernel;
  std::string bytes;  // The kernel, serialized.
  std::string name;
  std::vector<int> buffers;   // Slots.
  std::vector<Expr> symbols;  // In the plan's symbols.
  std::vector<int> scalars;   // Positions among the graph's.
  std::vector<Group> groups;  // One for each section.
  // For the library's matmul, the nodes a, b and c. The kernel then has only its buffers.
  std::vector<int> matrices;
};

// A tensor that exists during a run.
struct Slot {
  int node = 0;
  int base = -1;  // The slot that it is a view of, or the input whose memory it takes over.
  // Whether the caller or a call gets to see it. The others are the kernels' own.
  bool visible = false;
};

struct CallSite {
  int node = 0;
  std::vector<int> operands;  // Slots.
  std::vector<int> results;   // A slot for each position, or -1.
};

struct Step {
  enum class Kind : uint8_t { kAllocate, kTakeOver, kView, kLaunch, kCall, kFree };
  Kind kind;
  int index;  // Of a slot, a launch or a call.
};

struct Plan {
  Dag dag;
  std::vector<Slot> slots;  // The inputs come first.
  std::vector<Launch> launches;
  std::vector<CallSite> calls;
  std::vector<Step> steps;
  std::vector<int> outputs;  // Slots.
};

// The whole compiler: simplify, assign memory, fuse, order and pack, and list the steps. Results
// may take over the memory of the inputs at the positions `donated`.
absl::StatusOr<Plan> MakePlan(const Dag& specialized, const FusionOptions& options,
                              const Numerics& numerics, absl::Span<const int> donated = {});

}  // namespace crossfuse
