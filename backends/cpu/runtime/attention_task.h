// A chain at the sizes of one launch, and what one thread does with its tasks.
#pragma once

#include <vector>

#include "runtime/product_task.h"

namespace crossfuse::cpu {

struct SizedTile {
  int64_t at;  // From the start of its home.
  int64_t bytes, query_stride, key_stride;
};

struct SizedAttention {
  Range KeysOf(int64_t part) const;

  int64_t batch, queries, keys, blocks, segment, parts, sharing;
  int64_t tiles_at, pieces_at;
  // A state is the tiles whose home is a segment. The scratch memory has room for two, and the
  // workspace for one from each part of each task.
  int64_t state_bytes, states_at, parts_at;
  int64_t threaded;
};

class AttentionWorker {
 public:
  AttentionWorker(Run& run, const table::AttentionT& table, const SizedAttention& sized,
                  const SizedProduct* products, Task& task);

  // The calls that follow are for this block of queries.
  void Start(int64_t number);
  // Leaves in `state` what its queries gain from one part of the keys.
  void Attend(int64_t part, char* state);
  void Merge(char* state, char* later);
  void Finish(char* state);

 private:
  void Place(char* segment, char* total, int64_t first_key);
  void Call(int piece, Range keys);
  void Multiply(const table::Link& link, Range keys, bool sums, bool first);
  Range Hull(int piece, Range keys);
  Range FindKeys(Range keys);
  bool IsModerate(Range keys);

  Run& run_;
  const table::AttentionT& t_;
  const SizedAttention& s_;
  const SizedProduct* const products_;
  Task& task_;
  absl::InlinedVector<xf_pointer, 24> temporaries_;
  int64_t number_ = 0, batch_ = 0;
  Range queries_;
  // What is known of the last mask for each block of queries, and of the last matrix's operands.
  struct Known {
    int64_t mask = -1;
    Range keys;
  };
  std::vector<Known> hulls_;
  int64_t checked_batch_ = -1;
  bool moderate_ = false;
};

}  // namespace crossfuse::cpu
