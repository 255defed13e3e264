// Has a plugin's real compiler build each distinct kernel of some conformance cases, with no
// device.
//
//   compile_cases PLUGIN TARGET I/N PATTERN...
//
// The pattern --contractions stands for the kernels that have a dot, in any case. Of all those
// kernels it takes every Nth, from the Ith. It fails if one with a dot spills, or if one does not
// compile, unless the target lacks f64 and the case uses it.
#include <algorithm>
#include <cstdio>
#include <set>

#include "absl/strings/match.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/suite.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"

namespace crossfuse::conformance {
namespace {

struct Tally {
  int distinct = 0, compiled = 0, spilling = 0, without_f64 = 0, failed = 0;
};

absl::StatusOr<Tally> CompileCases(const Plugin& plugin, const std::string& target, int shard,
                                   int shards, absl::Span<char* const> patterns) {
  XF_ASSIGN_OR_RETURN(const std::vector<Case> cases, BuiltInCases(Tier::kDefault));
  std::set<std::string> seen;
  Tally tally;
  const bool contractions = std::ranges::count(patterns, absl::string_view("--contractions")) > 0;
  for (const Case& c : cases) {
    const bool named =
        std::ranges::any_of(patterns, [&](char* p) { return MatchesPattern(c.name, p); });
    if (!named && !contractions) continue;
    for (const Round& round : c.rounds) {
      XF_ASSIGN_OR_RETURN(const CaseArguments arguments, LayOutArguments(c, round));
      XF_ASSIGN_OR_RETURN(
          const std::vector<PlannedLaunch> launches,
          PlanLaunches(c.graph, arguments.View(), {.numerics = {.deterministic = c.deterministic}},
                       &plugin, target));
      for (const PlannedLaunch& launch : launches) {
        if (!named && std::ranges::none_of(launch.kernel.sections, HasDot)) continue;
        const std::string kernel = Serialize(launch.kernel);
        XF_ASSIGN_OR_RETURN(const std::string variant,
                            plugin.Select(target, kernel, launch.symbols, launch.alignments));
        if (!seen.insert(kernel + variant).second || (seen.size() - 1) % shards != shard - 1)
          continue;
        const absl::StatusOr<CompiledKernel> built = plugin.Compile(target, kernel, variant, false);
        if (built.ok()) {
          ++tally.compiled;
          if (absl::StrContains(built->report, "spill_bytes=0\n")) continue;
          ++tally.spilling;
          tally.failed += std::ranges::any_of(launch.kernel.sections, HasDot);
          std::printf("spills: %s (%s)\n", c.name.c_str(), variant.c_str());
        } else if (absl::IsUnimplemented(built.status()) &&
                   absl::StrContains(built.status().message(), "has no f64") &&
                   std::ranges::count(FeaturesOf(c.graph), "f64") != 0) {
          ++tally.without_f64;
        } else {
          ++tally.failed;
          std::printf("FAIL %s: %s\n", c.name.c_str(), built.status().ToString().c_str());
        }
      }
    }
  }
  tally.distinct = static_cast<int>(seen.size());
  return tally;
}

absl::Status Main(absl::Span<char* const> arguments) {
  int shard = 0, shards = 0;
  if (arguments.size() < 5 || std::sscanf(arguments[3], "%d/%d", &shard, &shards) != 2 ||
      shard < 1 || shard > shards) {
    return Invalid("usage: compile_cases PLUGIN TARGET I/N PATTERN...");
  }
  XF_ASSIGN_OR_RETURN(const Plugin* const plugin, FindPlugin(arguments[1]));
  XF_ASSIGN_OR_RETURN(const Tally tally,
                      CompileCases(*plugin, arguments[2], shard, shards, arguments.subspan(4)));
  std::printf("%s: %d of %d compiled, of which %d spill; %d need f64; %d failed\n", arguments[2],
              tally.compiled, tally.distinct, tally.spilling, tally.without_f64, tally.failed);
  if (tally.failed == 0 && tally.compiled > 0) return absl::OkStatus();
  return absl::InternalError(tally.failed == 0 ? "no kernel was compiled" : "some kernels failed");
}

}  // namespace
}  // namespace crossfuse::conformance

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const absl::Status status = crossfuse::conformance::Main({argv, static_cast<size_t>(argc)});
  if (!status.ok()) std::fprintf(stderr, "%s\n", std::string(status.message()).c_str());
  return status.ok() ? 0 : 1;
}
