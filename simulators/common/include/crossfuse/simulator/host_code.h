// Turning a kernel's C++ source into code that runs on the host.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace crossfuse::simulator {

struct HostCode {
  std::string library;  // A shared library, or nothing if compiling failed.
  std::string log;
};

// Runs the compiler that built the simulator. The library is linked against the calling simulator,
// so the source can call whatever that exports, and the C and C++ libraries. The same input gives
// the same bytes.
HostCode CompileForHost(std::string_view source, const std::vector<std::string>& options);

// A handle for dlsym and dlclose, given the start of such a library. Fails with `code`.
void* LoadHostCode(int code, const void* library);

}  // namespace crossfuse::simulator
