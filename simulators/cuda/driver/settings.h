// What the environment asks of the simulator. docs/internals/simulators.md lists the variables.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace crossfuse::cudasim {

// A variable's value, which may start with `prefix`. Fails unless it is within the bounds.
int IntegerSetting(const char* variable, int fallback, int low, int high,
                   std::string_view prefix = "");

// These are read at each launch and each allocation.
struct Settings {
  bool sanitize;
  int seed;
  std::string profile;  // A file, or empty.
  int sample;           // Instructions after which a kernel stops, or zero.
};

Settings ReadSettings();

// Whether launches return at once and do nothing, for timing the host. It is read once.
bool IsIdle();

}  // namespace crossfuse::cudasim
