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
// Where the operands are bf16, any subnormal number on the way may be flushed to zero.
class ContractionRule {
 public:
  ContractionRule(const Factors& a, const Factors& b, DType result);

  // Of the element at this row-major position, for which the reference gives `value`.
  Range operator()(int64_t position, uint64_t value) const;

 private:
  // What holds for all the factors of one row.
  struct Row {
    bool exact = true, finite = true, known = true;
    int significant_bits = 0;  // The most that one has.
  };

  // An operand in the accumulator's type.
  struct Operand {
    Operand(const Factors& factors, const Order& order);

    std::vector<Row> rows;
    std::vector<Range> ranges;
    // For floats: the ranges' ends, and the power of two of which each low end is a multiple.
    std::vector<double> low, high;
    std::vector<int16_t> lowest_bit;
  };

  Range Term(Range a, Range b) const;
  template <typename Wide>
  Fold::Totals AddUp(int64_t row, int64_t column) const;

  DType result_;
  Fold::Method method_;
  Order order_;  // Of the accumulator.
  PointwiseRule multiply_, narrow_;
  int64_t m_, n_, k_;
  Operand a_, b_;
};

}  // namespace crossfuse::conformance
