// Runs a kernel's chains of products, which is what attention and its gradients are.
#pragma once

#include <vector>

#include "runtime/contraction.h"
#include "runtime/run.h"

namespace crossfuse::cpu {

// Their tiles follow the products' memory, which grows. Gives their place in the record.
int64_t PrepareAttention(const LaunchTable& table, absl::Span<const int64_t> symbols,
                         std::vector<int64_t>& record, PreparedContractions& products);

void RunAttention(Run& run, int64_t place, int64_t products_place);
// What the run's member would read first in that.
Streams FirstAttentionStreams(Run& run, int64_t place, int64_t products_place);

}  // namespace crossfuse::cpu
