#include "judge/range_contract.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "crossfuse/internal/reference_parts.h"

namespace crossfuse::conformance {
namespace {

using reference::ToDouble;

// A shorter sum is bounded term by term, which is slow but follows the sign of every zero.
constexpr int64_t kLongSum = 16;
constexpr int16_t kBitOfZero = 1 << 12;

struct Bits {
  int16_t lowest = kBitOfZero;
  int count = 0;
};

// Where the set bits of a finite number lie.
Bits BitsOf(double x) {
  constexpr int kDigits = std::numeric_limits<double>::digits;
  if (x == 0) return {};
  int exponent = 0;
  const auto digits =
      static_cast<uint64_t>(std::ldexp(std::frexp(std::fabs(x), &exponent), kDigits));
  const int count = kDigits - std::countr_zero(digits);
  return {static_cast<int16_t>(exponent - count), count};
}

// Adds the zero that a subnormal end may be taken for.
Range OrFlushed(Range range, const Order& order) {
  for (const uint64_t end : {range.low, range.high}) {
    const double x = ToDouble(order.dtype(), end);
    if (x == 0 || std::isnan(x) || std::fabs(x) >= std::numeric_limits<float>::min()) continue;
    const uint64_t zero = reference::FromDouble(order.dtype(), std::copysign(0.0, x));
    range = order.Hull(range, {zero, zero});
  }
  return range;
}

}  // namespace

ContractionRule::Operand::Operand(const Factors& factors, const Order& order)
    : rows(factors.low.sizes[0] * factors.low.sizes[1]) {
  const DType own = factors.low.dtype;
  const PointwiseRule widen(Op::kCast, own, order.dtype(), false);
  for (int64_t i = 0, count = factors.low.numel(); i < count; ++i) {
    Range range = {reference::LoadBits(factors.low.data(), ByteSize(own), i),
                   reference::LoadBits(factors.high.data(), ByteSize(own), i)};
    if (own != order.dtype()) range = widen({range, {}, {}});
    if (own == DType::kBF16) range = OrFlushed(range, order);
    ranges.push_back(range);
    Row& row = rows[i / factors.low.sizes[2]];
    row.exact = row.exact && range.exact();
    row.known = row.known && range != order.Anything();
    if (!order.is_float()) continue;
    low.push_back(ToDouble(order.dtype(), range.low));
    high.push_back(ToDouble(order.dtype(), range.high));
    row.finite = row.finite && std::isfinite(low.back()) && std::isfinite(high.back());
    const Bits bits = row.finite ? BitsOf(low.back()) : Bits();
    lowest_bit.push_back(bits.lowest);
    row.significant_bits = std::max(row.significant_bits, bits.count);
  }
}

ContractionRule::ContractionRule(const Factors& a, const Factors& b, DType result)
    : result_(result),
      method_(a.low.dtype == DType::kBF16 ? Fold::Method::kFlushingUnit
                                          : Fold::Method::kMatrixUnit),
      order_(AccumulatorType(a.low.dtype)),
      multiply_(Op::kMul, order_.dtype(), order_.dtype(), false),
      narrow_(Op::kCast, order_.dtype(), result, false),
      m_(a.low.sizes[1]),
      n_(b.low.sizes[1]),
      k_(a.low.sizes[2]),
      a_(a, order_),
      b_(b, order_) {}

Range ContractionRule::Term(Range a, Range b) const {
  const Range rounded = multiply_({a, b, {}});
  if (order_.IsNan(rounded.low)) return rounded;
  if (a.exact() && b.exact()) {
    const auto number = [&](Range x) { return ToDouble(order_.dtype(), x.low); };
    if (std::isinf(number(a)) || std::isinf(number(b)) ||
        std::fma(number(a), number(b), -number(rounded)) == 0) {
      return rounded;
    }
  }
  return {order_.Unrank(order_.Rank(rounded.low) - 1),
          order_.Unrank(order_.Rank(rounded.high) + 1)};
}

// Of finite factors. Wide has so many more digits than the accumulator that its errors do not show.
template <typename Wide>
Fold::Totals ContractionRule::AddUp(int64_t row, int64_t column) const {
  const Row &left = a_.rows[row], &right = b_.rows[column];
  const int64_t i = row * k_, j = column * k_;
  Wide low = 0, high = 0, magnitude = 0;
  if (!left.exact || !right.exact) {
    for (int64_t t = 0; t < k_; ++t) {
      const Wide a = a_.low[i + t], b = a_.high[i + t], c = b_.low[j + t], d = b_.high[j + t];
      const Wide least = std::min(std::min(a * c, a * d), std::min(b * c, b * d));
      const Wide most = std::max(std::max(a * c, a * d), std::max(b * c, b * d));
      low += least;
      high += most;
      magnitude += std::max(-least, most);
    }
    return {.count = k_, .low = low, .high = high, .magnitude = magnitude};
  }
  int lowest_bit = kBitOfZero;
  for (int64_t t = 0; t < k_; ++t) {
    const Wide term = static_cast<Wide>(a_.low[i + t]) * b_.low[j + t];
    low += term;
    magnitude += std::fabs(term);
    lowest_bit = std::min(lowest_bit, a_.lowest_bit[i + t] + b_.lowest_bit[j + t]);
  }
  return {.count = k_,
          .low = low,
          .high = low,
          .magnitude = magnitude,
          .bits = Fold::Totals::Bits{lowest_bit, left.significant_bits + right.significant_bits}};
}

Range ContractionRule::operator()(int64_t position, uint64_t value) const {
  const int64_t row = position / n_, column = row / m_ * n_ + position % n_;
  const Row &left = a_.rows[row], &right = b_.rows[column];
  if (!order_.is_float() && left.exact && right.exact) return {value, value};
  if (!order_.is_float() || !left.known || !right.known) return Order(result_).Anything();

  Fold fold(Reduction::kSum, order_, method_);
  Fold::Totals totals;
  if (k_ >= kLongSum && left.finite && right.finite) {
    totals = order_.dtype() == DType::kF32 ? AddUp<double>(row, column)
                                           : AddUp<long double>(row, column);
  }
  if (totals.magnitude > 0) {
    fold.AddProducts(totals);
  } else {
    for (int64_t t = 0; t < k_; ++t) {
      fold.Add(Term(a_.ranges[row * k_ + t], b_.ranges[column * k_ + t]));
    }
  }
  const Range sum = fold.Result(reference::FromDouble(order_.dtype(), ToDouble(result_, value)));
  return result_ == order_.dtype() ? sum : narrow_({sum, {}, {}});
}

}  // namespace crossfuse::conformance
