// How a section is laid over vectors, loops and threads. emit/phases.cc shows the loops of each
// kind.
#pragma once

#include <cstdint>
#include <vector>

#include "crossfuse/device_api/kernel.h"
#include "crossfuse/section/variant_key.h"

namespace crossfuse::cpu {

inline constexpr int kMostLanes = 64;  // A step's mask fits in an i64.
// The tag of a value that the whole section showed never to be above zero, for its pieces to know.
inline constexpr int32_t kNotPositive = -2;

struct Schedule {
  enum class Kind : uint8_t {
    kMap,     // There are no inner axes.
    kAlong,   // Lanes run along an inner axis, and rows are done one by one.
    kAcross,  // Lanes run along a parallel axis, and a tile of rows is done together.
    kDots,    // The dot form of a product. Only schedule/contraction makes such sections.
  };

  Kind kind = Kind::kMap;
  // The loops from the outermost to the innermost. The last one is vectorized.
  std::vector<int> order;
  int lanes = 0;       // In a full step of the vector loop, which is one or more registers.
  int tail_lanes = 0;  // In a masked step, for what the full steps leave over.
  // Even positions fill one register and odd ones the next, which is how bf16 unpacks cheapest.
  bool paired = false;
  // Rows are too few to share out, so tasks take parts of them and leave partial results.
  bool split = false;
  // A row stays in the cache between its sweeps, so its costly values are saved for later sweeps.
  bool keep = false;
  // The data is too large for the caches: prefetch it, and store around them.
  bool stream = false;
  // The output's lines start at odd addresses, so each begins with a short step that aligns the
  // rest. Steps then start anywhere.
  bool peel = false;
  // Empty, or the order that suits the loads for which `order` is wrong. What is computed from
  // those alone is packed into scratch memory, a tile at a time.
  std::vector<int> pack_order;
  // Positions that differ along these axes never collide in a scatter, so threads may share them.
  std::vector<int> disjoint;

  // These are not in the key. A piece of a contraction is called on tiles that start anywhere,
  // a ranged one even along its inner axes, and the dot form takes so many rows together.
  bool piece = false, ranged = false;
  int rows = 1;
  int rows_ahead = 0;  // If it is positive, the dot form always prefetches so far.

  void VisitFields(FieldVisitor visit) {
    visit("order", &order);
    visit("lanes", &lanes, {.min = 2, .max = kMostLanes});
    visit("tail", &tail_lanes, PowersOfTwo(2, kMostLanes));
    visit("paired", &paired);
    visit("split", &split);
    visit("keep", &keep);
    visit("stream", &stream);
    visit("peel", &peel);
    visit("pack", &pack_order);
    visit("disjoint", &disjoint, {.min = 0, .max = kMaxAxes});
  }
  friend bool operator==(const Schedule&, const Schedule&) = default;

  int axis() const { return order.back(); }
  bool has_aligned_steps() const { return !peel && !piece; }
  bool packs() const { return !pack_order.empty(); }
  // Along this axis, tiles start at multiples of the result, and arrays are padded to it.
  int Unit(int which) const {
    return which == axis() || (packs() && which == pack_order.back()) ? lanes : 1;
  }
};

// The kind of a schedule whose lanes run along this axis.
Schedule::Kind KindFor(const Section& section, int axis);

// Whether the emitter gives right results for a normalized section under this schedule.
bool IsLegal(const Kernel& kernel, const Section& section, const Schedule& schedule);

// Whether two of the store's positions could write one element.
bool IsScatter(const Store& store);

// The axes along which two positions of a scatter always write different elements. Those are the
// ones that can be read back from an address, like the digits of a mixed-radix number: i1 in
// `v0*64 + i1` if i1 < 64, but not the i0 that v0 was loaded with.
uint64_t CollisionFreeAxes(const Store& store, absl::Span<const int64_t> symbols);

// Whether a store could go around the cache with lanes along this axis, and the first that could.
bool CanStream(const Kernel& kernel, const Store& store, int axis);
const Store* LeadingStore(const Kernel& kernel, const Section& section, int axis);

// Whether a load at this index is read badly in the schedule's order, and well in its pack order.
bool PrefersPackOrder(const Schedule& schedule, const Expr& index);

}  // namespace crossfuse::cpu
