// Compiles a model's kernels ahead of time. A plugin chooses a variant by a size's order of
// magnitude, so a ladder of sizes meets most of those that any call will ask for.
#include <algorithm>
#include <atomic>
#include <set>
#include <thread>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/model_file.h"
#include "crossfuse/internal/planning.h"
#include "model/mapped_file.h"
#include "runtime/fork_guard.h"
#include "runtime/thread_pool.h"

namespace crossfuse {
namespace {

constexpr int64_t kLadder[] = {1, 2, 3, 5, 8, 13, 24, 32, 50, 100, 200, 400, 800, 1600, 3200};

using Request = std::pair<std::string, std::string>;  // A description and a variant.

// The example comes first. Each symbol then climbs, with the others as in the example, or least.
std::vector<std::vector<int64_t>> SampleSizes(const SavedEntry& entry) {
  const std::vector<SymbolInfo>& symbols = entry.graph.symbols();
  std::vector<int64_t> least;
  least.reserve(symbols.size());
  for (const SymbolInfo& symbol : symbols) least.push_back(std::max<int64_t>(symbol.expr.min(), 1));
  std::vector<std::vector<int64_t>> samples = {entry.example};
  for (size_t i = 0; i < symbols.size(); ++i) {
    for (std::vector<int64_t> sample : {entry.example, least}) {
      for (int64_t size : kLadder) {
        sample[i] = std::clamp(size, symbols[i].expr.min(), symbols[i].expr.max());
        if (std::ranges::count(samples, sample) == 0) samples.push_back(sample);
      }
    }
  }
  return samples;
}

absl::Status ListRequests(const ModelContents& model, const SavedEntry& entry,
                          absl::Span<const int64_t> symbols, const Plugin& plugin,
                          const std::string& target, std::set<Request>& requests) {
  std::vector<Tensor> inputs;
  for (int i = 0; i < entry.arguments(); ++i) {
    const Node& node = entry.graph.node(entry.graph.inputs()[i]);
    Tensor& input = inputs.emplace_back(Tensor{.dtype = node.dtype});
    for (const Expr& size : node.shape) input.sizes.push_back(Evaluate(size, symbols));
    input.strides = RowMajorStrides(input.sizes);
  }
  for (uint32_t number : entry.tensors) {
    const Tensor& value = model.tensors[number].value;
    inputs.push_back({value.dtype, value.sizes, value.strides});
  }
  XF_ASSIGN_OR_RETURN(const std::vector<PlannedLaunch> launches,
                      PlanLaunches(entry.graph, {inputs}, {}, &plugin, target));
  for (const PlannedLaunch& launch : launches) {
    std::string bytes = Serialize(launch.kernel);
    XF_ASSIGN_OR_RETURN(std::string variant,
                        plugin.Select(target, bytes, launch.symbols, launch.alignments));
    requests.emplace(std::move(bytes), std::move(variant));
  }
  return absl::OkStatus();
}

void InParallel(size_t count, absl::FunctionRef<void(size_t)> work) {
  const ForkGuard guard;
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads(std::min<size_t>(AvailableCores(), count));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const ForkGuard helper(ForkGuard::Helper{});
      for (size_t i = next++; i < count; i = next++) work(i);
    });
  }
}

}  // namespace

absl::StatusOr<std::string> IdentifyCompiler(const Plugin& plugin) {
  XF_ASSIGN_OR_RETURN(const std::string fingerprint, plugin.Fingerprint());
  const absl::StatusOr<MappedFile> file = MapFile(plugin.path());
  XF_RETURN_IF_ERROR(WithContext(file.status(), plugin.path()));
  return absl::StrCat(absl::Hex(Checksum(file->bytes)), " ", fingerprint);
}

absl::Status AddTarget(ModelContents& model, const Plugin& plugin, const std::string& target) {
  XF_RETURN_IF_ERROR(Verify(model));
  std::set<Request> distinct;
  for (const SavedEntry& entry : model.entries) {
    const std::vector<std::vector<int64_t>> samples = SampleSizes(entry);
    std::vector<std::set<Request>> found(samples.size());
    absl::Status at_example;  // The graph's requirements may rule out any other sample.
    InParallel(samples.size(), [&](size_t i) {
      const absl::Status status = ListRequests(model, entry, samples[i], plugin, target, found[i]);
      if (i == 0) at_example = status;
    });
    XF_RETURN_IF_ERROR(WithContext(at_example, entry.name));
    for (std::set<Request>& requests : found) distinct.merge(requests);
  }

  const std::vector<Request> requests(distinct.begin(), distinct.end());
  const auto compiled =
      std::make_shared<std::vector<absl::StatusOr<CompiledKernel>>>(requests.size());
  InParallel(requests.size(), [&](size_t i) {
    (*compiled)[i] = plugin.Compile(target, requests[i].first, requests[i].second, false);
  });
  SavedTarget added{.plugin = std::string(plugin.name()), .target = target, .owner = compiled};
  XF_ASSIGN_OR_RETURN(added.compiler, IdentifyCompiler(plugin));
  for (size_t i = 0; i < requests.size(); ++i) {
    const absl::StatusOr<CompiledKernel>& kernel = (*compiled)[i];
    if (absl::IsUnimplemented(kernel.status())) continue;  // A run plans around it.
    XF_RETURN_IF_ERROR(kernel.status());
    added.kernels.push_back(
        {requests[i].first, requests[i].second, kernel->artifact, Checksum(kernel->artifact)});
  }
  std::erase_if(model.targets, [&](const SavedTarget& old) {
    return old.plugin == added.plugin && old.target == added.target;
  });
  model.targets.push_back(std::move(added));
  return absl::OkStatus();
}

}  // namespace crossfuse
