#include "context.h"

#include <algorithm>
#include <functional>

#include "crossfuse/codegen/simt/program.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::level_zero {

absl::StatusOr<std::unique_ptr<Context>> Context::Create(const Driver& ze, const Gpu& gpu) {
  std::unique_ptr<Context> context(new Context(ze, gpu));
  XF_RETURN_IF_ERROR(context->Initialize());
  return context;
}

absl::Status Context::Initialize() {
  XF_ASSIGN_OR_RETURN(
      const auto groups,
      List(ze_command_queue_group_properties_t{ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES},
           "listing engines",
           std::bind_front(ze_.zeDeviceGetCommandQueueGroupProperties, gpu_.device)));
  const auto computes = std::ranges::find_if(groups, [](const auto& group) {
    return (group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE) != 0;
  });
  if (computes == groups.end()) return absl::UnavailableError("the GPU has no compute engine");
  compute_ordinal_ = computes - groups.begin();

  // SYCL, and so PyTorch, allocates in the default context where there is one.
  if (ze_.zeDriverGetDefaultContext != nullptr)
    handle_ = ze_.zeDriverGetDefaultContext(gpu_.driver);
  if (handle_ == nullptr) {
    const ze_context_desc_t description = {ZE_STRUCTURE_TYPE_CONTEXT_DESC};
    XF_RETURN_IF_ERROR(
        Check(ze_.zeContextCreate(gpu_.driver, &description, &handle_), "creating a context"));
    owns_handle_ = true;
  }
  XF_ASSIGN_OR_RETURN(void* const words, AllocateOnHost(simt::kFaultWords * sizeof(uint32_t)));
  faults_ = static_cast<uint32_t*>(words);
  std::fill_n(faults_, simt::kFaultWords, 0);
  XF_ASSIGN_OR_RETURN(default_stream_, CreateStream());
  return absl::OkStatus();
}

Context::~Context() {
  if (default_stream_ != nullptr) DestroyStream(default_stream_);
  for (const auto& [handle, event] : events_) Destroy(event);
  if (faults_ != nullptr) ze_.zeMemFree(handle_, faults_);
  if (owns_handle_) ze_.zeContextDestroy(handle_);
}

