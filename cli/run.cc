// The two subcommands that run one graph as a user's program would: run and bench.
#include <algorithm>
#include <chrono>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "commands.h"
#include "console.h"
#include "counters.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/case_host.h"
#include "crossfuse/conformance/models.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/reference_parts.h"
#include "files.h"
#include "models.h"
#include "results.h"
#include "roofline.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;
using conformance::CaseArguments;

std::vector<std::string> ResultNames(const Graph& graph) {
  std::vector<std::string> names;
  for (size_t i = 0; i < graph.outputs().size(); ++i) names.push_back(absl::StrCat("output_", i));
  for (const InputUpdate& update : graph.updates()) {
    names.push_back(absl::StrCat("input_", graph.node(update.input).ref));
  }
  return names;
}

// One round of a case on a device, without the judge's fences.
class Session {
 public:
  explicit Session(Device& device) : device_(device), host_(device) {}

  // Makes the first call, and returns host copies of its outputs and updated inputs.
  absl::StatusOr<NamedTensors> Start(const Case& c, const conformance::Round& round,
                                     RunReport& report) {
    report.name = c.name;
    report.device = conformance::Summarize(device_);
    XF_ASSIGN_OR_RETURN(arguments_, conformance::MakeArguments(c, round));
    for (size_t i = 0; i < arguments_.symbols.size(); ++i) {
      report.symbols[c.graph.symbols()[i].name] = arguments_.symbols[i];
    }
    for (Tensor& input : arguments_.inputs) {
      XF_ASSIGN_OR_RETURN(input, host_.Place(input));
    }
    XF_ASSIGN_OR_RETURN(
        program_,
        Program::Create(c.graph, &device_, {.numerics = {.deterministic = c.deterministic}}));
    const auto start = Clock::now();
    XF_ASSIGN_OR_RETURN(const std::vector<Tensor> outputs,
                        program_->Run(arguments_.View(), &host_));
    if (!device_.simulated()) report.first_call_seconds = SecondsSince(start);
    report.launches = host_.launches();
    const std::vector<std::string> names = ResultNames(c.graph);
    NamedTensors results;
    for (const Tensor& x : outputs) results.emplace_back(names[results.size()], x);
    for (const InputUpdate& update : c.graph.updates()) {
      results.emplace_back(names[results.size()],
                           arguments_.inputs[c.graph.node(update.input).ref]);
    }
    for (auto& [name, tensor] : results) {
      XF_ASSIGN_OR_RETURN(tensor, tensor.CopyTo(nullptr));
      XF_ASSIGN_OR_RETURN(tensor, reference::RowMajor(tensor));
    }
    return results;
  }

