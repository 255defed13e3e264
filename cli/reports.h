// The reports that programs read. docs/command.md lists their fields.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "crossfuse/conformance/runner.h"
#include "crossfuse/program.h"

namespace crossfuse::cli {

std::string DevicesJson(const std::vector<PluginListing>& plugins);

struct RunReport {
  conformance::DeviceSummary device;
  conformance::Round symbols;
  std::vector<LaunchInfo> launches;
  // A simulator's time says nothing about the hardware, so it is not taken.
  std::optional<double> first_call_seconds, warm_call_seconds;
  conformance::Verdict verdict;
};
std::string RunJson(const RunReport& report);

struct Explanation {
  std::vector<PlannedLaunch> launches;
  int64_t bytes_moved = 0;
};
std::string ExplainJson(const Explanation& plan);

struct CompiledLaunch {
  std::string name;
  CompiledKernel kernel;
};
std::string CompileJson(const std::string& target, const std::vector<CompiledLaunch>& launches);

struct CaseResult {
  std::string name, source, rerun;
  conformance::Verdict verdict;
};

struct Totals {
  int64_t passed = 0, failed = 0, skipped = 0;
  conformance::Coverage coverage;
};
Totals Count(const std::vector<CaseResult>& results);

std::string ResultsJson(const conformance::DeviceSummary& device,
                        const std::vector<CaseResult>& results);
std::string ResultsJUnit(const conformance::DeviceSummary& device,
                         const std::vector<CaseResult>& results);

}  // namespace crossfuse::cli
