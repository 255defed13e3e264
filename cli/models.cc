#include "models.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "console.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/model_file.h"
#include "crossfuse/model.h"
#include "files.h"
#include "outputs.h"
#include "results.h"

namespace crossfuse::cli {
namespace {

using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// An option that would be ignored is refused.
absl::Status Refuse(std::initializer_list<std::pair<const char*, bool>> options) {
  for (const auto& [name, given] : options) {
    if (given) return Invalid(name, " does not apply to a saved model");
  }
  return absl::OkStatus();
}

// Each argument is NAME=FILE, or a file whose tensors, or else whose stem, have the inputs' names.
absl::StatusOr<std::vector<Tensor>> ReadInputs(const std::vector<std::string>& arguments,
                                               const EntryPoint& entry) {
  std::map<std::string, Tensor> given;
  for (const std::string& argument : arguments) {
    std::pair<std::string, std::string> parts = absl::StrSplit(argument, absl::MaxSplits('=', 1));
    if (std::ranges::count(entry.inputs, parts.first, &EntryPoint::Port::name) == 0 ||
        parts.second.empty()) {
      parts = {"", argument};
    }
    const auto& [chosen, path] = parts;
    XF_ASSIGN_OR_RETURN(const FileContents file, ReadFile(path, kMaxTensorFileMebibytes));
    const absl::StatusOr<NamedTensors> tensors = DecodeTensors(file.bytes);
    XF_RETURN_IF_ERROR(WithContext(tensors.status(), path));
    for (auto [name, tensor] : *tensors) {
      if (!chosen.empty()) name = chosen;
      if (name.empty()) name = std::filesystem::path(path).stem().string();
      if (!given.emplace(name, tensor).second) return Invalid("'", name, "' is given twice");
    }
  }
  std::vector<Tensor> inputs;
  for (const auto& [name, type] : entry.inputs) {
    const auto found = given.extract(name);
    if (!found) return Invalid("no --input gives '", name, "', which is ", type);
    inputs.push_back(found.mapped());
  }
  if (!given.empty()) return Invalid(entry.name, " has no input '", given.begin()->first, "'");
  return inputs;
}

// Zeros, which are valid as indices, at the example's sizes or those that are assigned.
absl::StatusOr<std::vector<Tensor>> MakeInputs(const SavedEntry& entry,
                                               const std::vector<std::string>& assignments) {
  const Graph& graph = entry.graph;
  std::vector<int64_t> symbols = entry.example;
  for (const std::string& assignment : assignments) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(assignment, '=');
    const auto symbol = std::ranges::find(graph.symbols(), parts.first, &SymbolInfo::name);
    if (symbol == graph.symbols().end()) return Invalid("there is no symbol '", parts.first, "'");
    if (!absl::SimpleAtoi(parts.second, &symbols[symbol - graph.symbols().begin()])) {
      return Invalid("--let takes NAME=INTEGER, not '", assignment, "'");
    }
  }
  std::vector<Tensor> inputs;
  for (Value x : absl::MakeSpan(graph.inputs()).first(entry.arguments())) {
    Sizes sizes;
    for (const Expr& size : graph.shape(x)) sizes.push_back(Evaluate(size, symbols));
    XF_ASSIGN_OR_RETURN(inputs.emplace_back(), Tensor::Empty(graph.dtype(x), sizes));
    std::memset(inputs.back().data(), 0, inputs.back().span_bytes());
  }
  return inputs;
}

// The median of at least `calls` calls, which take at least `seconds` in all.
absl::StatusOr<double> Time(ModelState& state, const std::string& entry,
                            absl::Span<const Tensor> inputs, size_t calls, double seconds) {
  std::vector<double> times;
  for (const auto begin = Clock::now(); times.size() < calls || SecondsSince(begin) < seconds;) {
    const auto start = Clock::now();
    XF_RETURN_IF_ERROR(state.Run(entry, inputs).status());
    times.push_back(SecondsSince(start));
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void Print(const SavedEntry& entry) {
  const Graph& graph = entry.graph;
  absl::PrintF("entry      %s\n", entry.name);
  for (Value x : absl::MakeSpan(graph.inputs()).first(entry.arguments())) {
    absl::PrintF("  input    %s: %s\n", graph.node(x).name, graph.Describe(x));
  }
  for (Value x : absl::MakeSpan(graph.outputs()).first(entry.results)) {
    absl::PrintF("  output   %s\n", graph.Describe(x));
  }
  for (const auto& [name, symbol] : graph.symbols()) {
    absl::PrintF("  size     %s from %d%s\n", name, symbol.min(),
                 symbol.max() == kNoUpperBound ? "" : absl::StrCat(" to ", symbol.max()));
  }
}

void Print(const SavedTarget& target) {
  int64_t bytes = 0;
  for (const SavedKernel& kernel : target.kernels) bytes += std::ssize(kernel.artifact);
  absl::PrintF("target     %s %s: %s, %s\n", target.plugin, target.target,
               Plural(std::ssize(target.kernels), "kernel"), FormatBytes(bytes));
}

}  // namespace

bool IsModel(const std::string& path) {
  std::string start(kModelMagic.size(), '\0');
  if (std::error_code absent; std::filesystem::is_regular_file(path, absent)) {
    std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  }
  return start == kModelMagic || absl::EndsWith(path, ".xfm");
}

absl::StatusOr<bool> RunModel(const RunOptions& options) {
  const CaseOptions& source = options.source;
  XF_RETURN_IF_ERROR(Refuse({{"--let", !source.symbols.empty()},
                             {"--seed", source.seed.has_value()},
                             {"--json", !options.json.empty()}}));
  XF_ASSIGN_OR_RETURN(Device* const device, conformance::OpenDevice(options.runner));
  XF_ASSIGN_OR_RETURN(const auto model,
                      Model::Load(source.file, device, {!options.ignore_kernels}));
  const auto entry = options.entry.empty()
                         ? model->entries().begin()
                         : std::ranges::find(model->entries(), options.entry, &EntryPoint::name);
  if (entry == model->entries().end()) {
    return Invalid(source.file, " has no entry point '", options.entry, "'");
  }
  std::vector<std::string> names;
  while (names.size() < entry->outputs.size())
    names.push_back(absl::StrCat("output_", names.size()));
  Outputs outputs({source.file, options.runner.plugin});
  XF_ASSIGN_OR_RETURN(const auto paths, ReserveResults(options.output, names, outputs));
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, ReadInputs(source.inputs, *entry));
  XF_ASSIGN_OR_RETURN(const auto state, ModelState::Create(model));
  std::vector<LaunchInfo> launches;
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> tensors,
                      state->Run(entry->name, inputs, &launches));
  NamedTensors results;
  for (const Tensor& x : tensors) results.emplace_back(names[results.size()], x);
  XF_RETURN_IF_ERROR(outputs.Write(EncodeResults(paths, results)));
  absl::PrintF("device     %s\nentry      %s, in %s\n", Describe(conformance::Summarize(*device)),
               entry->name, Plural(std::ssize(launches), "launch"));
  for (const auto& [name, x] : results) {
    absl::PrintF("%-10s %s[%s]\n", name, Name(x.dtype), absl::StrJoin(x.sizes, ", "));
  }
  if (device->simulated()) return true;
  XF_ASSIGN_OR_RETURN(const double time, Time(*state, entry->name, inputs, options.repeat, 0));
  absl::PrintF("time       %s a call (median of %d)\n", FormatSeconds(time), options.repeat);
  return true;
}

