#include <unistd.h>

#include <filesystem>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/conformance/models.h"
#include "crossfuse/conformance/suite.h"
#include "crossfuse/device_api/status.h"
#include "files.h"
#include "outputs.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;
using conformance::Expectations;
using conformance::Tier;
using conformance::Verdict;

absl::StatusOr<std::vector<Case>> AllCases(const ConformanceOptions& options) {
  const Tier tier = options.quick                            ? Tier::kQuick
                    : options.full || !options.names.empty() ? Tier::kFull
                                                             : Tier::kDefault;
  if (options.files.empty() && options.models) return conformance::BuiltInModels();
  if (options.files.empty()) return conformance::BuiltInCases(tier);
  std::vector<Case> cases;
  for (const std::string& file : options.files) {
    XF_ASSIGN_OR_RETURN(std::vector<Case> loaded, LoadCases(file));
    for (Case& c : loaded) {
      if (c.tier <= tier) cases.push_back(std::move(c));
    }
  }
  return cases;
}

absl::StatusOr<std::vector<Case>> ChosenCases(const ConformanceOptions& options) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(options.shard, absl::MaxSplits('/', 1));
  int shard = 0, shards = 0;
  if (!absl::SimpleAtoi(parts.first, &shard) || !absl::SimpleAtoi(parts.second, &shards) ||
      shard < 1 || shard > shards) {
    return Invalid("--shard takes I/N with I from 1 to N, not '", options.shard, "'");
  }
  XF_ASSIGN_OR_RETURN(std::vector<Case> cases, AllCases(options));
  for (const std::string& name : options.names) {
    if (absl::c_none_of(cases, [&](const Case& c) { return c.name == name; })) {
      return Invalid("there is no case called '", name, "'");
    }
  }
  std::erase_if(cases, [&](const Case& c) {
    const auto matches = [&](auto& filter) { return conformance::MatchesPattern(c.name, filter); };
    return !(options.filters.empty() && options.names.empty()) &&
           absl::c_none_of(options.filters, matches) &&
           !absl::c_linear_search(options.names, c.name);
  });
  if (cases.empty()) return Invalid("no case is chosen; --list shows their names");
  std::vector<Case> chosen;
  for (size_t i = shard - 1; i < cases.size(); i += shards) chosen.push_back(std::move(cases[i]));
  return chosen;
}

// Those that were named, or else the file beside the plugin, if there is one.
absl::StatusOr<Expectations> LoadExpectations(std::string path, const std::string& plugin) {
  if (path.empty()) {
    path = std::filesystem::path(plugin).replace_extension(".expectations").string();
    if (std::error_code error; !std::filesystem::exists(path, error)) return Expectations();
  }
  XF_ASSIGN_OR_RETURN(const FileContents file, ReadFile(path));
  absl::StatusOr<Expectations> expectations = Expectations::Parse(file.bytes);
  if (!expectations.ok()) return Invalid(path, ":", expectations.status().message());
  return expectations;
}

// Each costs a compilation, and a broken plugin may fail thousands of cases.
void AddCode(const std::vector<Case>& cases, bool all, conformance::Runner& runner,
             std::vector<CaseResult>& results) {
  constexpr int kMostFailures = 100;
  for (int i = 0, failures = 0; i < cases.size(); ++i) {
    const conformance::Outcome outcome = results[i].verdict.outcome;
    if (!all && !(IsFailure(outcome) && ++failures <= kMostFailures)) continue;
    results[i].text = PrintCase(cases[i]);
    if (outcome != conformance::Outcome::kTimeout &&
        outcome != conformance::Outcome::kOutOfMemory &&
        outcome != conformance::Outcome::kUnsupported) {
      results[i].code = runner.Code(cases[i]);
    }
  }
}

// Writes the case into `folder`, which if it is empty becomes a new temporary one. Gives the path.
absl::StatusOr<std::string> Save(const Case& c, std::string name, std::string& folder,
                                 Outputs& outputs) {
  if (folder.empty()) {
    std::error_code error;
    std::string made = std::filesystem::temp_directory_path(error) / "crossfuse_XXXXXX";
    if (error || mkdtemp(made.data()) == nullptr) {
      return Invalid("cannot make a temporary folder for a wrong kernel; name one with --save");
    }
    folder = made;
  }
  std::ranges::replace_if(name, std::not_fn(absl::ascii_isalnum), '_');
  const std::string path = absl::StrCat(folder, "/", name, ".xf");
  XF_RETURN_IF_ERROR(outputs.Reserve(path, FileKind::kGraph));
  XF_RETURN_IF_ERROR(outputs.Write(path, PrintCase(c)));
  return path;
}

