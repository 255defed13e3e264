#include "crossfuse/device.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "crossfuse/device_api/status.h"
#include "runtime/abi_call.h"

namespace crossfuse {

// Keeps freed blocks for reuse, since a driver's allocator is slow and may wait for the device.
class Device::Pool {
 public:
  explicit Pool(Device& device) : device_(device) {}

  absl::StatusOr<std::shared_ptr<void>> Allocate(int64_t bytes) {
    const int64_t size = SizeClass(bytes);
    void* block = Take(size);
    if (!block) {
      absl::Status status = AllocateFresh(size, block);
      if (absl::IsResourceExhausted(status)) {
        XF_RETURN_IF_ERROR(Drain());
        status = AllocateFresh(size, block);
      }
      XF_RETURN_IF_ERROR(status);
    }
    return std::shared_ptr<void>(block, [this, size](void* freed) {
      const std::lock_guard lock(mutex_);
      idle_[size].push_back(freed);
      idle_bytes_ += size;
    });
  }

  absl::Status Drain() {
    Blocks blocks;
    {
      const std::lock_guard lock(mutex_);
      blocks.swap(idle_);
      idle_bytes_ = 0;
    }
    absl::Status status = device_.Synchronize();
    for (const auto& [size, list] : blocks) {
      for (void* block : list) device_.plugin().table().free(device_.handle(), block);
    }
    return status;
  }

 private:
  using Blocks = absl::flat_hash_map<int64_t, std::vector<void*>>;
  static constexpr int64_t kMaxIdleBytes = int64_t{1} << 30;

  // Eight classes to each doubling. A simulator gets the exact size, so that it sees every overrun.
  int64_t SizeClass(int64_t bytes) const {
    if (device_.simulated()) return bytes;
    const int64_t step = std::max<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8, 256);
    return (bytes + step - 1) / step * step;
  }

  void* Take(int64_t size) {
    const std::lock_guard lock(mutex_);
    const auto it = idle_.find(size);
    if (it == idle_.end() || it->second.empty()) return nullptr;
    void* block = it->second.back();
    it->second.pop_back();
    idle_bytes_ -= size;
    return block;
  }

  absl::Status AllocateFresh(int64_t size, void*& block) {
    if (idle_bytes_ > kMaxIdleBytes) XF_RETURN_IF_ERROR(Drain());
    return CallAbi(device_.id(), device_.plugin().table().alloc, device_.handle(), size, &block);
  }

  Device& device_;
  std::mutex mutex_;
  Blocks idle_;
  std::atomic<int64_t> idle_bytes_ = 0;
};

Device::Device(Plugin& plugin, xf_device* handle, int index)
    : plugin_(&plugin),
      handle_(handle),
      index_(index),
      id_(absl::StrCat(plugin.name(), ":", index)),
      pool_(std::make_unique<Pool>(*this)) {}

Device::~Device() {
  pool_->Drain().IgnoreError();
  plugin_->table().device_close(handle_);
}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(Plugin& plugin, int index) {
  xf_device* handle = nullptr;
  XF_RETURN_IF_ERROR(
      CallAbi(absl::StrCat(plugin.name(), ":", index), plugin.table().device_open, index, &handle));
  std::unique_ptr<Device> device(new Device(plugin, handle, index));
  XF_ASSIGN_OR_RETURN(device->name_, device->Query(XF_QUERY_NAME));
  XF_ASSIGN_OR_RETURN(device->target_, device->Query(XF_QUERY_TARGET));
  device->host_memory_ = device->Query(XF_QUERY_HOST_MEMORY).value_or("") == "1";
  if (int limit = 0; absl::SimpleAtoi(device->Query(XF_QUERY_MAX_ARGUMENTS).value_or(""), &limit)) {
    device->max_arguments_ = limit;
  }
  return device;
}

absl::StatusOr<std::string> Device::Query(const char* key) const {
  std::string value;
  const StringSink sink(value);
  XF_RETURN_IF_ERROR(CallAbi(id_, plugin_->table().query, handle_, key, &sink));
  return value;
}

absl::StatusOr<std::shared_ptr<void>> Device::Allocate(int64_t bytes) {
  return pool_->Allocate(std::max<int64_t>(bytes, 1));
}

absl::Status Device::Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t bytes,
                          xf_stream stream) {
  if (bytes == 0) return absl::OkStatus();
  return CallAbi(id_, plugin_->table().copy, handle_, kind, to, from, bytes, stream);
}

absl::Status Device::Synchronize(xf_stream stream) {
  return CallAbi(id_, plugin_->table().synchronize, handle_, stream);
}

absl::StatusOr<bool> Device::IsCapturing(xf_stream stream) {
  const auto* streams = FindExtension<xf_streams_extension>(plugin_->table(), XF_EXTENSION_STREAMS);
  if (!streams) return false;
  int32_t capturing = 0;
  const absl::Status status =
      CallAbi(id_, streams->stream_is_capturing, handle_, stream, &capturing);
  if (!status.ok() && !absl::IsUnimplemented(status)) return status;
  return capturing != 0;
}

absl::StatusOr<double> Device::Time(absl::FunctionRef<absl::Status()> work, xf_stream stream) {
  const auto* streams = FindExtension<xf_streams_extension>(plugin_->table(), XF_EXTENSION_STREAMS);
  xf_event start = nullptr, end = nullptr;
  const absl::Status created = streams ? CallAbi(id_, streams->event_create, handle_, &start)
                                       : absl::UnimplementedError("it has no events");
  if (absl::IsUnimplemented(created)) {
    XF_RETURN_IF_ERROR(Synchronize(stream));
    const auto began = std::chrono::steady_clock::now();
    XF_RETURN_IF_ERROR(work());
    XF_RETURN_IF_ERROR(Synchronize(stream));
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  }
  XF_RETURN_IF_ERROR(created);
  const absl::Cleanup drop_start = [&] { streams->event_destroy(handle_, start); };
  XF_RETURN_IF_ERROR(CallAbi(id_, streams->event_create, handle_, &end));
  const absl::Cleanup drop_end = [&] { streams->event_destroy(handle_, end); };
  XF_RETURN_IF_ERROR(CallAbi(id_, streams->event_record, handle_, start, stream));
  XF_RETURN_IF_ERROR(work());
  XF_RETURN_IF_ERROR(CallAbi(id_, streams->event_record, handle_, end, stream));
  double seconds = 0;
  XF_RETURN_IF_ERROR(CallAbi(id_, streams->event_elapsed, handle_, start, end, &seconds));
  return seconds;
}

}  // namespace crossfuse
