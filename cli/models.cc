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
#include "counters.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/model_file.h"
#include "crossfuse/model.h"
#include "files.h"
#include "outputs.h"
#include "reports.h"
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

// The example's sizes, or those that are assigned.
absl::StatusOr<std::vector<int64_t>> ChooseSizes(const SavedEntry& entry,
                                                 const std::vector<std::string>& assignments) {
  const std::vector<SymbolInfo>& symbols = entry.graph.symbols();
  std::vector<int64_t> sizes = entry.example;
  for (const std::string& assignment : assignments) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(assignment, '=');
    const auto symbol = std::ranges::find(symbols, parts.first, &SymbolInfo::name);
    if (symbol == symbols.end()) return Invalid("there is no symbol '", parts.first, "'");
    if (!absl::SimpleAtoi(parts.second, &sizes[symbol - symbols.begin()])) {
      return Invalid("--let takes NAME=INTEGER, not '", assignment, "'");
    }
  }
  XF_RETURN_IF_ERROR(VerifySizes(entry.graph, sizes));
  return sizes;
}

// Zeros, which are valid as indices, where the device can read them.
absl::StatusOr<std::vector<Tensor>> MakeInputs(const SavedEntry& entry,
                                               absl::Span<const int64_t> symbols, Device* device) {
  const Graph& graph = entry.graph;
  std::vector<Tensor> inputs;
  for (Value x : absl::MakeSpan(graph.inputs()).first(entry.arguments())) {
    Sizes sizes;
    for (const Expr& size : graph.shape(x)) sizes.push_back(Evaluate(size, symbols));
    XF_ASSIGN_OR_RETURN(Tensor zeros, Tensor::Empty(graph.dtype(x), sizes));
    std::memset(zeros.data(), 0, zeros.span_bytes());
    if (!device->host_memory()) {
      XF_ASSIGN_OR_RETURN(zeros, zeros.CopyTo(device));
    }
    inputs.push_back(std::move(zeros));
  }
  return inputs;
}

absl::StatusOr<std::vector<Tensor>> FirstCall(ModelState& state, absl::Span<const Tensor> inputs,
                                              RunReport& report) {
  const auto start = Clock::now();
  absl::StatusOr<std::vector<Tensor>> results = state.Run(report.entry, inputs, &report.launches);
  if (!report.device.simulated) report.first_call_seconds = SecondsSince(start);
  return results;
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

// A simulator's times would say nothing about hardware, so `counters` is there to take its counts.
absl::Status Measure(const SavedEntry& entry, const std::vector<std::string>& assignments,
                     ModelState& state, Device* device, double seconds, CounterFile* counters,
                     RunReport& report) {
  constexpr int kLeastCalls = 3;
  XF_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, ChooseSizes(entry, assignments));
  for (size_t i = 0; i < sizes.size(); ++i)
    report.symbols[entry.graph.symbols()[i].name] = sizes[i];
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, MakeInputs(entry, sizes, device));
  XF_RETURN_IF_ERROR(FirstCall(state, inputs, report).status());
  const std::string label = absl::StrCat(report.name, " ", entry.name);
  if (!counters) {
    XF_ASSIGN_OR_RETURN(report.warm_call_seconds,
                        Time(state, entry.name, inputs, kLeastCalls, seconds));
    absl::PrintF("%10s %9d %10s  %s\n", FormatSeconds(*report.warm_call_seconds),
                 report.launches.size(), FormatSeconds(*report.first_call_seconds), label);
    return absl::OkStatus();
  }
  XF_ASSIGN_OR_RETURN(report.counters, counters->Take());
  if (report.counters.empty() && report.bytes_moved() > 0) {
    return Invalid(device->id(), " is simulated, so its times would say nothing about hardware");
  }
  for (const std::string& kernel : report.counters)
    XF_RETURN_IF_ERROR(PrintCounters(kernel, label));
  return absl::OkStatus();
}

