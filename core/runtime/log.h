// CROSSFUSE_LOG is a comma-separated list of topics to write to standard error, or "all".
#pragma once

#include "absl/strings/string_view.h"

namespace crossfuse {

enum class Topic { kGraph, kKernels, kSource, kCache, kPlugins, kTuning };

bool IsLogged(Topic topic);
void Log(Topic topic, absl::string_view message);
// Written whatever the topics.
void Warn(absl::string_view message);

}  // namespace crossfuse
