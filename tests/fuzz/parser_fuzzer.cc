// libFuzzer's entry to most of what reads bytes from outside. --parser=NAME chooses one.
// Beyond not crashing, whatever is accepted must print, and read back the same.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#include "absl/strings/strip.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/suite.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/text.h"
#include "schedule/variant.h"
#include "simt/schedule/key.h"
#include "tensor_files.h"
#include "tile/schedule.h"

namespace crossfuse {
namespace {

void Require(bool holds, absl::string_view evidence) {
  if (holds) return;
  std::fprintf(stderr, "%.*s\n", static_cast<int>(evidence.size()), evidence.data());
  std::abort();
}

void ReadGraph(absl::string_view bytes) {
  const absl::StatusOr<Graph> graph = ParseGraph(bytes);
  if (!graph.ok()) {
    int line = 0, column = 0;
    const std::string message(graph.status().message());
    return Require(std::sscanf(message.c_str(), "%d:%d:", &line, &column) == 2, message);
  }
  const absl::StatusOr<Graph> again = ParseGraph(PrintGraph(*graph));
  // Multiplied out, a size may be past the limit on what a text may hold.
  if (!again.ok() && again.status().message().find("too complex") != std::string::npos) return;
  Require(again.ok(), again.status().message());
  Require(again->size() == graph->size(), PrintGraph(*graph));
}

void ReadCases(absl::string_view bytes) {
  conformance::Expectations::Parse(bytes).IgnoreError();
  const auto cases = conformance::ParseCases(bytes, "fuzzed");
  if (!cases.ok() || cases->empty()) return;
  // The fills are read only when arguments are made, so make those of a small input.
  conformance::Case small;
  for (const auto& [name, spec] : cases->front().inputs) {
    small.graph.Input(kAllDTypes[bytes.size() % std::size(kAllDTypes)], {3, 2}, name);
    small.inputs[name] = {.fill = spec.fill};
    small.inputs[name].data = spec.data;
    small.inputs[name].order = spec.order;
  }
  conformance::MakeArguments(small, {}).IgnoreError();
  PrintCase(cases->front());
}

void ReadKernel(absl::string_view bytes) {
  const absl::StatusOr<Kernel> kernel = Deserialize(bytes);
  if (!kernel.ok()) return;
  const absl::StatusOr<Kernel> again = Deserialize(Serialize(*kernel));
  Require(again.ok(), again.status().message());
  Require(ToString(*again) == ToString(*kernel), ToString(*kernel));
}

// A key comes from the cache, for a kernel that is sound. Each scheduler has its own kind.
void ReadSchedule(absl::string_view bytes) {
  static const Kernel* const kernel = [] {
    const Graph graph =
        ParseGraph("crossfuse 1\nsymbol n\nx = input f32[n, 64]\noutput reduce(sum, x, [1])")
            .value();
    const Tensor input = Tensor::Empty(DType::kF32, {8, 64}).value();
    return new Kernel(PlanLaunches(graph, {{input}}).value()[0].kernel);
  }();
  static const auto* const dialect = new tile::Dialect("");
  cpu::ApplyVariant({}, *kernel, bytes).IgnoreError();
  const tile::DeviceProperties npu{.cores = 4, .scratch_bytes = 1 << 16};
  if (const auto tiles = tile::ReadSchedule(*kernel, bytes, npu, *dialect); tiles.ok()) {
    Require(tile::ReadSchedule(*kernel, tiles->key, npu, *dialect).ok(), tiles->key);
  }
  const absl::StatusOr<simt::Schedule> schedule = simt::ParseSchedule(bytes, *kernel);
  if (!schedule.ok()) return;
  const std::string key = ToString(*schedule);
  const absl::StatusOr<simt::Schedule> again = simt::ParseSchedule(key, *kernel);
  Require(again.ok() && ToString(*again) == key, key);
}

void ReadTensors(absl::string_view bytes) {
  const absl::StatusOr<cli::NamedTensors> tensors = cli::DecodeTensors(bytes);
  for (const auto& [name, tensor] : tensors.value_or(cli::NamedTensors())) {
    const absl::StatusOr<cli::NamedTensors> again = cli::DecodeTensors(cli::EncodeNpy(tensor));
    Require(again.ok() && again->front().second.sizes == tensor.sizes, name);
  }
}

void (*chosen)(absl::string_view) = nullptr;

}  // namespace
}  // namespace crossfuse

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  using namespace crossfuse;
  const std::map<absl::string_view, decltype(chosen)> parsers = {{"graph", ReadGraph},
                                                                 {"cases", ReadCases},
                                                                 {"kernel", ReadKernel},
                                                                 {"schedule", ReadSchedule},
                                                                 {"tensors", ReadTensors}};
  for (absl::string_view argument : absl::MakeSpan(*arguments, *count)) {
    if (absl::ConsumePrefix(&argument, "--parser=") && parsers.contains(argument)) {
      chosen = parsers.at(argument);
    }
  }
  if (chosen) return 0;
  std::fputs("--parser= takes graph, cases, kernel, schedule or tensors\n", stderr);
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  crossfuse::chosen({reinterpret_cast<const char*>(data), size});
  return 0;
}