absl::StatusOr<bool> BenchModels(const BenchOptions& options) {
  constexpr int kLeastCalls = 3;
  XF_RETURN_IF_ERROR(Refuse({{"--json", !options.json.empty()}}));
  XF_ASSIGN_OR_RETURN(Device* const device, conformance::OpenDevice(options.runner));
  if (device->simulated()) {
    return Invalid(device->id(), " is simulated, so its times would say nothing about hardware");
  }
  absl::PrintF("%s\n%10s %9s %10s  %s\n", Describe(conformance::Summarize(*device)), "time",
               "launches", "first call", "entry");
  for (const std::string& file : options.files) {
    XF_ASSIGN_OR_RETURN(const ModelContents contents, ReadModel(file, /*check_weights=*/false));
    XF_ASSIGN_OR_RETURN(const auto model, Model::Load(file, device));
    XF_ASSIGN_OR_RETURN(const auto state, ModelState::Create(model));
    for (const SavedEntry& entry : contents.entries) {
      const bool fixed = entry.graph.symbols().empty() && contents.entries.size() > 1;
      const auto inputs = MakeInputs(entry, fixed ? std::vector<std::string>() : options.symbols);
      XF_RETURN_IF_ERROR(WithContext(inputs.status(), entry.name));
      std::vector<LaunchInfo> launches;
      const auto start = Clock::now();
      XF_RETURN_IF_ERROR(
          WithContext(state->Run(entry.name, *inputs, &launches).status(), entry.name));
      const double first = SecondsSince(start);
      XF_ASSIGN_OR_RETURN(const double time,
                          Time(*state, entry.name, *inputs, kLeastCalls, options.seconds));
      absl::PrintF("%10s %9d %10s  %s %s\n", FormatSeconds(time), launches.size(),
                   FormatSeconds(first), file, entry.name);
    }
  }
  return true;
}

absl::StatusOr<bool> ExplainModel(const ExplainOptions& options) {
  const CaseOptions& source = options.source;
  XF_RETURN_IF_ERROR(Refuse({{"--let", !source.symbols.empty()},
                             {"--input", !source.inputs.empty()},
                             {"--source", options.target.show_source},
                             {"--svg", !options.svg.empty()},
                             {"--json", !options.json.empty()}}));
  XF_ASSIGN_OR_RETURN(const ModelContents model, ReadModel(source.file, /*check_weights=*/true));
  for (const SavedEntry& entry : model.entries) Print(entry);
  for (const auto& [name, value, is_state, packing] : model.tensors) {
    absl::PrintF("%-10s %s: %s[%s], %s%s\n", is_state ? "state" : "weight", name, Name(value.dtype),
                 absl::StrJoin(value.sizes, ", "), FormatBytes(value.span_bytes()), packing.panel ? ", packed" : "");
  }
  for (const SavedTarget& target : model.targets) Print(target);
  return true;
}

absl::StatusOr<bool> CompileModel(const CompileOptions& options, const Plugin& plugin,
                                  const std::string& target) {
  const CaseOptions& source = options.source;
  XF_RETURN_IF_ERROR(Refuse({{"--let", !source.symbols.empty()},
                             {"--input", !source.inputs.empty()},
                             {"--source", options.target.show_source},
                             {"--output", !options.output.empty()},
                             {"--json", !options.json.empty()}}));
  XF_ASSIGN_OR_RETURN(ModelContents model, ReadModel(source.file, /*check_weights=*/true));
  XF_RETURN_IF_ERROR(AddTarget(model, plugin, target));
  XF_RETURN_IF_ERROR(WriteModel(model, source.file));
  Print(model.targets.back());
  return true;
}

}  // namespace crossfuse::cli
