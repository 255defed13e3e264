#include <algorithm>
#include <cmath>

#include "absl/container/inlined_vector.h"
#include "crossfuse/internal/reference_parts.h"
#include "judge/range.h"

namespace crossfuse::conformance {

using reference::FromDouble;
using reference::ToDouble;

Order::Order(DType dtype)
    : dtype_(dtype),
      is_float_(IsFloat(dtype)),
      sign_(uint64_t{1} << (BitWidth(dtype) - 1)),
      anything_{Literal::Lowest(dtype).bits, Literal::Highest(dtype).bits} {}

int64_t Order::Rank(uint64_t bits) const {
  if (!is_float_) return reference::ToInt(dtype_, bits);
  const auto magnitude = static_cast<int64_t>(bits & ~sign_);
  return (bits & sign_) != 0 ? -1 - magnitude : magnitude;
}

uint64_t Order::Unrank(int64_t rank) const {
  rank = std::clamp(rank, Rank(anything_.low), Rank(anything_.high));
  if (!is_float_) return reference::FromInt(dtype_, rank);
  return rank < 0 ? sign_ | (-1 - rank) : rank;
}

bool Order::Contains(Range range, uint64_t bits) const {
  if (IsNan(bits)) return range == anything_ || IsNan(range.low);
  return Rank(range.low) <= Rank(bits) && Rank(bits) <= Rank(range.high);
}

Range Order::Hull(Range a, Range b) const {
  if (a == b) return a;
  if (IsNan(a.low) || IsNan(b.low)) return anything_;
  return {Rank(a.low) < Rank(b.low) ? a.low : b.low, Rank(a.high) > Rank(b.high) ? a.high : b.high};
}

PointwiseRule::PointwiseRule(Op op, DType dtype, DType result, bool known_nans)
    : info_(Info(op)),
      in_(dtype),
      out_(result),
      wide_(ComputeType(dtype)),
      known_nans_(known_nans) {}

bool PointwiseRule::preserves_exactness() const {
  if (!in_.is_float()) return true;
  if (info_.op == Op::kBitcast || info_.op == Op::kCopysign) return known_nans_;
  return info_.ulp == 0 && info_.op != Op::kMin && info_.op != Op::kMax;
}

// The bound applies in f32 or f64, before a narrower type rounds the result.
Range PointwiseRule::Approximate(const Point& point) const {
  const DType wide = wide_.dtype();
  Point widened = {};
  bool special_operand = false;
  for (int k = 0; k < info_.arity; ++k) {
    const double x = ToDouble(in_.dtype(), point[k]);
    widened[k] = FromDouble(wide, x);
    special_operand = special_operand || x == 0 || !std::isfinite(x);
  }
  const uint64_t result = *reference::Apply(info_.op, wide, wide, widened);
  const double y = ToDouble(wide, result);
  const auto narrow = [&](uint64_t bits) { return FromDouble(out_.dtype(), ToDouble(wide, bits)); };
  // IEEE 754 fixes such results as exp(0), log(0) and tanh(inf).
  if (std::isnan(y) || (special_operand && (y == 0 || std::fabs(y) == 1 || std::isinf(y)))) {
    return {narrow(result), narrow(result)};
  }
  if (info_.op == Op::kLgamma && ToDouble(wide, widened[0]) < 0 && std::fabs(y) < 16) {
    const double ulp = ToDouble(wide, FromDouble(wide, 16) + 1) - 16;
    return {narrow(FromDouble(wide, y - info_.ulp * ulp)),
            narrow(FromDouble(wide, y + info_.ulp * ulp))};
  }
  const int64_t rank = wide_.Rank(result);
  int64_t low = rank - info_.ulp, high = rank + info_.ulp;
  // An error never changes the sign, but the sign of lgamma's zeros is not agreed.
  if (info_.op != Op::kLgamma) {
    if (rank >= 0) low = std::max<int64_t>(low, 0);
    if (rank < 0) high = std::min<int64_t>(high, -1);
  }
  return {narrow(wide_.Unrank(low)), narrow(wide_.Unrank(high))};
}

Range PointwiseRule::AtPoint(const Point& point) const {
  const Op op = info_.op;
  if (in_.is_float()) {
    if (info_.ulp > 0) return Approximate(point);
    if (!known_nans_ && (op == Op::kBitcast || op == Op::kCopysign) &&
        in_.IsNan(point[info_.arity - 1])) {
      return out_.Anything();
    }
    if ((op == Op::kMin || op == Op::kMax) &&
        in_.Hull({point[0], point[0]}, {point[1], point[1]}) == in_.BothZeros()) {
      return in_.BothZeros();
    }
  }
  const std::optional<uint64_t> result = reference::Apply(op, in_.dtype(), out_.dtype(), point);
  return result ? Range{*result, *result} : out_.Anything();
}

// Whether the op's extremes lie at the ends of its operands' ranges, or at a zero within them.
bool PointwiseRule::IsMonotonic(const std::array<Range, 3>& operands) const {
  const Range x = operands[0];
  if (!in_.is_float()) {
    return info_.op == Op::kLt || info_.op == Op::kLe || info_.op == Op::kMin ||
           info_.op == Op::kMax || in_.dtype() == DType::kBool ||
           (info_.op == Op::kCast && out_.is_float());
  }
  const double low = ToDouble(in_.dtype(), x.low), high = ToDouble(in_.dtype(), x.high);
  switch (info_.op) {
    case Op::kBitcast:
    case Op::kRem: return false;
    case Op::kCast:  // The narrow integers wrap.
      return !IsInteger(out_.dtype()) || BitWidth(out_.dtype()) >= 32 ||
             std::trunc(low) == std::trunc(high);
    case Op::kPow: return !std::signbit(low) || operands[1].exact();
    case Op::kTan: return high - low < 1 && std::tan(low) <= std::tan(high);
    case Op::kLgamma:  // Its minimum is at 1.4616.
      return low > 1.47 || (low > 0 && high < 1.46);
    default: return true;
  }
}

Range PointwiseRule::AtCorners(const std::array<Range, 3>& operands) const {
  std::array<absl::InlinedVector<uint64_t, 4>, 3> samples;
  for (int k = 0; k < 3; ++k) {
    const Range x = operands[k];
    samples[k].push_back(x.low);
    if (x.exact()) continue;
    samples[k].push_back(x.high);
    if (in_.is_float() && in_.Rank(x.low) < 0 && in_.Rank(x.high) >= 0) {
      samples[k].insert(samples[k].end(), {in_.BothZeros().low, in_.BothZeros().high});
    }
  }
  std::optional<Range> hull;
  for (const uint64_t a : samples[0]) {
    for (const uint64_t b : samples[1]) {
      for (const uint64_t c : samples[2]) {
        const Range corner = AtPoint({a, b, c});
        hull = hull ? out_.Hull(*hull, corner) : corner;
      }
    }
  }
  // NaNs at both ends say nothing of the middle, as with acos.
  return out_.IsNan(hull->low) ? out_.Anything() : *hull;
}

// Between two points, sin and cos stray from the chord by at most an eighth of the distance
// squared.
Range PointwiseRule::Periodic(Range x) const {
  const DType dtype = in_.dtype();
  const double width = ToDouble(dtype, x.high) - ToDouble(dtype, x.low);
  if (!std::isfinite(width)) return out_.Anything();
  const Range ends = out_.Hull(AtPoint({x.low}), AtPoint({x.high}));
  const double stray = std::min(width * width / 8, 2.0);
  return {out_.Unrank(out_.Rank(FromDouble(dtype, ToDouble(dtype, ends.low) - stray)) - 1),
          out_.Unrank(out_.Rank(FromDouble(dtype, ToDouble(dtype, ends.high) + stray)) + 1)};
}

Range PointwiseRule::operator()(const std::array<Range, 3>& operands) const {
  const auto [a, b, c] = operands;
  const Op op = info_.op;
  if (op == Op::kSelect) return !a.exact() ? out_.Hull(b, c) : a.low != 0 ? b : c;
  if (a.exact() && b.exact() && c.exact()) return AtPoint({a.low, b.low, c.low});
  if (in_.is_float() && std::ranges::count(operands, in_.Anything()) > 0) return out_.Anything();
  if (op == Op::kEq || op == Op::kNe) {
    const auto less = [&](uint64_t x, uint64_t y) {
      return reference::Apply(Op::kLt, in_.dtype(), DType::kBool, {x, y}) == 1;
    };
    const bool apart = less(a.high, b.low) || less(b.high, a.low);
    const bool single = !less(a.low, a.high) && !less(b.low, b.high);
    return apart || single ? AtPoint({a.low, b.low}) : out_.Anything();
  }
  if (op == Op::kSin || op == Op::kCos) return Periodic(a);
  return IsMonotonic(operands) ? AtCorners(operands) : out_.Anything();
}

}  // namespace crossfuse::conformance
