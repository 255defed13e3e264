#include "compiler/indexing.h"

#include <algorithm>

namespace crossfuse {

Expr Dot(const Index& index, const std::vector<Expr>& strides) {
  Expr sum = 0;
  for (size_t d = 0; d < index.size(); ++d) sum = sum + index[d] * strides[d];
  return sum;
}

// Runs of dims that cover the same elements on both sides are translated one by one, so that a dim
// which the reshape leaves alone keeps its index even where its size may be 0.
Index Reindex(const Index& index, const Shape& from, const Shape& to) {
  std::vector<Expr> ends;  // How many elements the first dims of `to` cover.
  for (const Expr& size : to) ends.push_back(ends.empty() ? size : ends.back() * size);

  Index result(to.size(), 0);
  size_t first = 0;
  Expr position = 0, covered = 1;
  auto close_run = [&](size_t end) {
    while (first < end && to[first] == 1) ++first;
    for (size_t d = end; d-- > first;) {
      const Expr size = Max(to[d], 1);
      result[d] = d == first ? position : Mod(position, size);
      if (d > first) position = FloorDiv(position, size);
    }
    first = end;
    position = 0;
  };
  for (size_t d = 0; d < from.size(); ++d) {
    if (from[d] == 1) continue;
    position = position * from[d] + index[d];
    covered = covered * from[d];
    const auto match = std::find(ends.begin() + first, ends.end(), covered);
    if (match != ends.end()) close_run(match - ends.begin() + 1);
  }
  close_run(to.size());
  return result;
}

}  // namespace crossfuse
