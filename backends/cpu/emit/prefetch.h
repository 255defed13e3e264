// Prefetches for the loads of a streaming schedule. Each function is called in a vector loop's
// body.
#pragma once

#include "emit/point.h"

namespace crossfuse::cpu {

// Fetches what the contiguous loads among `work` will read `distance` positions along `axis`.
void Prefetch(const Point& point, absl::Span<const int32_t> work, int axis, int64_t distance);

// A packed tile's runs are too short for the processor to follow, so each fetches a later one.
void PrefetchRuns(const Point& point, absl::Span<const int32_t> work, absl::Span<const int> order);

// Along rows, a load is fetched ahead in the sweep that first reads it. If the row then stays in
// the cache, memory would be idle in the later sweeps, so the costliest of them fetches the next
// row.
void PrefetchAlong(const Point& point, int sweep);

}  // namespace crossfuse::cpu
