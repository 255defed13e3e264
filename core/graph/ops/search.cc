// Binary search, as one gather for each step that the longest row could take.
#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "graph/ops/sliding.h"
#include "graph/ops/term.h"

namespace crossfuse::ops {

Value SearchSorted(Graph& g, Value sorted, Value x, bool after_equals) {
  constexpr int64_t kLongestSymbolicRow = (int64_t{1} << 31) - 1;
  const int rank = g.rank(sorted);
  if (rank == 0 || (rank > 1 && g.rank(x) != rank)) {
    return g.Fail("search_sorted",
                  absl::StrCat("cannot look for ", g.Describe(x), " in ", g.Describe(sorted)));
  }
  const Shape shape = g.shape(x);
  const Expr length = g.shape(sorted).back();
  const int64_t longest = std::max(length.min(), std::min(length.max(), kLongestSymbolicRow));
  if (length.max() > longest) g.Require(longest - length, "search_sorted: the rows are too long");
  if (length.min() == 0 && longest > 0) sorted = PadImage(g, sorted, 0, {0}, {1});  // For a probe.

  std::vector<Value> position;
  for (int d = 0; d < rank; ++d) position.push_back(d + 1 < rank ? g.Iota(shape, d) : Value());
  const auto index = [&](const Expr& e) {
    return Term{&g,
                Full(g, shape, e.is_constant() ? Operand(e.constant()) : g.Size(e), DType::kI64)};
  };
  const Term last = index(Max(length - 1, 0)), wanted{&g, x};
  Term start = index(0), end = index(length);
  for (auto steps = std::bit_width(static_cast<uint64_t>(longest)); steps > 0; --steps) {
    const Term middle = Call(Op::kShr, start + end, 1);
    position.back() = Call(Op::kMin, middle, last).value;
    const Term probe{&g, g.Gather(sorted, position, DimRange(0, rank))};
    const Term goes_left = after_equals ? wanted < probe : wanted <= probe;
    // Once the two have met, neither moves.
    start = If(goes_left, start, Call(Op::kMin, middle + 1, end));
    end = If(goes_left, middle, end);
  }
  return start.value;
}

}  // namespace crossfuse::ops
