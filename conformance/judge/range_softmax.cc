#include "judge/range_softmax.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "crossfuse/internal/reference_parts.h"

namespace crossfuse::conformance {
namespace {

using reference::FromDouble;
using reference::ToDouble;

// In roundings. Each term may meet two additions, and each key may bring a rescaling.
constexpr int kRoundingsPerKey = 4, kFixedRoundings = 16;
// The difference from the maximum is rounded, and may be multiplied to change exp's base. Each such
// error grows with the difference.
constexpr int kRoundingsOfDifference = 4;

struct Format {
  double unit;  // The relative error of a rounding.
  double lost;  // What a small number may lose, by rounding or by being taken for zero.
};

Format FormatOf(DType dtype) {
  if (dtype == DType::kF16) return {0x1p-11, 0x1p-25};
  if (dtype == DType::kBF16) return {0x1p-8, FLT_MIN};
  return dtype == DType::kF32 ? Format{0x1p-24, 2 * FLT_MIN} : Format{0x1p-53, 2 * DBL_MIN};
}

long double LogSumExpOf(const std::vector<double>& scores) {
  const long double peak = std::ranges::max(scores);
  long double total = 0;
  for (const double score : scores) total += std::exp(score - peak);
  return peak + std::log(total);
}

}  // namespace

WeighedValues::WeighedValues(absl::Span<const Range> ranges, int64_t width, DType dtype)
    : dtype_(dtype), columns_(width) {
  const Range anything = Order(dtype).Anything();
  for (size_t i = 0; i < ranges.size(); ++i) {
    Column& column = columns_[i % width];
    const Range range = ranges[i];
    column.low.push_back(range == anything ? NAN : ToDouble(dtype, range.low));
    column.high.push_back(range == anything ? NAN : ToDouble(dtype, range.high));
    column.is_exact.push_back(range.exact());
    column.is_finite &= std::isfinite(column.low.back()) && std::isfinite(column.high.back());
  }
}

SoftmaxRule::SoftmaxRule(absl::Span<const Range> scores, DType dtype) : order_(dtype) {
  std::vector<double> low, high;
  double least_peak = -INFINITY, peak = -INFINITY;
  for (const Range score : scores) {
    low.push_back(ToDouble(dtype, score.low));
    high.push_back(ToDouble(dtype, score.high));
    if (!(high.back() < INFINITY) && kind_ != Kind::kNan) {
      kind_ = score.exact() ? Kind::kNan : Kind::kUnknown;
    }
    least_peak = std::max(least_peak, low.back());
    peak = std::max(peak, high.back());
  }
  if (kind_ == Kind::kWeights && std::isinf(least_peak)) {
    kind_ = std::isinf(peak) ? Kind::kMasked : Kind::kUnknown;
  }
  if (kind_ != Kind::kWeights) return;

  least_log_sum_ = LogSumExpOf(low);
  most_log_sum_ = LogSumExpOf(high);
  const long double slip = kRoundingsOfDifference * FormatOf(dtype).unit;
  for (size_t j = 0; j < scores.size(); ++j) {
    const long double least = static_cast<long double>(low[j]) - peak;
    const long double most = static_cast<long double>(high[j]) - peak;
    low_total_ += low_.emplace_back(std::exp(least * (1 + slip)));
    high_total_ += high_.emplace_back(std::exp(most * (1 - slip)));
    is_masked_.push_back(std::isinf(high[j]));
  }
}

long double SoftmaxRule::Roundings() const {
  return (kRoundingsPerKey * low_.size() + kFixedRoundings) * FormatOf(order_.dtype()).unit;
}

Range SoftmaxRule::Between(long double low, long double high) const {
  const Range range = {FromDouble(order_.dtype(), static_cast<double>(low)),
                       FromDouble(order_.dtype(), static_cast<double>(high))};
  return low <= 0 && high >= 0 ? order_.Hull(range, order_.BothZeros()) : range;
}

Range SoftmaxRule::LogSumExp() const {
  if (kind_ == Kind::kUnknown) return order_.Anything();
  if (kind_ != Kind::kWeights) {
    const uint64_t only = FromDouble(order_.dtype(), kind_ == Kind::kNan ? NAN : -INFINITY);
    return {only, only};
  }
  // The last addition rounds as Between does.
  return Between(least_log_sum_ - Roundings(), most_log_sum_ + Roundings());
}

Range SoftmaxRule::Output(const WeighedValues& values, int64_t e) const {
  if (kind_ == Kind::kUnknown) return order_.Anything();
  if (kind_ != Kind::kWeights) {
    const uint64_t only = FromDouble(order_.dtype(), kind_ == Kind::kNan ? NAN : 0);
    return {only, only};
  }
  if (!values[e].is_finite) return NotFinite(values[e], values.dtype());
  return order_.dtype() == DType::kF32 ? Mean<double>(values[e], values.dtype())
                                       : Mean<long double>(values[e], values.dtype());
}

// The sum of the terms whose values are not finite, if every device must agree on it.
Range SoftmaxRule::NotFinite(const WeighedValues::Column& column, DType values) const {
  double sum = 0;
  bool is_certain = true;
  for (size_t j = 0; j < column.low.size(); ++j) {
    const double value = column.low[j];
    if (std::isfinite(value) && std::isfinite(column.high[j])) continue;
    if (j < low_.size() && column.is_exact[j] && (std::isnan(value) || is_masked_[j])) {
      sum = NAN;
    } else if (j < low_.size() && column.is_exact[j] && low_[j] > 4 * FormatOf(values).lost) {
      sum += value;
    } else {
      is_certain = false;
    }
  }
  // Large finite values may overflow to the other infinity.
  for (const auto& ends : {column.low, column.high}) {
    for (const double x : ends) is_certain &= !std::isfinite(x) || std::fabs(x) < 0x1p90;
  }
  const uint64_t only = FromDouble(order_.dtype(), sum);
  return is_certain || std::isnan(sum) ? Range{only, only} : order_.Anything();
}

// Wide has so many more digits than the result that its errors do not show.
template <typename Wide>
Range SoftmaxRule::Mean(const WeighedValues::Column& column, DType values) const {
  const size_t count = low_.size();
  Wide center = 0, weighted_size = 0, total_size = 0;
  double least = INFINITY, most = -INFINITY;
  for (size_t j = 0; j < count; ++j) {
    const Wide size = std::max(-column.low[j], column.high[j]);
    center += static_cast<Wide>(high_[j]) * column.low[j];
    weighted_size += high_[j] * size;
    total_size += size;
    least = std::min(least, column.low[j]);
    most = std::max(most, column.high[j]);
  }
  if (total_size > (order_.dtype() == DType::kF32 ? FLT_MAX : DBL_MAX) / 2) {
    return order_.Anything();
  }
  // An error in a weight moves the mean only by as much as its value differs from that mean.
  center /= static_cast<Wide>(high_total_);
  Wide below = 0, above = 0;
  for (size_t j = 0; j < count; ++j) {
    const Wide down = column.low[j] - center, up = column.high[j] - center;
    below += std::min(low_[j] * down, high_[j] * down);
    above += std::max(low_[j] * up, high_[j] * up);
  }
  // Where the scores' ranges are wide, the quotients are infinite or NaN, and the ends are taken.
  const long double low = std::fmax(least, center + std::min<Wide>(below, 0) / low_total_);
  const long double high = std::fmin(most, center + std::max<Wide>(above, 0) / low_total_);
  const long double size = std::fmin(std::max(-least, most), weighted_size / low_total_);

  const Format own = FormatOf(order_.dtype()), narrow = FormatOf(values);
  const double rounding = values == order_.dtype() ? 0 : 2 * narrow.unit;
  const long double error = (Roundings() + rounding) * size +
                            narrow.lost * (total_size + count * size) + 4 * own.lost * count;
  return Between(low - error, high + error);
}

}  // namespace crossfuse::conformance