  // The median of at least `calls` more calls, which take at least `seconds` in all.
  absl::StatusOr<double> Time(int calls, double seconds) {
    std::vector<double> times;
    for (const auto begin = Clock::now(); times.size() < calls || SecondsSince(begin) < seconds;) {
      conformance::CaseHost host(device_);
      const auto start = Clock::now();
      XF_RETURN_IF_ERROR(program_->Run(arguments_.View(), &host).status());
      times.push_back(SecondsSince(start));
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

 private:
  using Clock = std::chrono::steady_clock;
  static double SecondsSince(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  }

  Device& device_;
  conformance::CaseHost host_;
  CaseArguments arguments_;
  std::unique_ptr<Program> program_;
};

int CountOperations(const Graph& graph) {
  int count = 0;
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph.node(id);
    count += !node.operands.empty() && node.kind != NodeKind::kBroadcast;
  }
  return count;
}

std::string Symbols(const RunReport& report) {
  return absl::StrJoin(report.symbols, " ", absl::PairFormatter("="));
}

void Print(const Case& c, const RunReport& report, int repeat) {
  absl::PrintF("device     %s\n", Describe(report.device));
  if (!report.symbols.empty()) absl::PrintF("symbols    %s\n", Symbols(report));
  if (!c.expect_fault) {
    absl::PrintF("fusion     %s in %s\n", Plural(CountOperations(c.graph), "op"),
                 Plural(std::ssize(report.launches), "launch"));
  }
  for (const LaunchInfo& launch : report.launches) {
    absl::PrintF("launch     %s: %s, reads %s, writes %s\n", launch.name,
                 Plural(launch.device_kernels, "kernel"), FormatBytes(launch.bytes_read),
                 FormatBytes(launch.bytes_written));
  }
  if (report.warm_call_seconds) {
    absl::PrintF("time       %s a call (median of %d), after %s for the first\n",
                 FormatSeconds(*report.warm_call_seconds), repeat,
                 FormatSeconds(*report.first_call_seconds));
  } else if (report.device.simulated) {
    absl::PrintF("time       not measured: the device is simulated on the CPU\n");
  }
  if (report.verdict->outcome != conformance::Outcome::kPass) {
    absl::PrintF("reference  DISAGREES: %s\n", report.verdict->message);
  } else {
    absl::PrintF("reference  agrees: %s\n",
                 c.expect_fault ? "both report a fault" : Describe(report.verdict->coverage));
  }
}

// Times a round, and then the device's own kernel for a copy that moves as many bytes.
absl::StatusOr<RunReport> Measure(const Case& c, const conformance::Round& round, Device& device,
                                  double seconds) {
  constexpr int kLeastCalls = 3;
  RunReport report, unused;
  Session session(device), copying(device);
  XF_RETURN_IF_ERROR(session.Start(c, round, report).status());
  XF_ASSIGN_OR_RETURN(report.warm_call_seconds, session.Time(kLeastCalls, seconds));
  Case copy;
  const Value x = copy.graph.Input(DType::kI32, {report.bytes_moved() / 8}, "x");
  copy.graph.Output(copy.graph.Materialize(x, {1}));
  XF_RETURN_IF_ERROR(copying.Start(copy, {}, unused).status());
  XF_ASSIGN_OR_RETURN(report.copy_seconds, copying.Time(kLeastCalls, seconds));
  return report;
}

// A simulator's times would say nothing about hardware, so this shows its counts.
absl::StatusOr<std::vector<RunReport>> CountAll(const std::vector<Case>& cases, Device& device) {
  XF_ASSIGN_OR_RETURN(const std::unique_ptr<CounterFile> file, CounterFile::Create());
  std::vector<RunReport> reports;
  for (const Case& c : cases) {
    for (const conformance::Round& round : c.rounds) {
      RunReport& report = reports.emplace_back();
      XF_RETURN_IF_ERROR(WithContext(Session(device).Start(c, round, report).status(), c.name));
      XF_ASSIGN_OR_RETURN(report.counters, file->Take());
      if (report.counters.empty() && report.bytes_moved() > 0) {
        return Invalid(device.id(),
                       " is simulated, so its times would say nothing about hardware, and its "
                       "simulator counted nothing");
      }
      if (reports.size() == 1) {
        absl::PrintF("%s\n", Describe(report.device));
        PrintCounterHeading();
      }
      for (const std::string& kernel : report.counters) {
        XF_RETURN_IF_ERROR(PrintCounters(kernel, absl::StrCat(c.name, " ", Symbols(report))));
      }
    }
  }
  return reports;
}

absl::StatusOr<std::vector<RunReport>> TimeAll(const std::vector<Case>& cases, Device& device,
                                               double seconds) {
  absl::PrintF("%s\n%10s %8s %10s %9s %10s  %s\n", Describe(conformance::Summarize(device)), "time",
               "GB/s", "plain copy", "launches", "first call", "graph");
  std::vector<RunReport> reports;
  for (const Case& c : cases) {
    for (const conformance::Round& round : c.rounds) {
      const absl::StatusOr<RunReport> report = Measure(c, round, device, seconds);
      XF_RETURN_IF_ERROR(WithContext(report.status(), c.name));
      const double time = *report->warm_call_seconds;
      absl::PrintF("%10s %8.1f %10s %9d %10s  %s %s\n", FormatSeconds(time),
                   static_cast<double>(report->bytes_moved()) / time / 1e9,
                   FormatSeconds(*report->copy_seconds), report->launches.size(),
                   FormatSeconds(*report->first_call_seconds), c.name, Symbols(*report));
      reports.push_back(*report);
    }
  }
  return reports;
}

}  // namespace

