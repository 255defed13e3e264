#include "runtime/fault_monitor.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "crossfuse/device_api/status.h"
#include "runtime/abi_call.h"

namespace crossfuse {
namespace {

// A driver pins whole pages, and slowly.
constexpr int64_t kChunkBytes = 64 << 10;

}  // namespace

std::string FillIn(absl::string_view message, const xf_check& record) {
  std::string text;
  for (char c : message) {
    if (c == XF_MESSAGE_VALUE || c == XF_MESSAGE_SIZE) {
      absl::StrAppend(&text, c == XF_MESSAGE_VALUE ? record.value : record.size);
    } else {
      text += c;
    }
  }
  return text;
}

absl::StatusOr<MappedChecks> FaultMonitor::Map(int64_t bytes) {
  const int64_t count = (bytes + sizeof(xf_check) - 1) / sizeof(xf_check);
  bytes = count * sizeof(xf_check);
  if (bytes > unused_bytes_) {
    const auto* extension =
        FindExtension<xf_checks_extension>(device_.plugin().table(), XF_EXTENSION_CHECKS);
    if (!extension) return absl::UnimplementedError("its kernels only flag faults");
    const int64_t size = std::max(bytes, kChunkBytes);
    void *host = nullptr, *base = nullptr;
    XF_RETURN_IF_ERROR(
        CallAbi(device_.id(), extension->alloc_mapped, device_.handle(), size, &host, &base));
    unused_ = {static_cast<xf_check*>(host), {base, 0}};
    unused_bytes_ = size;
  }
  const MappedChecks taken = unused_;
  unused_.host += count;
  unused_.device.offset += bytes;
  unused_bytes_ -= bytes;
  return taken;
}

absl::StatusOr<bool> FaultMonitor::MapsRecords() {
  if (maps_records_ || device_.host_memory()) return maps_records_.load();
  const absl::Status status = Borrow(1).status();
  if (absl::IsUnimplemented(status)) return false;
  XF_RETURN_IF_ERROR(status);
  return maps_records_ = true;
}

absl::StatusOr<std::shared_ptr<const MappedChecks>> FaultMonitor::Borrow(int count) {
  count = static_cast<int>(std::bit_ceil<unsigned>(count));
  std::unique_lock lock(mutex_);
  std::vector<MappedChecks>& idle = idle_[count];
  XF_ASSIGN_OR_RETURN(const MappedChecks records,
                      idle.empty() ? Map(count * sizeof(xf_check)) : idle.back());
  if (!idle.empty()) idle.pop_back();
  lock.unlock();
  std::fill_n(records.host, count, xf_check{.size = -1});
  return std::shared_ptr<const MappedChecks>(
      new MappedChecks(records), [this, count](const MappedChecks* returned) {
        const std::unique_ptr<const MappedChecks> owner(returned);
        const std::lock_guard guard(mutex_);
        idle_[count].push_back(*returned);
      });
}

absl::StatusOr<xf_pointer> FaultMonitor::FatalRecords(const std::vector<std::string>& messages) {
  const std::lock_guard lock(mutex_);
  if (const auto it = fatal_.find(messages); it != fatal_.end()) return it->second.device;
  int64_t bytes = std::ssize(messages) * sizeof(xf_check);
  for (const std::string& message : messages) bytes += std::ssize(message) + 1;
  XF_ASSIGN_OR_RETURN(const MappedChecks records, Map(bytes));
  xf_check* record = records.host;
  char* text = reinterpret_cast<char*>(record + messages.size());
  for (const std::string& message : messages) {
    *record = {.size = -1, .message = text - reinterpret_cast<char*>(record)};
    ++record;
    text = std::copy_n(message.c_str(), message.size() + 1, text);
  }
  return fatal_.emplace(messages, records).first->second.device;
}

absl::Status FaultMonitor::Explain(const absl::Status& status) {
  if (status.ok() || !maps_records_) return status;
  const std::lock_guard lock(mutex_);
  for (const auto& [messages, records] : fatal_) {
    for (size_t i = 0; i < messages.size(); ++i) {
      if (records.host[i].size < 0) continue;
      return absl::OutOfRangeError(absl::StrCat(FillIn(messages[i], records.host[i]),
                                                "; that earlier launch has stopped ",
                                                device_.id()));
    }
  }
  return status;
}

std::shared_lock<std::shared_mutex> FaultMonitor::ShareFlag() {
  if (!has_one_flag()) return {};
  return std::shared_lock(flag_mutex_);
}

absl::Status FaultMonitor::Launch(absl::FunctionRef<absl::Status()> launch) {
  const auto shared = ShareFlag();
  absl::Status status = launch();
  if (!absl::IsOutOfRange(status) || !replays_can_fault()) return status;
  // The launch itself was made, and its run should not end half done.
  const std::lock_guard lock(mutex_);
  replayed_ = std::move(status);
  return absl::OkStatus();
}

absl::Status FaultMonitor::Synchronize(xf_stream stream) {
  const auto shared = ShareFlag();
  absl::Status status =
      CallAbi(device_.id(), device_.plugin().table().synchronize, device_.handle(), stream);
  if (!replays_can_fault()) return Explain(status);
  const std::lock_guard lock(mutex_);
  status.Update(std::exchange(replayed_, absl::OkStatus()));
  if (!absl::IsOutOfRange(status)) return status;
  return absl::OutOfRangeError(
      absl::StrCat(status.message(), ", in an earlier replay of a captured graph"));
}

absl::Status FaultMonitor::LaunchAlone(absl::FunctionRef<absl::Status()> launch, xf_stream stream) {
  XF_ASSIGN_OR_RETURN(const bool capturing, device_.IsCapturing(stream));
  if (capturing) {
    replays_can_fault_ = true;
    return Launch(launch);
  }
  const std::lock_guard lock(flag_mutex_);
  absl::Status status = launch();
  status.Update(
      CallAbi(device_.id(), device_.plugin().table().synchronize, device_.handle(), stream));
  return status;
}

}  // namespace crossfuse
