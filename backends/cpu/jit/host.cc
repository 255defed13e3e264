#include "jit/host.h"

#include <algorithm>
#include <fstream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "crossfuse/device_api/status.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/Triple.h"
#include "schedule/target.h"

namespace crossfuse::cpu {
namespace {

// Those of the first core. sysconf would describe whichever kind of core the process started on,
// and in a virtual machine it can give the last-level caches of a whole socket.
std::vector<std::string> DataCacheSizes() {
  std::vector<std::string> sizes;
  for (int i = 0;; ++i) {
    const std::string folder = absl::StrCat("/sys/devices/system/cpu/cpu0/cache/index", i);
    std::string type, size;
    std::ifstream(folder + "/type") >> type;
    if (!(std::ifstream(folder + "/size") >> size) || size == "0K") return sizes;
    if (type != "Instruction") sizes.push_back(size);
  }
}

std::string DetectTarget() {
  // Naming only what the plugin decides by lets similar machines share a kernel cache.
  static constexpr const char* kUseful[] = {
      "amx-tile",   "avx",      "avx2",       "avx512bf16", "avx512bw", "avx512dq", "avx512f",
      "avx512vbmi", "avx512vl", "avx512vnni", "avxvnni",    "bmi",      "bmi2",     "f16c",
      "fma",        "neon",     "popcnt",     "sse4.1",     "sse4.2",   "ssse3"};
  const llvm::StringMap<bool> present = llvm::sys::getHostCPUFeatures();
  std::vector<std::string> features;
  for (const char* name : kUseful) {
    if (present.lookup(name)) features.push_back(absl::StrCat("+", name));
  }
  const std::vector<std::string> caches = DataCacheSizes();
  return absl::StrCat(llvm::Triple(llvm::sys::getProcessTriple()).getArchName().str(), ":",
                      llvm::sys::getHostCPUName().str(), ":", absl::StrJoin(features, ","),
                      caches.size() < 2 ? "" : ":" + absl::StrJoin(caches, ","));
}

}  // namespace

const std::string& HostTarget() {
  static const auto* const target = new std::string(DetectTarget());
  return *target;
}

absl::Status CheckRunsHere(absl::string_view text) {
  XF_ASSIGN_OR_RETURN(const Target target, ParseTarget(text));
  XF_ASSIGN_OR_RETURN(const Target host, ParseTarget(HostTarget()));
  if (target.architecture != host.architecture) {
    return Invalid("this machine is ", host.architecture, ", not ", target.architecture);
  }
  const std::vector<std::string> present = absl::StrSplit(host.features, ',');
  for (absl::string_view feature : absl::StrSplit(target.features, ',', absl::SkipEmpty())) {
    if (std::find(present.begin(), present.end(), feature) == present.end()) {
      return Invalid("'", feature, "' is not among this machine's features, ", host.features);
    }
  }
  return absl::OkStatus();
}

std::string HostName() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (absl::StartsWith(line, "model name")) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return llvm::sys::getHostCPUName().str();
}

}  // namespace crossfuse::cpu
