#include "target.h"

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

namespace crossfuse::cpu {

absl::StatusOr<Target> ParseTarget(absl::string_view text) {
  const std::vector<std::string> parts = absl::StrSplit(text, ':');
  if (parts.size() != 3 || (parts[0] != "x86_64" && parts[0] != "aarch64")) {
    return Invalid("the target '", text,
                   "' is not ARCHITECTURE:CPU:FEATURES with the architecture x86_64 or aarch64");
  }
  Target target{parts[0], parts[1], parts[2]};
  const std::vector<std::string> features = absl::StrSplit(parts[2], ',');
  const auto has = [&](const char* name) {
    return std::find(features.begin(), features.end(), name) != features.end();
  };
  if (target.architecture == "aarch64") {
    target.isa = Target::Isa::kNeon;
  } else if (has("+avx512f") && has("+avx512bw") && has("+avx512dq") && has("+avx512vl")) {
    target.isa = Target::Isa::kAvx512;
  } else if (has("+avx2") && has("+fma")) {
    target.isa = Target::Isa::kAvx2;
  }
  return target;
}

std::string HostTarget() {
  // Naming only what generated code can use lets similar machines share a kernel cache.
  static constexpr const char* kUseful[] = {
      "avx",  "avx2", "avx512bw", "avx512dq", "avx512f", "avx512vbmi", "avx512vl", "bmi",
      "bmi2", "f16c", "fma",      "neon",     "popcnt",  "sse4.1",     "sse4.2",   "ssse3"};
  const llvm::StringMap<bool> present = llvm::sys::getHostCPUFeatures();
  std::vector<std::string> features;
  for (const char* name : kUseful) {
    if (present.lookup(name)) features.push_back(absl::StrCat("+", name));
  }
  return absl::StrCat(llvm::Triple(llvm::sys::getProcessTriple()).getArchName().str(), ":",
                      llvm::sys::getHostCPUName().str(), ":", absl::StrJoin(features, ","));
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