absl::StatusOr<bool> Run(const RunOptions& options) {
  const std::string& file = options.source.file;
  if (IsModel(file)) return RunModel(options);
  if (!options.entry.empty() || options.ignore_kernels) {
    return Invalid("--entry and --ignore-kernels are for saved models, and ", file, " is none");
  }
  XF_ASSIGN_OR_RETURN(const Case c, LoadCase(options.source, Purpose::kRun));
  if (c.expect_fault && !options.output.empty()) {
    return Invalid("the case expects a fault, so it has no results to write");
  }
  Outputs outputs({file, options.runner.plugin});
  XF_ASSIGN_OR_RETURN(const auto result_paths,
                      ReserveResults(options.output, ResultNames(c.graph), outputs));
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_ASSIGN_OR_RETURN(Device* const device, conformance::OpenDevice(options.runner));
  RunReport report{.name = c.name, .device = conformance::Summarize(*device)};
  // Before the judge, which would otherwise do the first call's compiling.
  if (!c.expect_fault) {
    Session session(*device);
    const absl::StatusOr<NamedTensors> results = session.Start(c, c.rounds[0], report);
    XF_RETURN_IF_ERROR(WithContext(results.status(), file));
    XF_RETURN_IF_ERROR(outputs.Write(EncodeResults(result_paths, *results)));
    if (!device->simulated()) {
      XF_ASSIGN_OR_RETURN(report.warm_call_seconds, session.Time(options.repeat, 0));
    }
  }
  report.verdict = conformance::Judge(c, *device);
  if (IsUnjudged(report.verdict->outcome)) {
    return Invalid(file, ": ", report.verdict->message);
  }
  Print(c, report, options.repeat);
  XF_RETURN_IF_ERROR(outputs.Write(options.json, RunJson(report)));
  return report.verdict->outcome == conformance::Outcome::kPass;
}

absl::StatusOr<bool> Bench(const BenchOptions& options) {
  if (std::ranges::any_of(options.files, IsModel)) {
    if (!options.html.empty()) return Invalid("--html takes graphs and cases, and no saved model");
    return BenchModels(options);
  }
  if (options.width % 64 != 0) return Invalid("--width takes a multiple of 64");
  Outputs outputs(options.files);
  XF_RETURN_IF_ERROR(outputs.Reserve(options.html, FileKind::kOther));
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_ASSIGN_OR_RETURN(Device* const device, conformance::OpenDevice(options.runner));
  std::vector<Case> cases;
  for (const std::string& file : options.files) {
    XF_ASSIGN_OR_RETURN(const std::vector<Case> loaded, LoadCases(file));
    cases.insert(cases.end(), loaded.begin(), loaded.end());
  }
  for (Case& c : cases) XF_RETURN_IF_ERROR(WithContext(SetSymbols(options.symbols, c), c.name));
  if (options.files.empty() || !options.html.empty()) {
    if (options.files.empty() && !options.symbols.empty()) return Invalid("--let needs a file");
    if (options.files.empty()) cases = conformance::BuiltInModels(options.width);
    XF_ASSIGN_OR_RETURN(const Roofline roofline, MeasureRoofline(cases, *device));
    PrintRoofline(roofline);
    const std::string json = RooflineJson(roofline);
    XF_RETURN_IF_ERROR(outputs.Write({{options.json, json}, {options.html, RooflineHtml(json)}}));
    return true;
  }
  XF_ASSIGN_OR_RETURN(
      const std::vector<RunReport> reports,
      device->simulated() ? CountAll(cases, *device) : TimeAll(cases, *device, options.seconds));
  XF_RETURN_IF_ERROR(outputs.Write(options.json, BenchJson(reports)));
  return true;
}

}  // namespace crossfuse::cli
