// What a GPU needs once it is used: a context, command lists that keep order, and events.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "crossfuse/device_api/plugin.h"
#include "driver.h"

namespace crossfuse::level_zero {

// A stream is an immediate command list of this context.
class Context final : public plugin::Streams {
 public:
  static absl::StatusOr<std::unique_ptr<Context>> Create(const Driver& ze, const Gpu& gpu);
  ~Context() override;

  ze_context_handle_t handle() const { return handle_; }
  // Host memory, where kernels flag faults, so that looking costs no copy and no wait.
  uint32_t* faults() const { return faults_; }

  // Has `append` add one command to the stream's list. The commands of a list may overlap, so a
  // barrier follows it. No two appends run at once, so it may also set a kernel's arguments.
  template <typename Command>
  ze_result_t Append(xf_stream stream, Command append) {
    const std::lock_guard lock(mutex_);
    const ze_result_t result = append(ListOf(stream));
    if (result != ZE_RESULT_SUCCESS) return result;
    return ze_.zeCommandListAppendBarrier(ListOf(stream), nullptr, 0, nullptr);
  }
  absl::Status Wait(xf_stream stream);

  absl::StatusOr<xf_stream> CreateStream() override;
  void DestroyStream(xf_stream stream) override;
  absl::StatusOr<bool> IsCapturing(xf_stream) override { return false; }
  absl::StatusOr<xf_event> CreateEvent() override;
  void DestroyEvent(xf_event event) override;
  absl::Status Record(xf_event event, xf_stream stream) override;
  absl::StatusOr<double> ElapsedSeconds(xf_event start, xf_event end) override;

 private:
  struct Event {
    ze_event_pool_handle_t pool = nullptr;  // Its own.
    ze_event_handle_t handle = nullptr;
    uint64_t* timestamp = nullptr;
    bool recorded = false;
  };

  Context(const Driver& ze, const Gpu& gpu) : ze_(ze), gpu_(gpu) {}
  absl::Status Initialize();
  ze_command_list_handle_t ListOf(xf_stream stream) const {
    return static_cast<ze_command_list_handle_t>(stream != nullptr ? stream : default_stream_);
  }
  absl::StatusOr<void*> AllocateOnHost(size_t bytes);
  Event& Find(xf_event event);
  absl::Status Reach(const Event& event);
  void Destroy(const Event& event);

  const Driver& ze_;
  const Gpu& gpu_;
  ze_context_handle_t handle_ = nullptr;
  bool owns_handle_ = false;
  uint32_t compute_ordinal_ = 0;
  xf_stream default_stream_ = nullptr;
  uint32_t* faults_ = nullptr;

  std::mutex mutex_;
  std::map<xf_event, Event> events_;
  std::vector<xf_event> idle_events_;  // For Wait.
};

}  // namespace crossfuse::level_zero
