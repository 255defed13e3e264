// How a chain is cut into blocks. runtime/attention.cc shows the loops.
#pragma once

#include <vector>

#include "crossfuse/section/chain.h"
#include "crossfuse/section/variant_key.h"
#include "runtime/launch_table.h"
#include "schedule/contraction/roles.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {

struct AttentionSchedule {
  static constexpr absl::string_view kName = "attention";

  // With many queries, lanes run along them, so that keys and values are broadcast from where they
  // lie and a softmax needs no shuffles. With few, as in decoding, lanes run along the keys.
  bool few = false;
  int queries = 0;    // In a task.
  int keys = 0;       // Whose scores are held at once, unless the chain needs whole rows.
  bool skip = false;  // Each task finds the range of keys that the mask leaves it.

  void VisitFields(FieldVisitor visit) {
    visit("few", &few);
    visit("queries", &queries, {.min = 1, .max = 256});
    visit("keys", &keys, PowersOfTwo(kKeyUnit, 1 << 14));
    visit("skip", &skip);
  }
  friend bool operator==(const AttentionSchedule&, const AttentionSchedule&) = default;
};

// Unimplemented for a chain whose links are no products of matrices.
absl::Status CheckChain(const Kernel& kernel, const Section& section);

bool IsLegal(const Target& target, const AttentionSchedule& schedule);

// The best schedule at these sizes, followed with `alternatives` by others that are worth timing.
std::vector<AttentionSchedule> RankAttention(const MachineModel& machine, const Section& section,
                                             const Chain& chain, absl::Span<const int64_t> symbols,
                                             bool alternatives);

}  // namespace crossfuse::cpu
