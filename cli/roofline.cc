#include "roofline.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "console.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/case_host.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;

absl::StatusOr<std::vector<TimedLaunch>> Time(const Case& c, Device& device) {
  XF_ASSIGN_OR_RETURN(conformance::CaseArguments arguments, MakeArguments(c, c.rounds[0]));
  conformance::CaseHost host(device);
  for (Tensor& input : arguments.inputs) {
    XF_ASSIGN_OR_RETURN(input, host.Place(input));
  }
  return TimeLaunches(c.graph, arguments.View(), {.deterministic = c.deterministic}, device, &host);
}

KernelSpeed Describe(const Case& c, const TimedLaunch& launch) {
  KernelSpeed speed = {.graph = c.name,
                       .name = launch.info.name,
                       .description = ToString(launch.kernel),
                       .seconds = launch.seconds.value_or(0)};
  for (size_t i = 0; i < launch.symbols.size(); ++i) {
    absl::StrAppend(&speed.description, "s", i, " = ", launch.symbols[i], "\n");
  }
  bool stages = false, dots = false, softmax_dots = false;
  for (const Section& section : launch.kernel.sections) {
    for (const Stage& stage : section.stages) {
      stages = true;
      dots |= stage.is_dot();
      softmax_dots |= stage.kind == Stage::Kind::kSoftmaxDot;
    }
  }
  const auto computes = [&](NodeKind kind) {
    return std::ranges::any_of(launch.origin.nodes,
                               [&](int x) { return c.graph.node(x).kind == kind; });
  };
  if (!stages) return speed;  // At most it lays out an operand of one.
  if (computes(NodeKind::kSoftmaxContract)) {
    speed.contraction = softmax_dots ? "native" : "expanded";
  } else if (dots || computes(NodeKind::kContract)) {
    speed.contraction = dots ? "native" : "expanded";
  }
  return speed;
}

absl::Status AddKernels(const Case& c, Device& device, PeakRates& peaks,
                        std::vector<KernelSpeed>& kernels) {
  XF_ASSIGN_OR_RETURN(const std::vector<TimedLaunch> launches, Time(c, device));
  const size_t first = kernels.size();
  for (const TimedLaunch& launch : launches) {
    KernelSpeed speed = Describe(c, launch);
    const auto own = absl::MakeSpan(kernels).subspan(first);
    KernelSpeed* const twin = std::ranges::find(own, speed.description, &KernelSpeed::description);
    if (twin == own.end()) {
      XF_ASSIGN_OR_RETURN(speed.bound, peaks.Bound(launch));
      kernels.push_back(std::move(speed));
    } else {
      twin->seconds += (speed.seconds - twin->seconds) / ++twin->launches;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Roofline> MeasureRoofline(absl::Span<const Case> cases, Device& device) {
  if (device.simulated()) {
    return Invalid(device.id(), " is simulated, so its times would say nothing about hardware");
  }
  Roofline roofline = {conformance::Summarize(device)};
  PeakRates peaks(device);
  for (const Case& c : cases) {
    XF_RETURN_IF_ERROR(WithContext(AddKernels(c, device, peaks, roofline.kernels), c.name));
  }
  roofline.bytes_per_second = peaks.bytes_per_second();
  roofline.operations_per_second = peaks.operations_per_second();
  std::ranges::sort(roofline.kernels, std::greater(), &KernelSpeed::lost_seconds);
  return roofline;
}

void PrintRoofline(const Roofline& roofline) {
  constexpr size_t kMostRows = 15;
  const auto peak = [](std::string* out, const std::pair<const DType, double>& rate) {
    absl::StrAppendFormat(out, "%.1f G/s in %s", rate.second / 1e9, Name(rate.first));
  };
  absl::PrintF("%s\ncopy rate  %.1f GB/s\noperations %s\n\n", Describe(roofline.device),
               roofline.bytes_per_second / 1e9,
               absl::StrJoin(roofline.operations_per_second, ", ", peak));
  absl::PrintF("%10s %10s %10s %8s  %-10s  %-8s  %s\n", "lost", "time", "roofline", "launches",
               "bound", "products", "kernel");
  for (const KernelSpeed& k : absl::MakeConstSpan(roofline.kernels).subspan(0, kMostRows)) {
    absl::PrintF("%10s %10s %10s %8d  %-10s  %-8s  %s of %s\n", FormatSeconds(k.lost_seconds()),
                 FormatSeconds(k.seconds), FormatSeconds(k.bound.least_seconds()), k.launches,
                 k.bound.limit(), k.contraction, k.name, k.graph);
  }
  if (roofline.kernels.size() <= kMostRows) return;
  absl::PrintF("and %d more, which --html and --json have\n", roofline.kernels.size() - kMostRows);
}

}  // namespace crossfuse::cli
