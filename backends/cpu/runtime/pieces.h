// Runs a contraction's piece over ranges of the batch, m, n and k. A role may be several axes, so a
// range becomes boxes. For (i0 < 4, i1 < 10), the range [7, 32) is:
//
//   i0 = 0, 7 <= i1 < 10        1 <= i0 < 3, all of i1        i0 = 3, i1 < 2
#pragma once

#include <array>

#include "runtime/run.h"

namespace crossfuse::cpu {

using Ranges = std::array<Range, kRoles>;

struct SizedPiece {
  int64_t extents_at, offsets_at;
};

// `code` has its phases already.
LinkedPiece LinkPiece(const Code& code, const table::PieceT& piece);

// Adds the lists of a piece to the record, and raises `scratch_bytes` to what its arrays need.
SizedPiece PreparePiece(const LaunchTable& table, const table::PieceT& piece,
                        absl::Span<const int64_t> symbols, std::vector<int64_t>& record,
                        int64_t& scratch_bytes);

// `section` and `tile` are as in Run::Call.
void RunPiece(Run& run, int64_t number, const SizedPiece& sized, Ranges ranges,
              const xf_pointer* temporaries, Task& task, int64_t section, int64_t tile);

}  // namespace crossfuse::cpu
