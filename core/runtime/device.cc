#include "crossfuse/device.h"

#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "crossfuse/device_api/status.h"
#include "runtime/abi_call.h"
#include "runtime/capabilities.h"
#include "runtime/fault_monitor.h"
#include "runtime/memory_pool.h"

namespace crossfuse {

Device::Device(Plugin& plugin, xf_device* handle, int index)
    : plugin_(&plugin),
      handle_(handle),
      index_(index),
      id_(absl::StrCat(plugin.name(), ":", index)),
      faults_(std::make_unique<FaultMonitor>(*this)),
      pool_(std::make_unique<MemoryPool>(*this)) {}

Device::~Device() {
  pool_.reset();
  plugin_->table().device_close(handle_);
}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(Plugin& plugin, int index) {
  xf_device* handle = nullptr;
  XF_RETURN_IF_ERROR(
      CallAbi(absl::StrCat(plugin.name(), ":", index), plugin.table().device_open, index, &handle));
  std::unique_ptr<Device> device(new Device(plugin, handle, index));
  XF_ASSIGN_OR_RETURN(device->name_, device->Query(XF_QUERY_NAME));
  XF_ASSIGN_OR_RETURN(device->target_, device->Query(XF_QUERY_TARGET));
  device->capabilities_ = AskCapabilities(plugin.table(), handle, device->target_);
  device->capabilities_.library_matmul = plugin.has_library();
  if (device->Query(XF_QUERY_HANDLES).value_or("") == "1") device->pool_->DeclareHandles();
  return device;
}

absl::StatusOr<std::string> Device::Query(const char* key) const {
  std::string value;
  const StringSink sink(value);
  XF_RETURN_IF_ERROR(CallAbi(id_, plugin_->table().query, handle_, key, &sink));
  return value;
}

absl::StatusOr<std::shared_ptr<void>> Device::Allocate(int64_t bytes) {
  return pool_->Allocate(bytes, std::nullopt);
}

absl::Status Device::Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t bytes,
                          xf_stream stream) {
  if (bytes == 0) return absl::OkStatus();
  return CallAbi(id_, plugin_->table().copy, handle_, kind, to, from, bytes, stream);
}

absl::Status Device::Synchronize(xf_stream stream) { return faults_->Synchronize(stream); }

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
