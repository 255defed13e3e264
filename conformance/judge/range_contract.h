// The values that a correct device may give for the elements of a contraction.
#pragma once

#include <cstdint>
#include <vector>

#include "crossfuse/tensor.h"
#include "judge/range.h"

namespace crossfuse::conformance {

// The ends of an operand's ranges, each as a row-major [batches, rows, terms of each sum].
struct Factors {
  Tensor low, high;
};

// An element is a sum of products, each rounded or not, added in any order as a matrix unit does.
class ContractionRule {
 public:
  ContractionRule(const Factors& a, const Factors& b, DType result);

  // Of the element at this row-major position, for which the reference gives `value`.
  Range operator()(int64_t position, uint64_t value) const;

 private:
  Range Term(Range a, Range b) const;

  DType result_;
  Order order_;  // Of the accumulator.
  PointwiseRule multiply_;
  int64_t m_, n_, k_;
  std::vector<Range> a_, b_;  // In the accumulator's type.
};

}  // namespace crossfuse::conformance
