// One run's work on a device: what is in flight, and whose fault an error is.
#pragma once

#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "crossfuse/host.h"
#include "runtime/bound_plan.h"
#include "runtime/fault_monitor.h"

namespace crossfuse {

// Brackets work for Host::BeginBlocking.
class Blocking {
 public:
  explicit Blocking(Host& host) : host_(host) { host_.BeginBlocking(); }
  ~Blocking() { host_.EndBlocking(); }
  Blocking(const Blocking&) = delete;

 private:
  Host& host_;
};

class RunStream {
 public:
  RunStream(const BoundPlan& bound, Host& host);

  Host& host() const { return host_; }
  Device& device() const { return device_; }
  // Where the caller's tensors are; null for host memory.
  Device* caller_device() const { return caller_device_; }
  // Whether the stream is the host's, so that the run does not wait for it.
  bool borrowed() const { return borrowed_.has_value(); }
  xf_stream handle() const { return borrowed_.value_or(nullptr); }

  // Reports the fault of an earlier replay, before this run has launched anything.
  absl::Status Begin();
  absl::Status Copy(xf_pointer to, xf_pointer from, int64_t bytes);
  absl::Status Launch(const BoundLaunch& launch, const PreparedLaunch& prepared,
                      LaunchOperands& operands);
  // For launches that start without Launch: the records of one that has checks, and a notice that
  // they are about to start.
  absl::StatusOr<xf_pointer> ChecksOf(const BoundLaunch& launch) {
    return borrowed_ ? launch.fatal_records : RecordsFor(launch);
  }
  void Expect(absl::Span<const BoundLaunch* const> launches) {
    in_flight_ = !device_.host_memory() && !borrowed_;
    if (in_flight_) unawaited_.insert(unawaited_.end(), launches.begin(), launches.end());
  }
  // The error for a fault that the plugin flagged in this launch, which has ended.
  absl::Status Explain(const BoundLaunch& launch, const absl::Status& flagged) const;
  // Waits for the launch even on a borrowed stream, so that a failed check is only an error.
  absl::Status LaunchAndWait(const BoundLaunch& launch, const PreparedLaunch& prepared,
                             LaunchOperands operands);
  // Waits for what is in flight, unless the stream is borrowed, and reports its failed checks.
  absl::Status Wait();

 private:
  absl::Status Start(const BoundLaunch& launch, const PreparedLaunch& prepared,
                     LaunchOperands& operands, bool awaited);
  absl::StatusOr<xf_pointer> RecordsFor(const BoundLaunch& launch);
  absl::Status FailedCheck(absl::Span<const BoundLaunch* const> ended) const;

  Device& device_;
  Host& host_;
  Device* const caller_device_;
  const std::optional<xf_stream> borrowed_;
  bool in_flight_ = false;                                // On the default stream.
  absl::InlinedVector<const BoundLaunch*, 8> unawaited_;  // The launches among that.
  // A record for each check of the plan. They are allocated when a launch first needs its own.
  const int check_count_;
  absl::InlinedVector<xf_check, 4> host_records_;
  std::shared_ptr<const MappedChecks> mapped_records_;
};

}  // namespace crossfuse
