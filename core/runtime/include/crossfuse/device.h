// Plugins and their devices, as the host sees them. Both live until the process ends.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/device_api/limits.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse {

class Device;
class FaultMonitor;
class MemoryPool;

// What a plugin's compiler made of a kernel description.
struct CompiledKernel {
  std::string artifact;
  std::string source;
  std::string report;  // "key=value" lines.
};

class Plugin {
 public:
  Plugin(const xf_plugin& table, std::string path);
  ~Plugin();

  absl::string_view name() const { return table_.name; }
  const std::string& path() const { return path_; }
  const xf_plugin& table() const { return table_; }
  // Whether CROSSFUSE_SIMULATE lists it, so that a simulator stands in for its vendor's driver.
  bool simulated() const;

  // Opens its devices on the first call. If there are none, the error says why.
  absl::StatusOr<std::vector<Device*>> Devices();

  // These need no device, only a target such as Device::target() gives.
  // Those that all of its devices have, or all that have this target.
  Capabilities capabilities(const std::string& target = "") const;
  absl::StatusOr<std::string> Fingerprint() const;
  absl::StatusOr<std::string> Select(const std::string& target, absl::string_view kernel,
                                     absl::Span<const int64_t> symbols,
                                     absl::Span<const int32_t> alignments) const;
  bool has_library() const;
  // A key that serves all sizes: see the general extension.
  bool has_general_variants() const;
  absl::StatusOr<std::string> SelectGeneral(const std::string& target, absl::string_view kernel,
                                            absl::Span<const int64_t> typical,
                                            absl::Span<const int32_t> alignments) const;
  absl::StatusOr<CompiledKernel> Compile(const std::string& target, absl::string_view kernel,
                                         absl::string_view variant, bool with_source) const;

 private:
  struct State;
  xf_plugin table_;
  std::string path_;
  std::unique_ptr<State> state_;
};

class Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Open(Plugin& plugin, int index);
  ~Device();

  Plugin& plugin() const { return *plugin_; }
  xf_device* handle() const { return handle_; }
  int index() const { return index_; }
  const std::string& id() const { return id_; }  // "PLUGIN:INDEX"
  const std::string& name() const { return name_; }
  const std::string& target() const { return target_; }
  bool simulated() const { return plugin_->simulated(); }
  const Capabilities& capabilities() const { return capabilities_; }
  bool host_memory() const { return capabilities_.host_memory; }
  int max_arguments() const { return capabilities_.max_arguments; }

  absl::StatusOr<std::string> Query(const char* key) const;
  // Memory that goes back to a pool when the last reference does. It is reused in the order of the
  // default stream, and not while a run that was given it may still use it on another.
  absl::StatusOr<std::shared_ptr<void>> Allocate(int64_t bytes);
  absl::Status Copy(xf_copy_kind kind, xf_pointer to, xf_pointer from, int64_t bytes,
                    xf_stream stream = nullptr);
  absl::Status Synchronize(xf_stream stream = nullptr);
  // Whether the stream's work is being recorded into a graph instead of run.
  absl::StatusOr<bool> IsCapturing(xf_stream stream);
  // The seconds that the device takes for what `work` puts on the stream, by the device's own clock
  // if it has one. That work has ended on return.
  absl::StatusOr<double> Time(absl::FunctionRef<absl::Status()> work, xf_stream stream = nullptr);

  // The runtime's own.
  MemoryPool& pool() const { return *pool_; }
  FaultMonitor& faults() const { return *faults_; }

 private:
  Device(Plugin& plugin, xf_device* handle, int index);

  Plugin* plugin_;
  xf_device* handle_;
  int index_;
  std::string id_, name_, target_;
  Capabilities capabilities_;
  std::unique_ptr<FaultMonitor> faults_;
  std::unique_ptr<MemoryPool> pool_;
};

// Loads the plugin in this file, unless it is loaded already.
absl::StatusOr<Plugin*> LoadPlugin(const std::string& path);

// Plugins are files called crossfuse_NAME.so. They are looked for in the folders of
// CROSSFUSE_PLUGIN_PATH, then in those added here, then in ../lib/crossfuse/plugins from the
// running program, and never in the working directory.
void AddPluginDirectory(const std::string& path);
absl::StatusOr<Plugin*> FindPlugin(absl::string_view name);
// Takes "PLUGIN:INDEX", or "PLUGIN" for its first device. Loads that plugin alone.
absl::StatusOr<Device*> FindDevice(absl::string_view id);

// Every plugin that can be found, with its devices or the reason that it has none.
struct PluginListing {
  std::string name;
  std::string path;
  std::vector<Device*> devices;
  absl::Status problem;
};
std::vector<PluginListing> ListPlugins();
std::vector<Device*> Devices();

// Makes plugins run on a framework's threads in place of Crossfuse's own. xf_host has the contract.
void SetThreadPool(decltype(xf_host::thread_count) thread_count,
                   decltype(xf_host::parallel_for) parallel_for);

}  // namespace crossfuse
