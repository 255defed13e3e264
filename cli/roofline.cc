#include "roofline.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "console.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/case_host.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/timing.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;

// A probe grows until it takes so long, which dwarfs the cost of a launch.
constexpr double kProbeSeconds = 0.02;

absl::StatusOr<std::vector<TimedLaunch>> Time(const Case& c, Device& device) {
  XF_ASSIGN_OR_RETURN(conformance::CaseArguments arguments, MakeArguments(c, c.rounds[0]));
  conformance::CaseHost host(device);
  for (Tensor& input : arguments.inputs) {
    XF_ASSIGN_OR_RETURN(input, host.Place(input));
  }
  return TimeLaunches(c.graph, arguments.View(), {.deterministic = c.deterministic}, device, host);
}

// An fma or a term of a dot counts as two, a move or a cast as none, and any other op as one.
double CountOperations(const Section& section, absl::Span<const int64_t> symbols) {
  const std::vector<Dependence> dependence = AnalyzeDependence(section);
  const auto points = [&](uint64_t axes) {
    double count = 1;
    for (int i = 0; i < section.rank(); ++i) {
      if (axes >> i & 1) count *= static_cast<double>(Evaluate(section.extents[i], symbols));
    }
    return count;
  };
  double operations = 0;
  for (size_t i = 0; i < section.body.size(); ++i) {
    const Instr& instr = section.body[i];
    if (instr.kind != Instr::Kind::kOp || instr.op == Op::kCast || instr.op == Op::kBitcast)
      continue;
    operations += (instr.op == Op::kFma ? 2 : 1) * points(dependence[i].axes);
  }
  for (const Stage& stage : section.stages) {
    uint64_t axes = stage.is_dot() ? stage.axes : section.grid_axes();
    for (int32_t operand : stage.operands) axes |= dependence[operand].axes;
    operations += (stage.is_dot() ? 2 : 1) * points(axes);
  }
  return operations;
}

KernelSpeed Describe(const Case& c, const TimedLaunch& launch) {
  KernelSpeed speed = {
      .graph = c.name,
      .name = launch.info.name,
      .description = ToString(launch.kernel),
      .bytes = static_cast<double>(launch.info.bytes_read + launch.info.bytes_written),
      .seconds = launch.seconds};
  for (size_t i = 0; i < launch.symbols.size(); ++i) {
    absl::StrAppend(&speed.description, "s", i, " = ", launch.symbols[i], "\n");
  }
  bool stages = false, dots = false, softmax_dots = false;
  for (const Section& section : launch.kernel.sections) {
    speed.operations += CountOperations(section, launch.symbols);
    for (const Stage& stage : section.stages) {
      stages = true;
      dots |= stage.is_dot();
      softmax_dots |= stage.kind == Stage::Kind::kSoftmaxDot;
      if (stage.is_dot()) speed.dtype = section.body[stage.operands[1]].dtype;
    }
  }
  const auto computes = [&](NodeKind kind) {
    return std::ranges::any_of(launch.nodes, [&](Value x) { return c.graph.node(x).kind == kind; });
  };
  if (!stages) return speed;  // At most it lays out an operand of one.
  if (computes(NodeKind::kSoftmaxContract)) {
    speed.contraction = softmax_dots ? "native" : "expanded";
  } else if (dots || computes(NodeKind::kContract)) {
    speed.contraction = dots ? "native" : "expanded";
  }
  return speed;
}

// The work in a second of the graph that `make` gives for a size. That doubles up to `most`, until
// the graph takes long enough or no longer fits. The best of those rates, or the last.
enum class Keep { kBest, kLast };
absl::StatusOr<double> Probe(Device& device, int64_t size, int64_t most, Keep keep,
                             absl::FunctionRef<double(Graph&, int64_t)> make) {
  double rate = 0;
  for (double seconds = 0; size <= most && seconds < kProbeSeconds; size *= 2) {
    Case probe;
    const double work = make(probe.graph, size);
    for (Value x : probe.graph.inputs()) probe.inputs[probe.graph.node(x).name].fill = "values:1";
    const absl::StatusOr<std::vector<TimedLaunch>> launches = Time(probe, device);
    if (absl::IsResourceExhausted(launches.status()) && rate > 0) break;
    XF_RETURN_IF_ERROR(launches.status());
    seconds = 0;
    for (const TimedLaunch& launch : *launches) seconds += launch.seconds;
    rate = std::max(keep == Keep::kBest ? rate : 0, work / seconds);
  }
  return rate;
}

