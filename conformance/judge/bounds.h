// What a correct device may give for a graph, element by element.
//
// Beside the reference's value, each element carries the range that the ops' ULP bounds and the
// freedom to reorder reductions allow. Ranges pass through every later op and are rounded wherever
// the graph rounds, so most stay a single value, and no tolerance is ever chosen by hand.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/judge.h"
#include "crossfuse/tensor.h"

namespace crossfuse::conformance {

struct Bounds {
  Tensor value;
  Tensor low, high;  // The ends of each element's Range. They are `value` itself if it is exact.
  bool known_nans = false;  // It has only been moved, so even a NaN's bits are specified.
  int input = -1;           // The input whose memory it shares, if any.

  bool exact() const { return low.base == value.base && high.base == value.base; }
};

struct GraphBounds {
  std::vector<Bounds> outputs;
  std::vector<Bounds> updates;
};

// The only call that a case may make, which returns a copy of each operand.
inline constexpr absl::string_view kCopyCall = "copy";

// Fails with OutOfRange where the reference does. Leaves the arguments as they are.
absl::StatusOr<GraphBounds> ComputeBounds(const Graph& graph, const CaseArguments& arguments);

// Compares a host tensor of the same sizes with its bounds. A DataLoss error names the worst
// element.
absl::Status CheckElements(const Tensor& result, const Bounds& bounds, Coverage& coverage);

// What a wrong result is reported as.
template <typename... Parts>
absl::Status Wrong(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}
std::string List(const Sizes& values);
// Whether two host tensors of one layout hold the same bytes.
bool SameBytes(const Tensor& a, const Tensor& b);

}  // namespace crossfuse::conformance
