// How a section is laid over vectors, loops and threads.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"
#include "target.h"

namespace crossfuse::cpu {

inline constexpr int kMostLanes = 64;

struct Schedule {
  enum class Kind : uint8_t {
    kMap,     // There are no inner axes.
    kAlong,   // Lanes run along an inner axis, and rows are done one by one.
    kAcross,  // Lanes run along a parallel axis, and a tile of rows is done together.
  };

  Kind kind = Kind::kMap;
  // The loops from the outermost to the innermost. The last one is vectorized.
  std::vector<int> order;
  int lanes = 0;
  int tail_lanes = 0;  // For what the full steps leave over.
  // Even positions fill one register and odd ones the next, which is how bf16 unpacks cheapest.
  bool paired = false;
  // Rows are too few to share out, so tasks take parts of them and leave partial results.
  bool split = false;
  // A row stays in the cache between its passes, and so can its costly values.
  bool keep = false;
  // The data is too large for the caches: prefetch it, and store around them.
  bool stream = false;
  // The output's lines start at odd addresses, so each begins with a short step that aligns the
  // rest. Steps then start anywhere.
  bool peel = false;
  // Empty, or the order that suits the loads for which `order` is wrong. What is computed from
  // those alone is staged a tile at a time.
  std::vector<int> source_order;

  friend bool operator==(const Schedule&, const Schedule&) = default;

  int axis() const { return order.back(); }
  // Along this axis, boxes start at multiples of the result, and arrays are padded to it.
  int Unit(int which) const {
    return which == axis() || (!source_order.empty() && which == source_order.back()) ? lanes : 1;
  }
};

// The section is normalized.
Schedule ChooseSchedule(const Target& target, const Kernel& kernel, const Section& section,
                        absl::Span<const int64_t> symbols);

// The first store that could go around the cache with lanes along this axis, or null.
const Store* LeadingStore(const Kernel& kernel, const Section& section, int axis);
bool CanStream(const Kernel& kernel, const Store& store, int axis);
// Such stores are very slow where they fill only part of a cache line, or share one with an
// ordinary store. These are the least bytes in a run, and in one that ends with ordinary stores.
inline constexpr int64_t kShortestStream = 256;
inline constexpr int64_t kShortestRaggedStream = 2048;

// Whether a load is read badly in the schedule's order, and well in its source order.
bool PrefersSourceOrder(const Schedule& schedule, const Instr& load);

}  // namespace crossfuse::cpu