// Only the largest copy is sure to be larger than the caches.
absl::StatusOr<double> CopyRate(Device& device) {
  return Probe(device, 1 << 22, 1 << 25, Keep::kLast, [](Graph& g, int64_t size) {
    g.Output(g.Materialize(g.Input(DType::kI32, {size}, "x"), {1}));
    return 8.0 * static_cast<double>(size);
  });
}

// Chains of fused multiply-adds that do not wait for each other, and whose values stay small.
absl::StatusOr<double> FmaRate(Device& device) {
  constexpr int kChains = 8, kSteps = 64;
  return Probe(device, 1 << 16, 1 << 24, Keep::kBest, [](Graph& g, int64_t size) {
    const Value x = g.Input(DType::kF32, {size}, "x");
    const auto full = [&](double value) {
      return g.Broadcast(g.Constant(Literal::FromDouble(DType::kF32, value)), {size}, {});
    };
    std::vector<Value> chains;
    for (int i = 0; i < kChains; ++i) chains.push_back(full(i + 2));
    for (int step = 0; step < kSteps; ++step) {
      for (Value& chain : chains) chain = g.Pointwise(Op::kFma, {chain, x, x});
    }
    for (int i = 1; i < kChains; ++i) chains[0] = g.Pointwise(Op::kAdd, {chains[0], chains[i]});
    g.Output(chains[0]);
    return 2.0 * kChains * kSteps * static_cast<double>(size);
  });
}

absl::StatusOr<double> ProductRate(Device& device, DType dtype) {
  return Probe(device, 256, 4096, Keep::kBest, [&](Graph& g, int64_t size) {
    const Value a = g.Input(dtype, {size, size}, "a"), b = g.Input(dtype, {size, size}, "b");
    g.Output(g.Contract(a, b, {{}, {}, {1}, {1}}, IsFloat(dtype) ? dtype : DType::kI32));
    return 2.0 * static_cast<double>(size * size * size);
  });
}

absl::Status AddKernels(const Case& c, Device& device, std::vector<KernelSpeed>& kernels) {
  XF_ASSIGN_OR_RETURN(const std::vector<TimedLaunch> launches, Time(c, device));
  const size_t first = kernels.size();
  for (const TimedLaunch& launch : launches) {
    KernelSpeed speed = Describe(c, launch);
    const auto own = absl::MakeSpan(kernels).subspan(first);
    KernelSpeed* const twin = std::ranges::find(own, speed.description, &KernelSpeed::description);
    if (twin == own.end()) {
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
  for (const Case& c : cases) {
    XF_RETURN_IF_ERROR(WithContext(AddKernels(c, device, roofline.kernels), c.name));
  }
  XF_ASSIGN_OR_RETURN(roofline.bytes_per_second, CopyRate(device));
  XF_ASSIGN_OR_RETURN(const double fma_rate, FmaRate(device));
  for (KernelSpeed& kernel : roofline.kernels) {
    double& peak = roofline.operations_per_second[kernel.dtype];
    if (peak == 0) {
      // Any narrower type can be widened to f32.
      XF_ASSIGN_OR_RETURN(peak, ProductRate(device, kernel.dtype));
      if (kernel.dtype != DType::kF64) peak = std::max(peak, fma_rate);
    }
    kernel.memory_seconds = kernel.bytes / roofline.bytes_per_second;
    kernel.arithmetic_seconds = kernel.operations / peak;
  }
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
                 FormatSeconds(k.seconds), FormatSeconds(k.least_seconds()), k.launches, k.bound(),
                 k.contraction, k.name, k.graph);
  }
  if (roofline.kernels.size() <= kMostRows) return;
  absl::PrintF("and %d more, which --html and --json have\n", roofline.kernels.size() - kMostRows);
}

}  // namespace crossfuse::cli
