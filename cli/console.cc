#include "console.h"

#include <unistd.h>

#include <cstdio>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace crossfuse::cli {

using absl::StrCat;

std::string Describe(const conformance::DeviceSummary& device) {
  return StrCat(device.id, device.simulated ? " (simulated)" : "", ": ", device.name);
}

std::string Describe(const conformance::Coverage& coverage) {
  std::string text = StrCat(Plural(coverage.exact, "element"), " exact, ", coverage.bounded,
                            " within their error bounds");
  if (coverage.unconstrained > 0)
    absl::StrAppend(&text, ", ", coverage.unconstrained, " unbounded");
  return text;
}

std::string Plural(int64_t count, absl::string_view noun) {
  return StrCat(count, " ", noun, count == 1 ? "" : absl::EndsWith(noun, "ch") ? "es" : "s");
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1 << 10) return StrCat(bytes, " B");
  if (bytes < 1 << 20) return absl::StrFormat("%.1f KiB", bytes / 0x1p10);
  if (bytes < 1 << 30) return absl::StrFormat("%.1f MiB", bytes / 0x1p20);
  return absl::StrFormat("%.1f GiB", bytes / 0x1p30);
}

std::string FormatSeconds(double seconds) {
  if (seconds < 1e-3) return absl::StrFormat("%.1f us", seconds * 1e6);
  return seconds < 1 ? absl::StrFormat("%.2f ms", seconds * 1e3)
                     : absl::StrFormat("%.2f s", seconds);
}

std::string ShellWord(absl::string_view word) {
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("/:=._-", c);
  };
  if (!word.empty() && absl::c_all_of(word, plain)) return std::string(word);
  return StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

std::string RerunCommand(absl::string_view subcommand, const conformance::RunnerOptions& options,
                         const conformance::DeviceSummary& device) {
  const std::string plugin = device.id.substr(0, device.id.find(':'));
  return StrCat(device.simulated ? StrCat("scripts/simulate ", ShellWord(plugin), " ") : "",
                "crossfuse ", subcommand,
                options.plugin.empty() ? "" : StrCat(" --plugin ", ShellWord(options.plugin)),
                " --device ", ShellWord(device.id));
}

Progress::Progress(int64_t total) : total_(total), terminal_(isatty(STDERR_FILENO) == 1) {}

void Progress::Clear() const {
  if (terminal_) std::fputs("\r\033[K", stderr);
}

void Progress::Add(const CaseResult& result) {
  ++done_;
  if (IsFailure(result.verdict.outcome)) {
    ++failed_;
    Clear();
    absl::PrintF("%s %s\n  %s\n  %s\n", absl::AsciiStrToUpper(Name(result.verdict.outcome)),
                 result.name, result.verdict.message, result.rerun);
    std::fflush(stdout);
  }
  if (!terminal_) return;
  constexpr int kWidth = 30;
  absl::FPrintF(stderr, "\r[%-*s] %d/%d, %d failed", kWidth,
                std::string(done_ * kWidth / total_, '='), done_, total_, failed_);
}

absl::StatusOr<bool> PrintTotals(const std::vector<CaseResult>& results) {
  std::map<std::string, int> reasons;
  for (const CaseResult& result : results) {
    if (result.verdict.outcome == conformance::Outcome::kUnsupported) {
      ++reasons[result.verdict.message];
    }
  }
  for (const auto& [reason, count] : reasons) absl::PrintF("%d unsupported: %s\n", count, reason);
  const Totals totals = Count(results);
  absl::PrintF("%s\n%d passed, %d failed, %d skipped\n", Describe(totals.coverage), totals.passed,
               totals.failed, totals.skipped);
  if (totals.failed == 0 || totals.failed > totals.unjudged) return totals.failed == 0;
  const auto first =
      absl::c_find_if(results, [](auto& r) { return IsUnjudged(r.verdict.outcome); });
  return absl::UnavailableError(StrCat(Plural(totals.unjudged, "case"), " could not be judged; ",
                                       first->name, ": ", first->verdict.message));
}

}  // namespace crossfuse::cli
