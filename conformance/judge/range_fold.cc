#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "crossfuse/internal/reference_parts.h"
#include "judge/range.h"

namespace crossfuse::conformance {
namespace {

using reference::FromDouble;
using reference::ToDouble;

// The most roundings that an element may meet on its way into a blocked or pairwise sum.
constexpr int64_t kBlockedRoundings = 512;

struct Format {
  int precision;
  double least_normal, largest;

  // Not 1.0L / (1 << precision), which Clang 19 miscompiles for x87.
  long double unit() const { return std::ldexp(1.0, -precision); }
};

Format FormatOf(DType dtype) {
  if (dtype == DType::kF16) return {11, 0x1p-14, 65504};
  if (dtype == DType::kBF16) return {8, FLT_MIN, 0x1.fep127};
  return dtype == DType::kF32 ? Format{24, FLT_MIN, FLT_MAX} : Format{53, DBL_MIN, DBL_MAX};
}

}  // namespace

Fold::Fold(Reduction reduction, const Order& order, Method method)
    : reduction_(reduction),
      order_(&order),
      method_(method),
      accumulator_(method == Method::kRoundingEachStep ? order.dtype()
                                                       : ComputeType(order.dtype())) {}

void Fold::Add(Range element) {
  ++count_;
  exact_ = exact_ && element.exact();
  if (order_->is_float() && element == order_->Anything()) {
    unknown_ = true;
  } else if (order_->IsNan(element.low)) {
    nan_ = true;
  } else if (reduction_ == Reduction::kMin || reduction_ == Reduction::kMax) {
    const auto better = [&](uint64_t a, uint64_t b, uint64_t of_two_zeros) {
      if (order_->is_float() && order_->Hull({a, a}, {b, b}) == order_->BothZeros()) {
        return of_two_zeros;
      }
      return (order_->Rank(a) < order_->Rank(b)) == (reduction_ == Reduction::kMin) ? a : b;
    };
    const Range zeros = order_->BothZeros();
    extreme_ = count_ == 1 ? element
                           : Range{better(extreme_.low, element.low, zeros.low),
                                   better(extreme_.high, element.high, zeros.high)};
  } else if (order_->is_float()) {
    AddFloat(element);
  }
}

void Fold::AddFloat(Range element) {
  const double low = ToDouble(order_->dtype(), element.low);
  const double high = ToDouble(order_->dtype(), element.high);
  all_negative_zero_ = all_negative_zero_ && std::signbit(low);
  if (std::isinf(low) || std::isinf(high)) {
    unknown_ = unknown_ || !element.exact();
    (low > 0 ? positive_infinity_ : negative_infinity_) = true;
    return;
  }
  const long double middle = (static_cast<long double>(low) + high) / 2;
  const long double radius = (static_cast<long double>(high) - low) / 2;
  const long double size = std::fabs(middle) + radius;
  if (low != 0) {
    const auto bits = std::bit_cast<uint64_t>(low);
    const int zeros = std::countr_zero(bits | uint64_t{1} << 52);
    lowest_bit_ = std::min(lowest_bit_, static_cast<int>(bits >> 52 & 0x7FF) - 1075 + zeros);
    if (zeros < 52) significant_bits_ += 53 - zeros;
  }
  low_sum_ += low;
  high_sum_ += high;
  magnitude_ += size;
  radius_ += radius;
  if (reduction_ == Reduction::kProd) {
    product_ *= middle;
    if (size != 0) (size > 1 ? large_factors_ : small_factors_) *= size;
    if (radius != 0) relative_ *= radius < std::fabs(middle) ? size / std::fabs(middle) : INFINITY;
  } else if (reduction_ != Reduction::kSum) {
    const long double step = middle - mean_;
    mean_ += step / count_;
    m2_ += step * (middle - mean_);
    largest_ = std::max(largest_, size);
    radius_squares_ += radius * radius;
  }
}

void Fold::AddProducts(const Totals& products) {
  const Format format = FormatOf(accumulator_);
  const long double ulp = 2 * format.unit(), least = ulp * format.least_normal;
  const auto& bits = products.bits;
  const bool fit = bits && bits->lowest >= std::ilogb(least) &&
                   (bits->most <= format.precision ||
                    products.magnitude <= std::ldexp(1.0L, bits->lowest + format.precision));
  const long double error = fit ? 0 : ulp * products.magnitude + least * products.count;
  count_ += products.count;
  all_negative_zero_ = false;
  if (bits) lowest_bit_ = std::min(lowest_bit_, bits->lowest);
  low_sum_ += products.low - error;
  high_sum_ += products.high + error;
  magnitude_ += products.magnitude + error;
  radius_ += (products.high - products.low) / 2 + error;
}

long double Fold::Roundings() const {
  const int64_t most = std::max<int64_t>(count_ - 1, 0);
  if (method_ == Method::kMatrixUnit || method_ == Method::kFlushingUnit) return 2 * most;
  return method_ == Method::kBlocked ? std::min(most, kBlockedRoundings) : most;
}

Range Fold::Around(long double center, long double radius) const {
  if (!std::isfinite(radius)) return order_->Anything();
  return {FromDouble(order_->dtype(), static_cast<double>(center - radius)),
          FromDouble(order_->dtype(), static_cast<double>(center + radius))};
}

Range Fold::Sum() const {
  const Format format = FormatOf(accumulator_);
  // Multiples of one power of two add without error while the total has few enough bits.
  const bool exact = radius_ == 0 && magnitude_ <= std::ldexp(1.0L, lowest_bit_ + format.precision);
  long double error = exact ? 0 : magnitude_ * std::expm1(Roundings() * std::log1p(format.unit()));
  if (method_ == Method::kFlushingUnit &&
      (radius_ > 0 || lowest_bit_ < std::ilogb(format.least_normal))) {
    error += 2.0L * count_ * format.least_normal;
  }
  if (magnitude_ + error > format.largest) return order_->Anything();
  if (positive_infinity_ || negative_infinity_) {
    return Around((positive_infinity_ ? INFINITY : 0) - (negative_infinity_ ? INFINITY : 0), 0);
  }
  // Whether negative zeros sum to one depends on whether the sum starts from +0.
  if (magnitude_ == 0 && count_ > 0 && all_negative_zero_) return order_->BothZeros();
  // Each end has its own sum, since one may be too small to survive beside the other.
  const Range range = {Around(low_sum_, error).low, Around(high_sum_, error).high};
  return range.low == 0 && all_negative_zero_ && count_ > 0
             ? order_->Hull(range, order_->BothZeros())
             : range;
}

Range Fold::Product(uint64_t value) const {
  const Format format = FormatOf(accumulator_);
  // In some order, a partial product would overflow or lose bits.
  if (large_factors_ > format.largest / 2 || small_factors_ < 2 * relative_ * format.least_normal) {
    return order_->Anything();
  }
  if (positive_infinity_ || negative_infinity_ || product_ == 0) {
    if (exact_) return {value, value};
    return positive_infinity_ || negative_infinity_ ? order_->Anything() : order_->BothZeros();
  }
  const int64_t roundings = relative_ == 1 && significant_bits_ <= format.precision ? 0 : count_;
  const long double growth = relative_ * std::pow(1 + format.unit(), roundings);
  return growth > 1.5 ? order_->Anything() : Around(product_, std::fabs(product_) * (growth - 1));
}

// The budget is that of a stable method: it grows with mean / deviation, but not with its square.
Range Fold::Moment(uint64_t value) const {
  const Format format = FormatOf(accumulator_);
  if (nan_ || positive_infinity_ || negative_infinity_) {
    return reduction_ == Reduction::kM2 ? Range{value, value} : order_->Anything();
  }
  if (count_ == 0) return {value, value};
  if (4 * count_ * largest_ * largest_ > format.largest) return order_->Anything();
  const long double unit = (Roundings() + 4) * format.unit();
  const long double underflow = 4 * count_ * format.unit() * format.least_normal;
  if (reduction_ == Reduction::kMean) {
    return Around(mean_, radius_ / count_ + unit * largest_ + underflow);
  }
  // The root of M2 is a norm, so it moves no further than the elements do.
  const long double slip = (std::log2(static_cast<long double>(count_)) + 4) * format.unit();
  const long double moved = std::sqrt(radius_squares_) + slip * largest_ * std::sqrt(count_);
  return Around(m2_, unit * m2_ + 2 * std::sqrt(m2_) * moved + moved * moved + underflow);
}

Range Fold::Result(uint64_t value) const {
  if (unknown_) return order_->Anything();
  if (reduction_ == Reduction::kMean || reduction_ == Reduction::kM2) return Moment(value);
  if (nan_) return {value, value};
  if (reduction_ == Reduction::kMin || reduction_ == Reduction::kMax) return extreme_;
  if (!order_->is_float()) return exact_ ? Range{value, value} : order_->Anything();
  return reduction_ == Reduction::kSum ? Sum() : Product(value);
}

}  // namespace crossfuse::conformance
