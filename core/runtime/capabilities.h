// Asks a plugin what the compiler needs to know.
#pragma once

#include <string>

#include "crossfuse/device_api/limits.h"
#include "crossfuse/xf_plugin.h"

namespace crossfuse {

// With no device, it gives what holds for all of the plugin's that have the target, or any if that
// is empty. The library is not among it.
Capabilities AskCapabilities(const xf_plugin& plugin, xf_device* device, const std::string& target);

}  // namespace crossfuse
