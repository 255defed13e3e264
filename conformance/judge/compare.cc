// Compares a result with its bounds.
#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/reference_parts.h"
#include "crossfuse/text.h"
#include "judge/bounds.h"
#include "judge/range.h"

namespace crossfuse::conformance {
namespace {

using absl::StrCat;
using reference::LoadBits;
using reference::RowMajor;

std::string Position(const Sizes& sizes, int64_t flat) {
  Sizes position(sizes.size());
  for (int d = static_cast<int>(sizes.size()) - 1; d >= 0; flat /= sizes[d--]) {
    position[d] = flat % sizes[d];
  }
  return List(position);
}

std::string Show(DType dtype, uint64_t bits) {
  return dtype == DType::kBool && bits > 1 ? StrCat("the byte ", bits)
                                           : PrintLiteral({dtype, bits});
}

}  // namespace

std::string List(const Sizes& values) { return StrCat("[", absl::StrJoin(values, ", "), "]"); }

bool SameBytes(const Tensor& a, const Tensor& b) {
  return a.span_bytes() == 0 || std::memcmp(a.data(), b.data(), a.span_bytes()) == 0;
}

absl::Status CheckElements(const Tensor& result, const Bounds& bounds, Coverage& coverage) {
  XF_ASSIGN_OR_RETURN(const Tensor actual, RowMajor(result));
  XF_ASSIGN_OR_RETURN(const Tensor value, RowMajor(bounds.value));
  const int64_t count = actual.numel();
  if (bounds.exact() && SameBytes(actual, value)) {
    coverage.exact += count;
    return absl::OkStatus();
  }
  XF_ASSIGN_OR_RETURN(const Tensor low, RowMajor(bounds.low));
  XF_ASSIGN_OR_RETURN(const Tensor high, RowMajor(bounds.high));
  const DType dtype = actual.dtype;
  const Order order(dtype);
  const int bytes = ByteSize(dtype);
  const auto range_at = [&](int64_t i) {
    return Range{LoadBits(low.data(), bytes, i), LoadBits(high.data(), bytes, i)};
  };
  int64_t wrong = 0, first = 0, worst = 0;
  uint64_t worst_distance = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t got = LoadBits(actual.data(), bytes, i);
    const Range range = range_at(i);
    ++(range.exact()               ? coverage.exact
       : range == order.Anything() ? coverage.unconstrained
                                   : coverage.bounded);
    if (bounds.known_nans && range.exact() ? got == range.low : order.Contains(range, got))
      continue;
    const int64_t a = order.Rank(got), b = order.Rank(LoadBits(value.data(), bytes, i));
    const uint64_t distance = static_cast<uint64_t>(std::max(a, b)) - std::min(a, b);
    if (wrong++ == 0) first = worst = i;
    if (distance > worst_distance) worst = i;
    worst_distance = std::max(worst_distance, distance);
  }
  if (wrong == 0) return absl::OkStatus();
  const uint64_t got = LoadBits(actual.data(), bytes, worst);
  const uint64_t want = LoadBits(value.data(), bytes, worst);
  const Range range = range_at(worst);
  std::string message =
      StrCat(wrong, " of ", count, " elements are wrong, from ", Position(actual.sizes, first),
             " on; the worst is at ", Position(actual.sizes, worst), ": got ", Show(dtype, got),
             ", expected ", Show(dtype, want));
  if (!range.exact()) {
    absl::StrAppend(&message, " (", Show(dtype, range.low), " to ", Show(dtype, range.high), ")");
  }
  if (order.is_float() && !order.IsNan(got) && !order.IsNan(want)) {
    absl::StrAppend(&message, ", ", worst_distance, " ULP away");
  }
  return Wrong(message);
}

}  // namespace crossfuse::conformance
