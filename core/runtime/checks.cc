#include "runtime/checks.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/analysis.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

LaunchChecks::Check Describe(const Instr& instr, absl::Span<const int64_t> symbols,
                             const Graph& graph) {
  const auto describe = [&](absl::string_view problem) {
    return graph.DescribeFault({instr.tag}, problem);
  };
  if (instr.kind != Instr::Kind::kCheckIndex) {
    const std::string message = describe("integer division by zero");
    return {instr.tag, false, message, message};
  }
  return {
      instr.tag, true,
      describe(absl::StrCat("index ", std::string(1, XF_MESSAGE_VALUE),
                            " is out of range for size ", std::string(1, XF_MESSAGE_SIZE))),
      describe(absl::StrCat("an index is out of range for size ", Evaluate(instr.index, symbols)))};
}

}  // namespace

absl::StatusOr<LaunchChecks> LaunchChecks::For(const Kernel& kernel,
                                               absl::Span<const int64_t> symbols,
                                               const Graph& graph, Device& device, int first) {
  LaunchChecks launch{.first = first};
  for (const Section& section : kernel.sections) {
    for (const Instr& instr : section.body) {
      if (!IsCheck(instr)) continue;
      launch.checks.push_back(instr.tag < 0 ? Check() : Describe(instr, symbols, graph));
    }
  }
  if (std::ranges::count(launch.checks, -1, &Check::origin) == std::ssize(launch.checks)) {
    return LaunchChecks();
  }
  XF_ASSIGN_OR_RETURN(const bool maps_records, device.faults().MapsRecords());
  if (!maps_records) return launch;
  std::vector<std::string> messages;
  for (const Check& check : launch.checks) messages.push_back(check.message);
  XF_ASSIGN_OR_RETURN(launch.fatal_records, device.faults().FatalRecords(messages));
  return launch;
}

absl::Status LaunchChecks::Candidates(const absl::Status& flagged) const {
  // The plugin's words are its own, but often tell which kind of check failed.
  const bool index = absl::StrContains(flagged.message(), "index");
  const bool division = absl::StrContains(flagged.message(), "zero");
  std::vector<absl::string_view> messages;
  for (const Check& check : checks) {
    if (check.origin < 0 || (index != division && check.is_index != index)) continue;
    if (std::ranges::count(messages, check.vague_message) == 0) {
      messages.push_back(check.vague_message);
    }
  }
  return messages.empty() ? flagged : absl::OutOfRangeError(absl::StrJoin(messages, "; or "));
}

absl::StatusOr<xf_pointer> CheckRecords::For(const LaunchChecks& launch) {
  const int64_t offset = launch.first * sizeof(xf_check);
  if (device_.host_memory()) {
    on_host_.resize(count_, {.size = -1});
    return xf_pointer{on_host_.data(), offset};
  }
  if (!mapped_) {
    XF_ASSIGN_OR_RETURN(mapped_, device_.faults().Borrow(count_));
  }
  return xf_pointer{mapped_->device.base, mapped_->device.offset + offset};
}

absl::Status CheckRecords::Failure(absl::Span<const LaunchChecks* const> launches) const {
  if (!mapped_ && on_host_.empty()) return absl::OkStatus();
  const xf_check* records = mapped_ ? mapped_->host : on_host_.data();
  const LaunchChecks::Check* earliest = nullptr;
  absl::Status failure;
  for (const LaunchChecks* launch : launches) {
    const xf_check* next = records + launch->first;
    for (const LaunchChecks::Check& check : launch->checks) {
      const xf_check& record = *next++;
      if (record.size < 0 || (earliest && earliest->origin <= check.origin)) continue;
      earliest = &check;
      failure = absl::OutOfRangeError(FillIn(check.message, record));
    }
  }
  return failure;
}

}  // namespace crossfuse
