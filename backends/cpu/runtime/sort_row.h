// A stable sort of one row of integer keys, which finds only the ranks that are asked for.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"

namespace crossfuse::cpu {

// Threads that share one row. `run` calls its argument for each part of a range, and waits for all.
struct Split {
  using Work = absl::FunctionRef<void(int part, int64_t begin, int64_t end)>;
  static Split Alone();

  int parts;
  absl::FunctionRef<void(int64_t length, Work)> run;
};

// What SortRow needs for ranks below `end`.
int64_t SpareBytes(int64_t columns, int64_t end, int key_bytes);

// Fills `ranked` with the columns that have the ranks from `first` on. Key is int32_t or int64_t.
template <typename Key>
void SortRow(absl::Span<const Key> keys, int64_t first, absl::Span<int32_t> ranked, char* spare,
             const Split& split);

}  // namespace crossfuse::cpu