absl::StatusOr<void*> Context::AllocateOnHost(size_t bytes) {
  const ze_host_mem_alloc_desc_t description = {ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
  void* memory = nullptr;
  XF_RETURN_IF_ERROR(Check(ze_.zeMemAllocHost(handle_, &description, bytes, 8, &memory),
                           "allocating host memory"));
  return memory;
}

// The host can wait for an immediate list only through an event, before version 1.6 of the API.
absl::Status Context::Wait(xf_stream stream) {
  xf_event event = nullptr;
  if (const std::lock_guard lock(mutex_); !idle_events_.empty()) {
    event = idle_events_.back();
    idle_events_.pop_back();
  }
  if (event == nullptr) {
    XF_ASSIGN_OR_RETURN(event, CreateEvent());
  }
  const auto handle = static_cast<ze_event_handle_t>(event);
  std::unique_lock lock(mutex_);
  ze_result_t result = ze_.zeCommandListAppendBarrier(ListOf(stream), handle, 0, nullptr);
  lock.unlock();
  if (result == ZE_RESULT_SUCCESS) result = ze_.zeEventHostSynchronize(handle, UINT64_MAX);
  if (result == ZE_RESULT_SUCCESS) result = ze_.zeEventHostReset(handle);
  XF_RETURN_IF_ERROR(Check(result, "waiting for the stream"));
  lock.lock();
  idle_events_.push_back(event);
  return absl::OkStatus();
}

absl::StatusOr<xf_stream> Context::CreateStream() {
  const ze_command_queue_desc_t description = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                               .ordinal = compute_ordinal_,
                                               .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
  ze_command_list_handle_t list = nullptr;
  XF_RETURN_IF_ERROR(
      Check(ze_.zeCommandListCreateImmediate(handle_, gpu_.device, &description, &list),
            "creating a command list"));
  return list;
}

// The host has waited for the work, but the barrier that followed it may not have ended.
void Context::DestroyStream(xf_stream stream) {
  Wait(stream).IgnoreError();
  ze_.zeCommandListDestroy(ListOf(stream));
}

absl::StatusOr<xf_event> Context::CreateEvent() {
  const ze_event_pool_desc_t pool = {.stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
                                     .flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
                                     .count = 1};
  // With these scopes, what the device wrote is visible to the host once the event is.
  const ze_event_desc_t description = {.stype = ZE_STRUCTURE_TYPE_EVENT_DESC,
                                       .signal = ZE_EVENT_SCOPE_FLAG_HOST,
                                       .wait = ZE_EVENT_SCOPE_FLAG_HOST};
  XF_ASSIGN_OR_RETURN(void* const timestamp, AllocateOnHost(sizeof(uint64_t)));
  Event event = {.timestamp = static_cast<uint64_t*>(timestamp)};
  ze_device_handle_t device = gpu_.device;
  ze_result_t result = ze_.zeEventPoolCreate(handle_, &pool, 1, &device, &event.pool);
  if (result == ZE_RESULT_SUCCESS)
    result = ze_.zeEventCreate(event.pool, &description, &event.handle);
  if (result != ZE_RESULT_SUCCESS) {
    Destroy(event);
    return Error(result, "creating an event");
  }
  const std::lock_guard lock(mutex_);
  events_[event.handle] = event;
  return event.handle;
}

Context::Event& Context::Find(xf_event event) {
  const std::lock_guard lock(mutex_);
  return events_.at(event);
}

absl::Status Context::Reach(const Event& event) {
  if (!event.recorded) return absl::OkStatus();
  return Check(ze_.zeEventHostSynchronize(event.handle, UINT64_MAX), "waiting for an event");
}

void Context::Destroy(const Event& event) {
  Reach(event).IgnoreError();
  if (event.handle != nullptr) ze_.zeEventDestroy(event.handle);
  if (event.pool != nullptr) ze_.zeEventPoolDestroy(event.pool);
  ze_.zeMemFree(handle_, event.timestamp);
}

void Context::DestroyEvent(xf_event event) {
  std::unique_lock lock(mutex_);
  const auto node = events_.extract(event);
  lock.unlock();
  Destroy(node.mapped());
}

// An event can be used again only after it has been reached and reset.
absl::Status Context::Record(xf_event handle, xf_stream stream) {
  Event& event = Find(handle);
  XF_RETURN_IF_ERROR(Reach(event));
  event.recorded = false;
  XF_RETURN_IF_ERROR(Check(ze_.zeEventHostReset(event.handle), "resetting an event"));
  return Check(Append(stream,
                      [&](ze_command_list_handle_t list) {
                        const ze_result_t result = ze_.zeCommandListAppendWriteGlobalTimestamp(
                            list, event.timestamp, event.handle, 0, nullptr);
                        event.recorded = result == ZE_RESULT_SUCCESS;
                        return result;
                      }),
               "recording an event");
}

absl::StatusOr<double> Context::ElapsedSeconds(xf_event start, xf_event end) {
  const Event &first = Find(start), &last = Find(end);
  if (!first.recorded || !last.recorded) return Invalid("an event was never recorded");
  XF_RETURN_IF_ERROR(Reach(first));
  XF_RETURN_IF_ERROR(Reach(last));
  // The counter is narrower than its type, and wraps.
  const uint64_t mask =
      ~uint64_t{0} >> (64 - std::clamp(gpu_.properties.timestampValidBits, 1u, 64u));
  return static_cast<double>((*last.timestamp - *first.timestamp) & mask) /
         static_cast<double>(gpu_.properties.timerResolution);
}

}  // namespace crossfuse::level_zero
