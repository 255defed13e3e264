// A stable sort of one row of integer keys, which finds only the ranks that are asked for.
#pragma once

#include <cstdint>

#include "absl/types/span.h"

namespace crossfuse::cpu {

// What SortRow needs for ranks below `end`.
int64_t SpareBytes(int64_t columns, int64_t end, int key_bytes);

// Fills `ranked` with the columns that have the ranks from `first` on. Key is int32_t or int64_t.
template <typename Key>
void SortRow(absl::Span<const Key> keys, int64_t first, absl::Span<int32_t> ranked, char* spare);

}  // namespace crossfuse::cpu
