#include "crossfuse/section/moments.h"

namespace crossfuse {

SectionRewriter::Results ExpandMoments(SectionBuilder& b, int32_t x, DType sum_type,
                                       std::optional<int32_t> origin) {
  const DType dtype = b.TypeOf(x);
  const Expr columns = b.section().columns();
  const auto sum_of = [&](int32_t value) { return b.Reduce(Combiner::kSum, {value}); };
  x = b.Cast(x, sum_type);
  const int32_t count = b.Cast(b.Index(columns), sum_type);
  const int32_t centre = origin ? b.Cast(*origin, sum_type) : b.Apply(Op::kDiv, {sum_of(x), count});
  const int32_t distance = b.Apply(Op::kSub, {x, centre});
  const int32_t square = b.Apply(Op::kMul, {distance, distance});
  const int32_t sum = sum_of(distance), squares = sum_of(square);
  const int32_t shift = b.Apply(Op::kDiv, {sum, count}), zero = b.ConstantLike(x, 0);
  int32_t m2 = b.Apply(Op::kSub, {squares, b.Apply(Op::kMul, {sum, shift})});
  m2 = b.Apply(Op::kMax, {m2, zero});
  // An empty row's shift is 0/0, which rightly makes its mean NaN.
  if (columns.min() < 1) m2 = b.Apply(Op::kSelect, {b.Apply(Op::kEq, {count, zero}), zero, m2});
  return {b.Cast(b.Apply(Op::kAdd, {centre, shift}), dtype), b.Cast(m2, dtype)};
}

}  // namespace crossfuse
