// What the chooser and the emitter of Attention both need to know of a chain (section/chain.h).
// It may have no sums, as when only the maximum of each row of scores is wanted.
#pragma once

#include <optional>
#include <vector>

#include "crossfuse/section/chain.h"
#include "crossfuse/section/masks.h"
#include "simt/schedule/uses.h"

namespace crossfuse::simt {

struct AttentionForm {
  // What a dot reads from shared memory, as a matrix of lines by columns.
  struct Operand {
    int32_t value = 0;
    Axes lines;    // The queries or the keys.
    Axes columns;  // The terms of a score, or the features.
    bool of_keys = true;
    bool of_sum = false;
    int same_as = -1;  // An earlier operand that loads the same matrix, as a backward pass has.
  };

  SectionFacts
      facts;    // With the mask's instructions, and an online softmax where there can be one.
  Chain chain;  // The queries along which a diagonal runs are its slowest.
  std::optional<Mask> mask;
  // Those of the queries and of the keys for each score, and then the values of each sum.
  std::vector<Operand> operands;

  static std::optional<AttentionForm> Read(const SectionFacts& facts);

  const Operand& Queries(int score) const { return operands[2 * score]; }
  int ValuesOf(int sum) const { return 2 * static_cast<int>(chain.scores.size()) + sum; }
  // The sums that are wanted, which a softmax's is not if only its log-sum-exp is stored.
  int CountSums() const { return static_cast<int>(operands.size()) - ValuesOf(0); }
  Guard guard() const {
    return chain.sums.empty() ? Guard() : facts.section().stages[chain.sums[0].stage].guard;
  }
  // Whether the guard is linear in one axis of keys and in the slowest of the queries.
  bool HasDiagonal() const;

  // What is computed for each score, and the stores that have a value for each feature or each row.
  std::vector<int32_t> ScoreValues() const;
  std::vector<int> FeatureStores() const;
  std::vector<int> RowStores() const;
  std::vector<VectorUse> Uses(const Attention& schedule) const;

  // The unit that does all the scores, and that which does all the sums. Null stands for FMAs.
  struct Units {
    const MatrixUnit *scores = nullptr, *sums = nullptr;
    const MatrixUnit* either() const { return scores != nullptr ? scores : sums; }
  };
  Units FindUnits(absl::Span<const MatrixUnit> units) const;
};

// Where everything is in a block's shared memory, in bytes.
struct AttentionMemory {
  AttentionMemory(const AttentionForm& form, const Attention& schedule,
                  absl::Span<const MatrixUnit> units);

  struct Tile {
    DType dtype;
    Offset size;
    int start = 0;  // Of its first copy. Those of the keys have one for each stage.
    int bytes() const { return size.row * size.column * ByteSize(dtype); }
  };
  std::vector<Tile> operands;
  std::vector<Tile> weights;  // For each sum, unless they can stay in registers.
  std::vector<Tile> sums;     // A chunk of the features of each, after the last keys.
  int stage_bytes = 0;        // From one copy of the keys' operands to the next.
  int bytes = 0;
};

}  // namespace crossfuse::simt
