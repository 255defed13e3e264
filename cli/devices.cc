#include "absl/strings/str_format.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/device_api/status.h"
#include "outputs.h"

namespace crossfuse::cli {

absl::StatusOr<bool> Devices(const DevicesOptions& options) {
  Outputs outputs({options.plugin});
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  if (!options.plugin.empty()) XF_RETURN_IF_ERROR(LoadPlugin(options.plugin).status());
  const std::vector<PluginListing> plugins = ListPlugins();
  if (plugins.empty()) absl::PrintF("No plugins were found. Set CROSSFUSE_PLUGIN_PATH.\n");
  for (const PluginListing& plugin : plugins) {
    for (const Device* device : plugin.devices) {
      absl::PrintF("%-12s %s%s\n", device->id(), device->simulated() ? "(simulated) " : "",
                   device->name());
    }
    if (plugin.devices.empty()) {
      absl::PrintF("%-12s no devices: %s\n", plugin.name, plugin.problem.message());
    }
  }
  XF_RETURN_IF_ERROR(outputs.Write(options.json, DevicesJson(plugins)));
  return true;
}

}  // namespace crossfuse::cli
