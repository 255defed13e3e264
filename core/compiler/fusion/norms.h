// Finds the norms that their products should compute. With few rows, a launch for the norm would
// cost more than that each block of the products repeats it, as dots over the products' own terms:
//
//   %2 = reduce sum (mul %x %x)          none of these is a root, and %x is one
//   %5 = mul %x (broadcast (rsqrt %2))
//   %6 = contract %5 %q                  each of these computes %2 and %5
//   %7 = contract %5 %k
#pragma once

#include <cstdint>
#include <vector>

#include "compiler/compiler.h"
#include "compiler/ir/dag.h"

namespace crossfuse {

enum class NormPart : uint8_t {
  kNone,
  kInside,  // A statistic, or what is computed from one.
  kInput,   // What is normalized.
};

// One entry for each node. No norm has a node whose origin is in `stored`.
std::vector<NormPart> FindNorms(const Dag& dag, int64_t most_rows, const std::set<int>& stored);

}  // namespace crossfuse