absl::StatusOr<bool> Merge(const ConformanceOptions& options, const Outputs& outputs) {
  std::vector<std::string> reports;
  for (const std::string& path : options.merge) {
    XF_ASSIGN_OR_RETURN(const FileContents file, ReadFile(path, /*max_mebibytes=*/512));
    XF_RETURN_IF_ERROR(WithContext(CheckResultsJson(file.bytes), path));
    reports.emplace_back(file.bytes);
  }
  XF_RETURN_IF_ERROR(outputs.Write(options.html, ResultsHtml(reports)));
  return true;
}

}  // namespace

absl::StatusOr<bool> Conformance(const ConformanceOptions& options) {
  std::vector<std::string> inputs = options.merge.empty() ? options.files : options.merge;
  inputs.insert(inputs.end(), {options.expectations, options.runner.plugin});
  Outputs outputs(std::move(inputs));
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_RETURN_IF_ERROR(outputs.Reserve(options.html, FileKind::kOther));
  XF_RETURN_IF_ERROR(outputs.Reserve(options.junit, FileKind::kOther));
  XF_RETURN_IF_ERROR(outputs.ReserveFolder(options.save));
  if (!options.merge.empty()) return Merge(options, outputs);
  XF_ASSIGN_OR_RETURN(const std::vector<Case> cases, ChosenCases(options));
  if (options.list || options.print) {
    for (const Case& c : cases) {
      absl::PrintF("%s\n", options.list ? c.name : absl::StrCat("# ", c.name, "\n", PrintCase(c)));
    }
    return true;
  }
  XF_ASSIGN_OR_RETURN(const auto runner, conformance::Runner::Create(options.runner));
  const conformance::DeviceSummary& device = runner->device();
  XF_ASSIGN_OR_RETURN(const Expectations expectations,
                      LoadExpectations(options.expectations, device.plugin_path));
  absl::PrintF("%s on %s\n", Plural(std::ssize(cases), "case"), Describe(device));

  std::string rerun = RerunCommand("conformance", options.runner, device);
  const std::string rerun_file = rerun;
  if (options.models) absl::StrAppend(&rerun, " --models");
  for (const std::string& file : options.files) absl::StrAppend(&rerun, " ", ShellWord(file));
  std::vector<CaseResult> results;
  std::vector<size_t> supported;
  for (const Case& c : cases) {
    const std::optional<Verdict> skipped = expectations.Skip(c);
    if (!skipped) supported.push_back(results.size());
    results.push_back({c.name, c.about, c.source,
                       absl::StrCat(rerun, " --case ", ShellWord(c.name)),
                       skipped.value_or(Verdict())});
  }
  Progress progress(std::ssize(supported));
  std::string folder = options.save;
  for (size_t i : options.models ? std::exchange(supported, {}) : std::vector<size_t>()) {
    const auto [verdict, culprit] = runner->RunModel(cases[i]);
    results[i].verdict = expectations.Apply(cases[i], verdict);
    if (culprit && IsFailure(results[i].verdict.outcome)) {
      XF_ASSIGN_OR_RETURN(const std::string path, Save(*culprit, cases[i].name, folder, outputs));
      results[i].rerun = absl::StrCat(rerun_file, " ", ShellWord(path));
    }
    progress.Add(results[i]);
  }
  runner->Run(
      std::ssize(supported), [&](int64_t i) { return cases[supported[i]]; },
      [&](int64_t i, const Verdict& verdict) {
        CaseResult& result = results[supported[i]];
        result.verdict = expectations.Apply(cases[supported[i]], verdict);
        progress.Add(result);
        return true;
      });
  progress.Clear();
  if (!options.json.empty() || !options.html.empty())
    AddCode(cases, options.all_code, *runner, results);
  absl::StatusOr<bool> passed = PrintTotals(results);
  const std::string json = ResultsJson(device, results);
  XF_RETURN_IF_ERROR(outputs.Write(options.json, json));
  XF_RETURN_IF_ERROR(outputs.Write(options.html, ResultsHtml({json})));
  XF_RETURN_IF_ERROR(outputs.Write(options.junit, ResultsJUnit(device, results)));
  return passed;
}

}  // namespace crossfuse::cli
