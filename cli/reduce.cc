#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/device_api/status.h"
#include "files.h"

namespace crossfuse::cli {

using conformance::Case;
using conformance::Outcome;
using conformance::Verdict;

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

absl::StatusOr<bool> Reduce(const ReduceOptions& options) {
  XF_ASSIGN_OR_RETURN(const Case c, LoadCase(options.source));
  XF_ASSIGN_OR_RETURN(const auto runner, conformance::Runner::Create(options.runner));
  const Verdict verdict = runner->Run(c);
  if (verdict.outcome == Outcome::kInvalid) {
    return Invalid(options.source.file, ": ", verdict.message);
  }
  if (verdict.outcome == Outcome::kPass) {
    return Invalid(options.source.file, " passes on ", runner->device().id,
                   ", so there is nothing to reduce");
  }
  const Case reduced = ReduceFailure(*runner, c, verdict);
  if (options.output.empty()) absl::PrintF("%s", PrintCase(reduced));
  XF_RETURN_IF_ERROR(WriteFile(options.output, PrintCase(reduced)));
  absl::FPrintF(stderr, "reduced %s to %d\n", Plural(c.graph.size(), "node"), reduced.graph.size());
  return true;
}

}  // namespace crossfuse::cli
