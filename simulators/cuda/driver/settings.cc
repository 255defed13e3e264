#include "driver/settings.h"

#include "fault.h"

namespace crossfuse::cudasim {

int IntegerSetting(const char* variable, int fallback, int low, int high, std::string_view prefix) {
  return simulator::Setting(CUDA_ERROR_INVALID_VALUE, variable, fallback, low, high, prefix);
}

bool IsIdle() {
  static const bool idle =
      std::string(simulator::TextSetting("CROSSFUSE_SIMULATE_CUDA_IDLE")) == "1";
  return idle;
}

Settings ReadSettings() {
  Settings settings = {.sanitize = IntegerSetting("CROSSFUSE_SIMULATE_CUDA_SANITIZE", 1, 0, 1) != 0,
                       .seed = IntegerSetting("CROSSFUSE_SIMULATE_CUDA_SEED", 1, 0, INT32_MAX),
                       .profile = simulator::TextSetting("CROSSFUSE_SIMULATE_PROFILE"),
                       .sample = IntegerSetting("CROSSFUSE_SIMULATE_SAMPLE", 0, 0, INT32_MAX)};
  if (settings.sample != 0) {
    if (settings.profile.empty()) {
      Fail(CUDA_ERROR_INVALID_VALUE,
           "CROSSFUSE_SIMULATE_SAMPLE makes results wrong, so it is only for use with "
           "CROSSFUSE_SIMULATE_PROFILE");
    }
    settings.sanitize = false;
  }
  return settings;
}

}  // namespace crossfuse::cudasim
