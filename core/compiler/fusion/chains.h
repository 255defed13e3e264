// Finds attention, however it is written: a shallow product, then ops that keep its elements, and
// then a product that sums over them. What lies between the two is never a root. Each kernel that
// needs it computes it again, so nothing of the size of queries by keys is stored.
//
//   %2 = contract %q %k            scores
//   %4 = select %3, %2, -inf       scores; %3 goes with them, if it is cheap or large
//   %5 = reduce max %4             a root, which computes %2 and %4, as do the sum and %9
//   ...
//   %9 = contract %8 %v            a root
//
// Fusion then merges the roots that run the same way through the scores. A forward pass becomes one
// kernel, and a backward pass two: one for the queries' gradient, and one for the keys' and
// values'.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "compiler/ir/dag.h"

namespace crossfuse {

enum class ChainPart : uint8_t {
  kNone,
  kScores,  // The first product, or what is computed from it.
  kMask,    // Anything else that is as large as one matrix of scores, and goes into them.
};

// A scatter that adds up this many scores ends a chain too. Fewer are quicker to store.
inline constexpr double kFewestScatteredScores = 1 << 23;

// For each node, whether its elements come from those of a product that could start a chain.
std::vector<bool> FindScores(const Dag& dag);

// One entry for each node. No scores are made of a node whose origin is in `stored`.
std::vector<ChainPart> FindChains(const Dag& dag, const std::set<int>& stored);

}  // namespace crossfuse
