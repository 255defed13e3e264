// A section's loads and stores in one form, from which a scheduler chooses its loops and vectors.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "crossfuse/device_api/analysis.h"

namespace crossfuse {

// For `load b0[v3*64 + i1]`, where v3 is a checked index that varies along i0, the axes are i0 and
// i1, and the indirect axis is i0.
struct MemoryAccess {
  int instr = -1;  // The number of the load, or -1.
  int store = -1;  // The number of the store, or -1.
  int buffer = -1;
  DType dtype = DType::kF32;
  Expr index;
  Guard guard;
  uint64_t axes = 0;           // The index varies along these.
  bool indirect = false;       // The index or the guard depends on data,
  uint64_t indirect_axes = 0;  // which varies along these.

  bool is_store() const { return store >= 0; }

  // How many elements the index moves from position `from` of an axis to the next, with all other
  // axes and all data at 0. Unlike StrideOf it serves any index, but it is a sample and no proof.
  int64_t Step(int axis, absl::Span<const int64_t> symbols, int64_t from = 0) const;
};

// These need the dependence of the section that holds the instruction or store.
MemoryAccess DescribeLoad(const Section& section, absl::Span<const Dependence> dependence, int id);
MemoryAccess DescribeStore(const Section& section, absl::Span<const Dependence> dependence,
                           int number);

// The loads in order, and then the stores.
std::vector<MemoryAccess> ListAccesses(const Section& section,
                                       absl::Span<const Dependence> dependence);

}  // namespace crossfuse
