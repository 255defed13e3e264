#include "crossfuse/internal/timing.h"

#include <cstring>

#include "absl/functional/function_ref.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

// A probe grows until it takes so long, which dwarfs the cost of a launch.
constexpr double kProbeSeconds = 0.02;

struct TimingHost : Host, Tracer {
  Tracer* tracer() override { return this; }
  std::vector<TimedLaunch>* timings() override { return &launches; }
  absl::Status Call(int index, absl::string_view name, absl::Span<const Tensor> operands,
                    absl::Span<const int64_t> symbols, absl::Span<Tensor> results) override {
    return callee->Call(index, name, operands, symbols, results);
  }

  Host plain;
  Host* callee = &plain;
  std::vector<TimedLaunch> launches;
};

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

absl::StatusOr<std::vector<TimedLaunch>> TimeOnOnes(const Graph& graph, Device& device) {
  std::vector<Tensor> inputs;
  for (Value x : graph.inputs()) {
    Sizes sizes;
    for (const Expr& size : graph.node(x).shape) sizes.push_back(size.constant());
    XF_ASSIGN_OR_RETURN(Tensor input, Tensor::Empty(graph.dtype(x), sizes));
    const Literal one = Literal::FromInt(input.dtype, 1);
    char* const bytes = static_cast<char*>(input.data());
    std::memcpy(bytes, &one.bits, ByteSize(input.dtype));
    for (int64_t done = ByteSize(input.dtype), all = input.span_bytes(); done < all; done *= 2) {
      std::memcpy(bytes + done, bytes, std::min(done, all - done));
    }
    XF_ASSIGN_OR_RETURN(inputs.emplace_back(),
                        device.host_memory() ? input : input.CopyTo(&device));
  }
  return TimeLaunches(graph, {inputs}, {}, device);
}

// The work in a second of the graph that `make` gives for a size. That doubles up to `most`, until
// the graph takes long enough or no longer fits. The best of those rates, or the last.
enum class Keep { kBest, kLast };
absl::StatusOr<double> Probe(Device& device, int64_t size, int64_t most, Keep keep,
                             absl::FunctionRef<double(Graph&, int64_t)> make) {
  double rate = 0;
  for (double seconds = 0; size <= most && seconds < kProbeSeconds; size *= 2) {
    Graph graph;
    const double work = make(graph, size);
    const absl::StatusOr<std::vector<TimedLaunch>> launches = TimeOnOnes(graph, device);
    if (absl::IsResourceExhausted(launches.status()) && rate > 0) break;
    XF_RETURN_IF_ERROR(launches.status());
    seconds = 0;
    for (const TimedLaunch& launch : *launches) seconds += launch.seconds.value_or(0);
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

}  // namespace

absl::StatusOr<std::vector<TimedLaunch>> TimeLaunches(const Graph& graph,
                                                      const Arguments& arguments,
                                                      const Numerics& numerics, Device& device,
                                                      Host* host) {
  XF_ASSIGN_OR_RETURN(const std::unique_ptr<Program> program,
                      Program::Create(graph, &device, {.numerics = numerics, .library = false}));
  TimingHost timing;
  if (host) timing.callee = host;
  XF_RETURN_IF_ERROR(program->Run(arguments, &timing).status());
  for (const TimedLaunch& launch : timing.launches) {
    if (launch.seconds) continue;
    return absl::ResourceExhaustedError(
        absl::StrCat(launch.info.name, " cannot be run repeatedly"));
  }
  return std::move(timing.launches);
}

absl::StatusOr<RooflineBound> PeakRates::Bound(const TimedLaunch& launch) {
  RooflineBound bound = {
      .bytes = static_cast<double>(launch.info.bytes_read + launch.info.bytes_written)};
  for (const Section& section : launch.kernel.sections) {
    bound.operations += CountOperations(section, launch.symbols);
    for (const Stage& stage : section.stages) {
      if (stage.is_dot()) bound.dtype = section.body[stage.operands[1]].dtype;
    }
  }
  if (fma_rate_ == 0) {
    XF_ASSIGN_OR_RETURN(bytes_per_second_, CopyRate(*device_));
    XF_ASSIGN_OR_RETURN(fma_rate_, FmaRate(*device_));
  }
  if (!operations_per_second_.contains(bound.dtype)) {
    XF_ASSIGN_OR_RETURN(const double rate, ProductRate(*device_, bound.dtype));
    // Any narrower type can be widened to f32.
    operations_per_second_[bound.dtype] =
        std::max(rate, bound.dtype == DType::kF64 ? 0 : fma_rate_);
  }
  bound.memory_seconds = bound.bytes / bytes_per_second_;
  bound.arithmetic_seconds = bound.operations / operations_per_second_[bound.dtype];
  return bound;
}

}  // namespace crossfuse
