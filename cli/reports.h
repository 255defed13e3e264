// The reports that programs read. docs/reference/command.md lists their fields.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "crossfuse/conformance/runner.h"
#include "crossfuse/internal/model_file.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/program.h"

namespace crossfuse::cli {

std::string DevicesJson(const std::vector<PluginListing>& plugins);

struct RunReport {
  std::string name;
  std::string entry;  // Of a saved model.
  conformance::DeviceSummary device;
  conformance::Round symbols;
  std::vector<LaunchInfo> launches;
  // A simulator's time says nothing about the hardware, so it is not taken.
  std::optional<double> first_call_seconds, warm_call_seconds, copy_seconds;
  std::vector<std::string> counters;  // A simulator's JSON object for each device kernel.
  std::optional<conformance::Verdict> verdict;

  int64_t bytes_moved() const;
};
std::string RunJson(const RunReport& report);
std::string BenchJson(const std::vector<RunReport>& reports);

struct Roofline;
std::string RooflineJson(const Roofline& roofline);
// One page that needs no other file.
std::string RooflineHtml(const std::string& json);

struct CacheReport {
  std::string directory;
  int64_t kernels = 0, choices = 0, bytes = 0, limit_bytes = 0;
  bool cleared = false;
};
std::string CacheJson(const CacheReport& report);

struct Explanation {
  std::vector<PlannedLaunch> launches;
  int64_t bytes_moved = 0, least_bytes = 0;
};
std::string ExplainJson(const Explanation& plan);

struct CompiledLaunch {
  std::string name;
  CompiledKernel kernel;
};
std::string CompileJson(const std::string& target, const std::vector<CompiledLaunch>& launches);

std::string ModelJson(const ModelContents& model);
std::string TargetJson(const SavedTarget& target);

struct CaseResult {
  std::string name, about, source, rerun;
  conformance::Verdict verdict;
  std::string text, code;  // The case, and what the plugin generated for it.
};

struct Totals {
  int64_t passed = 0, failed = 0, skipped = 0;
  int64_t unjudged = 0;  // Those of the failed that say nothing about the device.
  conformance::Coverage coverage;
};
Totals Count(const std::vector<CaseResult>& results);

std::string ResultsJson(const conformance::DeviceSummary& device,
                        const std::vector<CaseResult>& results);
std::string ResultsJUnit(const conformance::DeviceSummary& device,
                         const std::vector<CaseResult>& results);

// Whether the text is a report that ResultsJson made.
absl::Status CheckResultsJson(absl::string_view json);
// One page that needs no other file, with a column for each such report.
std::string ResultsHtml(const std::vector<std::string>& reports);

// Text that is safe inside an XML element or attribute.
std::string Xml(absl::string_view text);

}  // namespace crossfuse::cli
