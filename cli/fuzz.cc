// The two subcommands that shrink failures: fuzz and reduce.
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/device_api/status.h"
#include "files.h"
#include "outputs.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;
using conformance::Outcome;
using conformance::Verdict;

// A smaller case that ends as `c` did, with its own verdict's message as its description.
Case ReduceFailure(conformance::Runner& runner, const Case& c, const Verdict& verdict) {
  std::string message = verdict.message;
  Case reduced = conformance::Shrink(c, [&](const Case& candidate) {
    const Verdict now = runner.Run(candidate);
    if (now.outcome == verdict.outcome) message = now.message;
    return now.outcome == verdict.outcome;
  });
  reduced.about =
      absl::StrReplaceAll(absl::StrCat("On ", runner.device().id, ": ", message), {{"\n", " "}});
  return reduced;
}

// Prints the case, or writes it into the folder if there is one.
absl::Status Keep(const Case& c, const std::string& folder, Outputs& outputs) {
  if (folder.empty()) {
    absl::PrintF("\n# %s\n%s\n", c.name, PrintCase(c));
    return absl::OkStatus();
  }
  const std::string path = absl::StrCat(folder, "/fuzz_", c.seed, ".xf");
  XF_RETURN_IF_ERROR(outputs.Reserve(path, FileKind::kGraph));
  XF_RETURN_IF_ERROR(outputs.Write(path, PrintCase(c)));
  absl::PrintF("wrote %s (%s)\n", path, Plural(c.graph.size(), "node"));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> Fuzz(const FuzzOptions& options) {
  Outputs outputs({options.runner.plugin});
  XF_RETURN_IF_ERROR(outputs.ReserveFolder(options.save));
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  const auto make = [&](int64_t i) { return RandomCase(options.seed + i, options.graphs); };
  if (options.print) {
    for (int64_t i = 0; i < options.count; ++i)
      XF_RETURN_IF_ERROR(Keep(make(i), options.save, outputs));
    return true;
  }
  XF_ASSIGN_OR_RETURN(const auto runner, conformance::Runner::Create(options.runner));
  absl::PrintF("%s on %s\n", Plural(options.count, "random graph"), Describe(runner->device()));
  std::string rerun = RerunCommand("fuzz", options.runner, runner->device());
  const conformance::FuzzOptions defaults;
  if (options.graphs.max_steps != defaults.max_steps) {
    absl::StrAppend(&rerun, " --max-steps ", options.graphs.max_steps);
  }
  if (options.graphs.max_elements != defaults.max_elements) {
    absl::StrAppend(&rerun, " --max-elements ", options.graphs.max_elements);
  }
  if (options.graphs.contractions != defaults.contractions) {
    absl::StrAppend(&rerun, " --contractions ", options.graphs.contractions);
  }
  if (options.graphs.sorts != defaults.sorts) {
    absl::StrAppend(&rerun, " --sorts ", options.graphs.sorts);
  }
  if (options.graphs.convolutions != defaults.convolutions) {
    absl::StrAppend(&rerun, " --convolutions ", options.graphs.convolutions);
  }
  if (options.graphs.attention != defaults.attention) {
    absl::StrAppend(&rerun, " --attention ", options.graphs.attention);
  }

  std::vector<CaseResult> results;
  std::vector<std::pair<int64_t, Verdict>> failures;
  Progress progress(options.count);
  runner->Run(options.count, make, [&](int64_t i, const Verdict& verdict) {
    const uint64_t seed = options.seed + i;
    results.push_back({.name = absl::StrCat("fuzz/", seed),
                       .rerun = absl::StrCat(rerun, " --seed ", seed, " --count 1"),
                       .verdict = verdict});
    progress.Add(results.back());
    if (IsFailure(verdict.outcome)) failures.emplace_back(i, verdict);
    return std::ssize(failures) < options.max_failures;
  });
  progress.Clear();
  for (const auto& [i, verdict] : failures) {
    // Each step in reducing a hang would wait for the whole time limit.
    const bool reduce = !options.no_reduce && verdict.outcome != Outcome::kTimeout &&
                        verdict.outcome != Outcome::kOutOfMemory;
    if (!reduce && options.save.empty()) continue;
    XF_RETURN_IF_ERROR(
        Keep(reduce ? ReduceFailure(*runner, make(i), verdict) : make(i), options.save, outputs));
  }
  if (std::ssize(results) < options.count) {
    absl::PrintF("stopped after %s\n", Plural(std::ssize(failures), "failure"));
  }
  absl::StatusOr<bool> passed = PrintTotals(results);
  XF_RETURN_IF_ERROR(outputs.Write(options.json, ResultsJson(runner->device(), results)));
  return passed;
}

absl::StatusOr<bool> Reduce(const ReduceOptions& options) {
  Outputs outputs({options.source.file, options.runner.plugin});
  XF_RETURN_IF_ERROR(outputs.Reserve(options.output, FileKind::kGraph));
  XF_ASSIGN_OR_RETURN(const Case c, LoadCase(options.source, Purpose::kRun));
  XF_ASSIGN_OR_RETURN(const auto runner, conformance::Runner::Create(options.runner));
  const Verdict verdict = runner->Run(c);
  if (IsUnjudged(verdict.outcome)) {
    return Invalid(options.source.file, ": ", verdict.message);
  }
  if (verdict.outcome == Outcome::kPass) {
    return Invalid(options.source.file, " passes on ", runner->device().id,
                   ", so there is nothing to reduce");
  }
  const Case reduced = ReduceFailure(*runner, c, verdict);
  if (options.output.empty()) absl::PrintF("%s", PrintCase(reduced));
  XF_RETURN_IF_ERROR(outputs.Write(options.output, PrintCase(reduced)));
  absl::FPrintF(stderr, "reduced %s to %d\n", Plural(c.graph.size(), "node"), reduced.graph.size());
  return true;
}

}  // namespace crossfuse::cli
