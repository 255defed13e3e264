#include "runtime/run_stream.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

// Names every check that may be behind a fault which the plugin only flagged.
absl::Status Suspects(const BoundLaunch& launch, const absl::Status& flagged) {
  // The plugin's words are its own, but often tell which kind of check failed.
  const bool index = absl::StrContains(flagged.message(), "index");
  const bool division = absl::StrContains(flagged.message(), "zero");
  std::vector<std::string> messages;
  for (const Check& check : launch.checks) {
    if (check.order < 0 || (index != division && check.is_index != index)) continue;
    std::string message = FillIn(check.vague_message, {Evaluate(check.size, launch.symbols)});
    if (std::ranges::count(messages, message) == 0) messages.push_back(std::move(message));
  }
  return messages.empty() ? flagged : absl::OutOfRangeError(absl::StrJoin(messages, "; or "));
}

}  // namespace

RunStream::RunStream(const BoundPlan& bound, Host& host)
    : device_(bound.device()),
      host_(host),
      caller_device_(bound.plan().offloaded || device_.host_memory() ? nullptr : &device_),
      borrowed_(caller_device_ ? host.Stream() : std::nullopt),
      check_count_(bound.check_count()) {}

absl::Status RunStream::Begin() {
  if (!device_.faults().replays_can_fault()) return absl::OkStatus();
  XF_ASSIGN_OR_RETURN(const bool capturing, device_.IsCapturing(handle()));
  const Blocking blocking(host_);
  return capturing ? absl::OkStatus() : device_.Synchronize(handle());
}

absl::Status RunStream::Copy(xf_pointer to, xf_pointer from, int64_t bytes) {
  in_flight_ = !device_.host_memory() && !borrowed_;
  return device_.Copy(XF_COPY_ON_DEVICE, to, from, bytes, handle());
}

absl::Status RunStream::Launch(const BoundLaunch& launch, const PreparedLaunch& prepared,
                               LaunchOperands& operands) {
  Expect({&launch});
  return Start(launch, prepared, operands, /*awaited=*/!borrowed_);
}

absl::Status RunStream::LaunchAndWait(const BoundLaunch& launch, const PreparedLaunch& prepared,
                                      LaunchOperands operands) {
  XF_RETURN_IF_ERROR(Wait());
  const absl::Status started = Start(launch, prepared, operands, /*awaited=*/true);
  const Blocking blocking(host_);
  const absl::Status ended = device_.Synchronize(handle());
  return !started.ok() ? started : !ended.ok() ? ended : FailedCheck({&launch});
}

// Makes the launch, in the way that FaultMonitor describes for its checks.
absl::Status RunStream::Start(const BoundLaunch& launch, const PreparedLaunch& prepared,
                              LaunchOperands& operands, bool awaited) {
  if (launch.checks.empty()) return prepared.Run(operands);
  if (launch.fatal_records.base) {
    XF_ASSIGN_OR_RETURN(operands.checks, awaited ? RecordsFor(launch) : launch.fatal_records);
    return prepared.Run(operands);
  }
  absl::Status status;
  if (device_.host_memory()) {
    XF_ASSIGN_OR_RETURN(operands.checks, RecordsFor(launch));
    status = prepared.Run(operands);
  } else {
    const Blocking blocking(host_);
    status = prepared.RunAlone(operands);
  }
  return absl::IsOutOfRange(status) ? Explain(launch, status) : status;
}

absl::Status RunStream::Explain(const BoundLaunch& launch, const absl::Status& flagged) const {
  XF_RETURN_IF_ERROR(FailedCheck({&launch}));
  return Suspects(launch, flagged);
}

absl::Status RunStream::Wait() {
  if (!in_flight_) return absl::OkStatus();
  in_flight_ = false;
  const Blocking blocking(host_);
  const absl::Status status = device_.Synchronize();
  const auto launched = std::exchange(unawaited_, {});
  if (status.ok()) return FailedCheck(launched);
  if (launched.empty() || absl::IsOutOfRange(status)) return status;
  std::vector<absl::string_view> names;
  for (const BoundLaunch* launch : launched) {
    if (std::ranges::count(names, launch->info.name) == 0) names.push_back(launch->info.name);
  }
  return InKernel(status, absl::StrJoin(names, " or "));
}

absl::StatusOr<xf_pointer> RunStream::RecordsFor(const BoundLaunch& launch) {
  const int64_t offset = launch.first_check * sizeof(xf_check);
  if (device_.host_memory()) {
    host_records_.resize(check_count_, {.size = -1});
    return xf_pointer{host_records_.data(), offset};
  }
  if (!mapped_records_) {
    XF_ASSIGN_OR_RETURN(mapped_records_, device_.faults().Borrow(check_count_));
  }
  return xf_pointer{mapped_records_->device.base, mapped_records_->device.offset + offset};
}

absl::Status RunStream::FailedCheck(absl::Span<const BoundLaunch* const> ended) const {
  if (!mapped_records_ && host_records_.empty()) return absl::OkStatus();
  const xf_check* records = mapped_records_ ? mapped_records_->host : host_records_.data();
  const Check* earliest = nullptr;
  absl::Status failure;
  for (const BoundLaunch* launch : ended) {
    const xf_check* next = records + launch->first_check;
    for (const Check& check : launch->checks) {
      const xf_check& record = *next++;
      if (record.size < 0 || (earliest && earliest->order <= check.order)) continue;
      earliest = &check;
      failure = absl::OutOfRangeError(FillIn(check.message, record));
    }
  }
  return failure;
}

}  // namespace crossfuse