void Print(const ModelContents& model, const SavedEntry& entry) {
  if (entry.name.empty()) return;
  const Graph& graph = entry.graph;
  absl::PrintF("entry      %s\n", entry.name);
  for (Value x : absl::MakeSpan(graph.inputs()).first(entry.arguments())) {
    absl::PrintF("  input    %s: %s\n", graph.node(x).name, graph.Describe(x));
  }
  const SavedEntry& last = LastGraph(model, entry);
  for (Value x : absl::MakeSpan(last.graph.outputs()).first(last.results)) {
    absl::PrintF("  output   %s\n", last.graph.Describe(x));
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
  XF_RETURN_IF_ERROR(
      Refuse({{"--let", !source.symbols.empty()}, {"--seed", source.seed.has_value()}}));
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
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> inputs, ReadInputs(source.inputs, *entry));
  XF_ASSIGN_OR_RETURN(const auto state, ModelState::Create(model));
  RunReport report{
      .name = source.file, .entry = entry->name, .device = conformance::Summarize(*device)};
  XF_ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, FirstCall(*state, inputs, report));
  NamedTensors results;
  for (const Tensor& x : tensors) results.emplace_back(names[results.size()], x);
  XF_RETURN_IF_ERROR(outputs.Write(EncodeResults(paths, results)));
  absl::PrintF("device     %s\nentry      %s, in %s\n", Describe(report.device), entry->name,
               Plural(std::ssize(report.launches), "launch"));
  for (const auto& [name, x] : results) {
    absl::PrintF("%-10s %s[%s]\n", name, Name(x.dtype), absl::StrJoin(x.sizes, ", "));
  }
  if (!device->simulated()) {
    XF_ASSIGN_OR_RETURN(report.warm_call_seconds,
                        Time(*state, entry->name, inputs, options.repeat, 0));
    absl::PrintF("time       %s a call (median of %d)\n", FormatSeconds(*report.warm_call_seconds),
                 options.repeat);
  }
  XF_RETURN_IF_ERROR(outputs.Write(options.json, RunJson(report)));
  return true;
}

absl::StatusOr<bool> BenchModels(const BenchOptions& options) {
  Outputs outputs(options.files);
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_ASSIGN_OR_RETURN(Device* const device, conformance::OpenDevice(options.runner));
  const conformance::DeviceSummary summary = conformance::Summarize(*device);
  absl::PrintF("%s\n", Describe(summary));
  std::unique_ptr<CounterFile> counters;
  if (device->simulated()) {
    XF_ASSIGN_OR_RETURN(counters, CounterFile::Create());
    PrintCounterHeading();
  } else {
    absl::PrintF("%10s %9s %10s  %s\n", "time", "launches", "first call", "entry");
  }
  std::vector<RunReport> reports;
  for (const std::string& file : options.files) {
    XF_ASSIGN_OR_RETURN(const ModelContents contents, ReadModel(file, /*check_weights=*/false));
    XF_ASSIGN_OR_RETURN(const auto model, Model::Load(file, device));
    XF_ASSIGN_OR_RETURN(const auto state, ModelState::Create(model));
    for (const SavedEntry& entry : contents.entries) {
      if (entry.name.empty()) continue;
      const bool fixed = entry.graph.symbols().empty() && model->entries().size() > 1;
      RunReport report{.name = file, .entry = entry.name, .device = summary};
      const absl::Status status =
          Measure(entry, fixed ? std::vector<std::string>() : options.symbols, *state, device,
                  options.seconds, counters.get(), report);
      XF_RETURN_IF_ERROR(WithContext(status, entry.name));
      reports.push_back(std::move(report));
    }
  }
  XF_RETURN_IF_ERROR(outputs.Write(options.json, BenchJson(reports)));
  return true;
}

absl::StatusOr<bool> ExplainModel(const ExplainOptions& options) {
  const CaseOptions& source = options.source;
  XF_RETURN_IF_ERROR(Refuse({{"--let", !source.symbols.empty()},
                             {"--input", !source.inputs.empty()},
                             {"--source", options.target.show_source},
                             {"--svg", !options.svg.empty()}}));
  Outputs outputs({source.file});
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_ASSIGN_OR_RETURN(const ModelContents model, ReadModel(source.file, /*check_weights=*/true));
  for (const SavedEntry& entry : model.entries) Print(model, entry);
  for (const auto& [name, value, is_state, packing] : model.tensors) {
    absl::PrintF("%-10s %s: %s[%s], %s%s\n", is_state ? "state" : "weight", name, Name(value.dtype),
                 absl::StrJoin(value.sizes, ", "), FormatBytes(value.span_bytes()),
                 packing.panel ? ", packed" : "");
  }
  for (const SavedTarget& target : model.targets) Print(target);
  XF_RETURN_IF_ERROR(outputs.Write(options.json, ModelJson(model)));
  return true;
}

absl::StatusOr<bool> CompileModel(const CompileOptions& options, const Plugin& plugin,
                                  const std::string& target) {
  const CaseOptions& source = options.source;
  XF_RETURN_IF_ERROR(Refuse({{"--let", !source.symbols.empty()},
                             {"--input", !source.inputs.empty()},
                             {"--source", options.target.show_source},
                             {"--output", !options.output.empty()}}));
  Outputs outputs({source.file, options.target.runner.plugin});
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_ASSIGN_OR_RETURN(ModelContents model, ReadModel(source.file, /*check_weights=*/true));
  XF_RETURN_IF_ERROR(AddTarget(model, plugin, target));
  XF_RETURN_IF_ERROR(WriteModel(model, source.file));
  Print(model.targets.back());
  XF_RETURN_IF_ERROR(outputs.Write(options.json, TargetJson(model.targets.back())));
  return true;
}

}  // namespace crossfuse::cli
