// Sets of a section's axes, as the bit masks that Expr::axes() gives, and the positions they span.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

inline constexpr uint64_t kAllAxes = ~uint64_t{0};

// Axis -1 stands for no axis.
inline uint64_t AxisBit(int axis) { return axis < 0 ? 0 : uint64_t{1} << axis; }

// The axes along which a store is repeated.
inline uint64_t ScopeAxes(const Section& section, const Store& store) {
  if (store.scope == Store::Scope::kAxes) return store.axes;
  return (store.scope == Store::Scope::kColumn ? 0 : section.parallel_axes()) |
         (store.scope == Store::Scope::kRow ? 0 : section.inner_axes());
}

// In ascending order.
inline std::vector<int> ListAxes(uint64_t axes) {
  std::vector<int> list;
  for (; axes != 0; axes &= axes - 1) list.push_back(std::countr_zero(axes));
  return list;
}

// The number of positions along these axes.
inline Expr CountPositions(const Section& section, uint64_t axes) {
  Expr count = 1;
  for (int i = 0; i < section.rank(); ++i) {
    if (axes & AxisBit(i)) count = count * section.extents[i];
  }
  return count;
}

// The same at the sizes of one launch, for estimates.
inline double CountPositions(const Section& section, uint64_t axes,
                             absl::Span<const int64_t> symbols) {
  double count = 1;
  for (int i = 0; i < section.rank(); ++i) {
    if (axes & AxisBit(i)) count *= static_cast<double>(Evaluate(section.extents[i], symbols));
  }
  return count;
}

// The row-major number of the present position among those along these axes.
inline Expr LinearPosition(const Section& section, uint64_t axes) {
  Expr position = 0;
  for (int i = 0; i < section.rank(); ++i) {
    if (axes & AxisBit(i)) position = position * section.extents[i] + section.axis(i);
  }
  return position;
}

}  // namespace crossfuse
