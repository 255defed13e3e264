#include "judge/range_contract.h"

#include <cmath>

#include "crossfuse/internal/reference_parts.h"

namespace crossfuse::conformance {
namespace {

Range Convert(Range x, DType from, DType to) {
  return from == to ? x : PointwiseRule(Op::kCast, from, to, false)({x, {}, {}});
}

std::vector<Range> Widen(const Factors& x, DType wide) {
  const int bytes = ByteSize(x.low.dtype);
  std::vector<Range> ranges;
  for (int64_t i = 0, count = x.low.numel(); i < count; ++i) {
    const Range range = {reference::LoadBits(x.low.data(), bytes, i),
                         reference::LoadBits(x.high.data(), bytes, i)};
    ranges.push_back(Convert(range, x.low.dtype, wide));
  }
  return ranges;
}

}  // namespace

ContractionRule::ContractionRule(const Factors& a, const Factors& b, DType result)
    : result_(result),
      order_(AccumulatorType(a.low.dtype)),
      multiply_(Op::kMul, order_.dtype(), order_.dtype(), false),
      m_(a.low.sizes[1]),
      n_(b.low.sizes[1]),
      k_(a.low.sizes[2]),
      a_(Widen(a, order_.dtype())),
      b_(Widen(b, order_.dtype())) {}

Range ContractionRule::Term(Range a, Range b) const {
  const Range rounded = multiply_({a, b, {}});
  if (!order_.is_float() || order_.IsNan(rounded.low)) return rounded;
  if (a.exact() && b.exact()) {
    const auto number = [&](Range x) { return reference::ToDouble(order_.dtype(), x.low); };
    if (std::isinf(number(a)) || std::isinf(number(b)) ||
        std::fma(number(a), number(b), -number(rounded)) == 0) {
      return rounded;
    }
  }
  return {order_.Unrank(order_.Rank(rounded.low) - 1),
          order_.Unrank(order_.Rank(rounded.high) + 1)};
}

Range ContractionRule::operator()(int64_t position, uint64_t value) const {
  const int64_t row = position / n_, column = row / m_ * n_ + position % n_;
  Fold fold(Reduction::kSum, order_, Fold::Method::kMatrixUnit);
  for (int64_t j = 0; j < k_; ++j) fold.Add(Term(a_[row * k_ + j], b_[column * k_ + j]));
  const Range sum = fold.Result(Convert({value, value}, result_, order_.dtype()).low);
  return Convert(sum, order_.dtype(), result_);
}

}  // namespace crossfuse::conformance
