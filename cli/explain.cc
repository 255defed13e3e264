#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/text.h"
#include "files.h"

namespace crossfuse::cli {

absl::StatusOr<Explanation> Plan(const conformance::Case& c) {
  XF_ASSIGN_OR_RETURN(const auto arguments, conformance::MakeArguments(c, c.rounds[0]));
  Explanation plan;
  XF_ASSIGN_OR_RETURN(
      plan.launches,
      PlanLaunches(c.graph, arguments.View(), {.numerics = {.deterministic = c.deterministic}}));
  for (const PlannedLaunch& launch : plan.launches) {
    plan.bytes_moved += launch.info.bytes_read + launch.info.bytes_written;
  }
  return plan;
}

absl::StatusOr<bool> Explain(const ExplainOptions& options) {
  XF_ASSIGN_OR_RETURN(const conformance::Case c, LoadCase(options.source));
  const absl::StatusOr<Explanation> plan = Plan(c);
  XF_RETURN_IF_ERROR(WithContext(plan.status(), options.source.file));
  absl::PrintF("%s", PrintGraph(c.graph));
  for (int number = 0; const PlannedLaunch& launch : plan->launches) {
    absl::PrintF("\nlaunch %d, %s: reads %s, writes %s\n", number++, launch.info.name,
                 FormatBytes(launch.info.bytes_read), FormatBytes(launch.info.bytes_written));
    const auto append = [](std::string* out, Value x) { absl::StrAppend(out, "%", x.id); };
    absl::PrintF("computes %s\n", absl::StrJoin(launch.nodes, " ", append));
    if (!launch.boundary.empty()) absl::PrintF("is not fused further: %s\n", launch.boundary);
    absl::PrintF("%s", ToString(launch.kernel));
  }
  absl::PrintF("\n%s, moving %s\n", Plural(std::ssize(plan->launches), "launch"),
               FormatBytes(plan->bytes_moved));
  XF_RETURN_IF_ERROR(WriteFile(options.json, ExplainJson(*plan)));
  return true;
}

}  // namespace crossfuse::cli
