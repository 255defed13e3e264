// A matrix product at the sizes of one launch, and the loops of one of its tasks.
#pragma once

#include "runtime/pieces.h"
#include "runtime/run.h"
#include "runtime/streams.h"

namespace crossfuse::cpu {

// A table::Operand's source, in bytes.
struct Source {
  int64_t offset, line, step, batch_at;
  int64_t lines_at, steps_at;  // Lists of extents and strides, in turns.
};

struct SizedDot {
  int64_t k, part, block;  // How deep all of it is, and one part, and one block.
  int64_t panel_bytes;
  int64_t b_at;     // In the scratch memory.
  int64_t packs_b;  // Otherwise it needs no copy, or that of an earlier dot serves.
  int64_t sums_at;  // In the workspace, or in the scratch memory if the epilogue is fused.
  Source a, b;
};

struct SizedProduct {
  int64_t batch, m, n, parts;
  int64_t sums_m, sums_n, sums_size, sum_bytes;
  int64_t work, terms;  // The second counts those of one result, in all dots.
  // A thread has room for all the panels of a task, so they may serve its next task too.
  int64_t keeps_b, panels;
  int64_t a_at;  // In the scratch memory.
  int64_t batch_at, dots_at, pieces_at;
  Source output;
};

// What one task computes.
struct ProductTile {
  int contraction = -1;
  int64_t batch = 0, part = 0;
  Range m, n;
};

// `last` is the tile that this thread ran before, and `number` is as in Run::Call.
void RunProductTask(Run& run, const SizedProduct& sized, const ProductTile& tile,
                    const ProductTile& last, int64_t number, Task& task);

// What that task reads first, where it is known.
Streams FirstStreams(Run& run, const SizedProduct& sized, const ProductTile& tile);

// What a product of one dot needs where it is a link of a chain.
struct Link {
  Range k;
  absl::Span<const xf_pointer> temporaries;
  size_t sums;              // Which of those.
  bool accumulate = false;  // Add to what the sums hold.
  bool has_b = false;       // The last tile had the same b.
};

void RunLink(Run& run, const SizedProduct& sized, const ProductTile& tile, const Link& link,
             int64_t number, Task& task);

}  // namespace crossfuse::cpu
