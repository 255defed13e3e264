#include <algorithm>
#include <chrono>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/case_host.h"
#include "crossfuse/device_api/status.h"
#include "files.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;
using conformance::CaseArguments;

// Runs the case's first round as a user's program would, without the judge's fences.
absl::Status Measure(const Case& c, Device& device, int repeat, RunReport& report) {
  XF_ASSIGN_OR_RETURN(CaseArguments arguments, conformance::MakeArguments(c, c.rounds[0]));
  for (size_t i = 0; i < arguments.symbols.size(); ++i) {
    report.symbols[c.graph.symbols()[i].name] = arguments.symbols[i];
  }
  conformance::CaseHost host(device);
  for (Tensor& input : arguments.inputs) {
    XF_ASSIGN_OR_RETURN(input, host.Place(input));
  }
  XF_ASSIGN_OR_RETURN(
      const std::unique_ptr<Program> program,
      Program::Create(c.graph, &device, {.numerics = {.deterministic = c.deterministic}}));
  const auto call = [&]() -> absl::StatusOr<double> {
    const auto start = std::chrono::steady_clock::now();
    XF_RETURN_IF_ERROR(program->Run(arguments.View(), &host).status());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  XF_ASSIGN_OR_RETURN(const double first, call());
  report.launches = host.launches();
  if (device.simulated()) return absl::OkStatus();
  report.first_call_seconds = first;
  std::vector<double> times(repeat);
  for (double& time : times) {
    XF_ASSIGN_OR_RETURN(time, call());
  }
  std::ranges::sort(times);
  report.warm_call_seconds = times[times.size() / 2];
  return absl::OkStatus();
}

int CountOperations(const Graph& graph) {
  int count = 0;
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph.node(id);
    count += !node.operands.empty() && node.kind != NodeKind::kBroadcast;
  }
  return count;
}

void Print(const Case& c, const RunReport& report, int repeat) {
  absl::PrintF("device     %s\n", Describe(report.device));
  if (!report.symbols.empty()) {
    absl::PrintF("symbols    %s\n", absl::StrJoin(report.symbols, " ", absl::PairFormatter("=")));
  }
  if (!report.launches.empty() || !c.expect_fault) {
    absl::PrintF("fusion     %s in %s\n", Plural(CountOperations(c.graph), "op"),
                 Plural(static_cast<int64_t>(report.launches.size()), "launch"));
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
  if (report.verdict.outcome != conformance::Outcome::kPass) {
    absl::PrintF("reference  DISAGREES: %s\n", report.verdict.message);
  } else {
    absl::PrintF("reference  agrees: %s\n",
                 c.expect_fault ? "both report a fault" : Describe(report.verdict.coverage));
  }
}

}  // namespace

absl::StatusOr<bool> Run(const RunOptions& options) {
  XF_ASSIGN_OR_RETURN(const Case c, LoadCase(options.source));
  XF_ASSIGN_OR_RETURN(Device* const device, conformance::OpenDevice(options.runner));
  RunReport report{.device = conformance::Summarize(*device)};
  // Before the judge, which would otherwise do the first call's compiling.
  if (!c.expect_fault) {
    XF_RETURN_IF_ERROR(
        WithContext(Measure(c, *device, options.repeat, report), options.source.file));
  }
  report.verdict = conformance::Judge(c, *device);
  if (report.verdict.outcome == conformance::Outcome::kInvalid) {
    return Invalid(options.source.file, ": ", report.verdict.message);
  }
  Print(c, report, options.repeat);
  XF_RETURN_IF_ERROR(WriteFile(options.json, RunJson(report)));
  return report.verdict.outcome == conformance::Outcome::kPass;
}

}  // namespace crossfuse::cli
