// The C ABI as C++ classes, for plugin authors. Implement Plugin, Device and Executable, and write
//
//   XF_DEFINE_PLUGIN(MyPlugin)
//
// in one source file. xf_plugin.h has each function's contract. absl::UnimplementedError means
// "unsupported". Kernels arrive verified.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse::plugin {

struct Compiled {
  std::string artifact;
  std::string source;  // May be left empty unless it was asked for.
  std::vector<std::pair<std::string, int64_t>> report;
};

struct Prepared {
  std::string record;
  int64_t workspace_size = 0;
  int32_t device_kernels = 1;
};

class Executable {
 public:
  virtual ~Executable() = default;
  // `symbols` has a value for each of the kernel's.
  virtual absl::StatusOr<Prepared> Prepare(absl::Span<const int64_t> symbols) const = 0;
  virtual absl::Status Launch(const xf_launch_args& args) const = 0;
};

// One device's streams and events.
class Streams {
 public:
  virtual ~Streams() = default;
  virtual absl::StatusOr<xf_stream> CreateStream() = 0;
  virtual void DestroyStream(xf_stream stream) = 0;
  virtual absl::StatusOr<bool> IsCapturing(xf_stream stream) = 0;
  virtual absl::StatusOr<xf_event> CreateEvent() = 0;
  virtual void DestroyEvent(xf_event event) = 0;
  virtual absl::Status Record(xf_event event, xf_stream stream) = 0;
  virtual absl::StatusOr<double> ElapsedSeconds(xf_event start, xf_event end) = 0;
};

// Launches that start together.
class Recording {
 public:
  virtual ~Recording() = default;
  virtual absl::Status Update(int position, const xf_launch_args& args) = 0;
  virtual absl::Status Launch(xf_stream stream, int32_t& failed) = 0;
};

struct RecordedLaunch {
  const Executable* executable;
  xf_launch_args args;
};

// What makes one device's recordings.
class Recorder {
 public:
  virtual ~Recorder() = default;
  virtual std::string Variant(absl::string_view variant) { return std::string(variant); }
  virtual absl::StatusOr<std::unique_ptr<Recording>> Record(
      xf_replay_mode mode, absl::Span<const RecordedLaunch> launches) = 0;
};

struct MappedMemory {
  void* host = nullptr;
  void* base = nullptr;  // Where kernels find it.
};

class Device {
 public:
  virtual ~Device() = default;
  // NotFound for an unknown key.
  virtual absl::StatusOr<std::string> Query(absl::string_view key) = 0;
  virtual absl::StatusOr<void*> Alloc(int64_t size) = 0;
  virtual void Free(void* base) = 0;
  virtual absl::Status Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t size,
                            xf_stream stream) = 0;
  virtual absl::StatusOr<std::unique_ptr<Executable>> Load(Kernel kernel, absl::string_view variant,
                                                           absl::string_view artifact) = 0;
  virtual absl::Status Synchronize(xf_stream stream) = 0;

  // Optional: the streams extension. Null if the device has none.
  virtual Streams* streams() { return nullptr; }
  // Optional: the replay extension. Null if the device has none.
  virtual Recorder* recorder() { return nullptr; }
  // Optional: the library extension.
  virtual absl::StatusOr<std::unique_ptr<Executable>> LoadMatmul(const xf_matmul_args&) {
    return absl::UnimplementedError("it has no library for matmul");
  }
  // Optional: the checks extension.
  virtual absl::StatusOr<MappedMemory> AllocMapped(int64_t) {
    return absl::UnimplementedError("its kernels only flag faults");
  }
};

// Constructed once, from the host's table, and never destroyed.
class Plugin {
 public:
  virtual ~Plugin() = default;
  virtual const char* name() const = 0;
  // The newest version of the kernel format whose every stage and op this plugin handles. It does
  // not follow the SDK's, since rebuilding a plugin teaches its scheduler nothing.
  virtual uint32_t kernel_version() const { return 1; }
  // Whether its devices may answer LoadMatmul. False saves the host from planning for a library
  // that then refuses.
  virtual bool has_library() const { return true; }
  // An error means no devices, and is shown as the reason.
  virtual absl::StatusOr<int> DeviceCount() = 0;
  virtual absl::StatusOr<std::unique_ptr<Device>> Open(int index) = 0;
  // The compiler's version and the like. The plugin's own build is accounted for by the host.
  virtual absl::StatusOr<std::string> Fingerprint() = 0;
  virtual absl::StatusOr<std::string> Select(absl::string_view target, const Kernel& kernel,
                                             absl::Span<const int64_t> symbols,
                                             absl::Span<const int32_t> alignments) = 0;
  virtual absl::StatusOr<Compiled> Compile(absl::string_view target, const Kernel& kernel,
                                           absl::string_view variant, bool want_source) = 0;

  // Optional: the general extension. It takes Select's arguments.
  virtual bool has_general_variants() const { return false; }
  virtual absl::StatusOr<std::string> SelectGeneral(absl::string_view, const Kernel&,
                                                    absl::Span<const int64_t>,
                                                    absl::Span<const int32_t>) {
    return absl::UnimplementedError("each of its variants serves only some sizes");
  }
  // Optional: the tuning extension. It takes Select's arguments, and Select's key comes first.
  virtual absl::StatusOr<std::vector<std::string>> Candidates(absl::string_view, const Kernel&,
                                                              absl::Span<const int64_t>,
                                                              absl::Span<const int32_t>) {
    return absl::UnimplementedError("it has one variant for each kernel");
  }
  // Optional: the keys that are asked with no device, and those that a device does not know.
  virtual absl::StatusOr<std::string> Query(absl::string_view key) const {
    return absl::NotFoundError(key);
  }
  // Optional: the keys that are one step from the last argument.
  virtual absl::StatusOr<std::vector<std::string>> Neighbours(absl::string_view, const Kernel&,
                                                              absl::Span<const int64_t>,
                                                              absl::Span<const int32_t>,
                                                              absl::string_view) {
    return std::vector<std::string>();
  }
};

// The bits that kernels set in a device's fault flag, and the error that stands for them.
inline constexpr uint32_t kFaultIndex = 1;
inline constexpr uint32_t kFaultDivision = 2;
absl::Status FaultStatus(uint32_t flag);

// What XF_DEFINE_PLUGIN calls.
xf_code Export(const xf_host* host, Plugin* (*create)(const xf_host&), const xf_plugin** table,
               const xf_sink* error);

}  // namespace crossfuse::plugin

#define XF_DEFINE_PLUGIN(Class)                                                              \
  extern "C" __attribute__((visibility("default"))) xf_code xf_get_plugin(                   \
      const xf_host* host, const xf_plugin** table, const xf_sink* error) {                  \
    return ::crossfuse::plugin::Export(                                                      \
        host, [](const xf_host& h) -> ::crossfuse::plugin::Plugin* { return new Class(h); }, \
        table, error);                                                                       \
  }
