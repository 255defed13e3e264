// Runs a kernel's sections that sort. A task takes some whole rows.
#pragma once

#include <vector>

#include "runtime/contraction.h"
#include "runtime/run.h"

namespace crossfuse::cpu {

// Their memory follows the products', which grows. Gives their place in the record.
int64_t PrepareSorts(const LaunchTable& table, absl::Span<const int64_t> symbols,
                     std::vector<int64_t>& record, PreparedContractions& products);

void RunSorts(Run& run, int64_t place);

}  // namespace crossfuse::cpu
