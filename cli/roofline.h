// The speed report: each kernel of some graphs, against what the device is measured to be able to
// do.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/conformance/runner.h"
#include "crossfuse/internal/timing.h"

namespace crossfuse::cli {

// The launches of one graph that have the same kernel and sizes. Figures are those of one launch.
struct KernelSpeed {
  std::string graph, name, description;
  int launches = 1;
  // "native" or "expanded" if it has a product, a convolution or attention, and otherwise empty.
  std::string contraction;
  double seconds = 0;
  RooflineBound bound;

  double lost_seconds() const { return launches * std::max(seconds - bound.least_seconds(), 0.0); }
};

struct Roofline {
  conformance::DeviceSummary device;
  double bytes_per_second = 0;  // Those read and those written.
  std::map<DType, double> operations_per_second;
  std::vector<KernelSpeed> kernels;  // Those that lose the most time come first.
};

absl::StatusOr<Roofline> MeasureRoofline(absl::Span<const conformance::Case> cases, Device& device);
void PrintRoofline(const Roofline& roofline);

}  // namespace crossfuse::cli
