// How a device's failed checks reach the host. There are three ways:
//
// - The host waits anyway. The kernel fills a record that belongs to the run.
// - Nothing waits. The record has a message, and the kernel prints it and stops the device.
// - The plugin has no records, only one flag for the device. A launch that can fault then runs
// alone
//   and is waited for, so that no other thread or later call takes its fault.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "crossfuse/device.h"

namespace crossfuse {

// Records that both the host and kernels can reach.
struct MappedChecks {
  xf_check* host = nullptr;
  xf_pointer device = {};
};

// A check's message, with the record's value and size in their places.
std::string FillIn(absl::string_view message, const xf_check& record);

// Thread-safe.
class FaultMonitor {
 public:
  explicit FaultMonitor(Device& device) : device_(device) {}

  // Whether the device has the checks extension. The first call may allocate.
  absl::StatusOr<bool> MapsRecords();
  // Whether launches share the plugin's flag, for all that MapsRecords has found so far.
  bool has_one_flag() const { return !device_.host_memory() && !maps_records_; }
  // At least `count` blank records, which are the caller's alone until it lets go.
  absl::StatusOr<std::shared_ptr<const MappedChecks>> Borrow(int count);
  // Records with these messages. They last as long as the device, since a captured graph may.
  absl::StatusOr<xf_pointer> FatalRecords(const std::vector<std::string>& messages);
  // If a kernel has stopped the device, its error, and otherwise `status`.
  absl::Status Explain(const absl::Status& status);

  // These call the plugin's launch and synchronize.
  absl::Status Launch(absl::FunctionRef<absl::Status()> launch);
  absl::Status Synchronize(xf_stream stream);
  // A launch that may set the device's flag. A fault that it returns is its own.
  absl::Status LaunchAlone(absl::FunctionRef<absl::Status()> launch, xf_stream stream);

  // Whether such a launch has been captured, so that a replay may set the flag at any time.
  bool replays_can_fault() const { return replays_can_fault_.load(std::memory_order_relaxed); }

 private:
  absl::StatusOr<MappedChecks> Map(int64_t bytes);
  std::shared_lock<std::shared_mutex> ShareFlag();

  Device& device_;
  std::atomic<bool> maps_records_ = false, replays_can_fault_ = false;
  std::shared_mutex flag_mutex_;

  std::mutex mutex_;  // Guards the rest.
  MappedChecks unused_;
  int64_t unused_bytes_ = 0;
  absl::flat_hash_map<int, std::vector<MappedChecks>> idle_;  // By their count.
  absl::flat_hash_map<std::vector<std::string>, MappedChecks> fatal_;
  absl::Status replayed_;  // A fault that a launch took from the flag, for the next wait to report.
};

}  // namespace crossfuse
