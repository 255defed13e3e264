// The values that a correct device may give for the results of a softmax contraction.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "judge/range.h"

namespace crossfuse::conformance {

// One batch of the values, by columns.
class WeighedValues {
 public:
  // `ranges` is a row-major [keys, width].
  WeighedValues(absl::Span<const Range> ranges, int64_t width, DType dtype);

  struct Column {
    std::vector<double> low, high;  // Both are NaN where an element may be anything.
    std::vector<bool> is_exact;
    bool is_finite = true;
  };

  DType dtype() const { return dtype_; }
  const Column& operator[](int64_t e) const { return columns_[e]; }

 private:
  DType dtype_;
  std::vector<Column> columns_;
};

// One row. A device may find its maximum as it goes, and rescale its sums at any key. It may round
// each weight to the values' type, and adds the terms as it does those of a contraction.
class SoftmaxRule {
 public:
  // The scores are those that have a term, which are the first of the row.
  SoftmaxRule(absl::Span<const Range> scores, DType dtype);

  Range LogSumExp() const;
  Range Output(const WeighedValues& values, int64_t e) const;

 private:
  enum class Kind : uint8_t { kWeights, kMasked, kNan, kUnknown };

  template <typename Wide>
  Range Mean(const WeighedValues::Column& column, DType values) const;
  Range NotFinite(const WeighedValues::Column& column, DType values) const;
  Range Between(long double low, long double high) const;
  long double Roundings() const;

  Order order_;
  Kind kind_ = Kind::kWeights;
  // The ends of each weight, with the greatest possible score as 1, and their sums.
  std::vector<double> low_, high_;
  std::vector<bool> is_masked_;
  long double low_total_ = 0, high_total_ = 0;
  long double least_log_sum_ = 0, most_log_sum_ = 0;
};

}  // namespace crossfuse::conformance
