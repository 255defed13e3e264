// The replay extension. The launches of a recording are steps of one team, so the host's threads
// are gathered once for them all.
#pragma once

#include <memory>

#include "crossfuse/device_api/plugin.h"

namespace crossfuse::cpu {

std::unique_ptr<plugin::Recorder> MakeRecorder(const xf_host& host);

}  // namespace crossfuse::cpu
