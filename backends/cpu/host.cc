#include "host.h"

#include <sys/auxv.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "compiler.h"
#include "crossfuse/device_api/status.h"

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

// Naming only what the plugin decides by lets similar machines share a kernel cache.
std::string DetectInstructions() {
  std::vector<std::string> features;
#if defined(__x86_64__)
#define XF_DETECT(name) \
  if (__builtin_cpu_supports(name)) features.emplace_back("+" name)
  XF_DETECT("amx-tile");
  XF_DETECT("avx");
  XF_DETECT("avx2");
  XF_DETECT("avx512bf16");
  XF_DETECT("avx512bw");
  XF_DETECT("avx512dq");
  XF_DETECT("avx512f");
  XF_DETECT("avx512vbmi");
  XF_DETECT("avx512vl");
  XF_DETECT("avx512vnni");
  XF_DETECT("avxvnni");
  XF_DETECT("bmi");
  XF_DETECT("bmi2");
  XF_DETECT("f16c");
  XF_DETECT("fma");
  XF_DETECT("popcnt");
  XF_DETECT("sse4.1");
  XF_DETECT("sse4.2");
  XF_DETECT("ssse3");
#undef XF_DETECT
  return absl::StrCat("x86_64:", HostCpuForTuning(), ":", absl::StrJoin(features, ","));
#else
  if (getauxval(AT_HWCAP2) & HWCAP2_BF16) features.emplace_back("+bf16");
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) features.emplace_back("+dotprod");
  if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) features.emplace_back("+i8mm");
  features.emplace_back("+neon");
  return absl::StrCat("aarch64:", HostCpuForTuning(), ":", absl::StrJoin(features, ","));
#endif
}

std::string DetectTarget() {
  const std::vector<std::string> caches = DataCacheSizes();
  return DetectInstructions() + (caches.size() < 2 ? "" : ":" + absl::StrJoin(caches, ","));
}

absl::Status CheckRunsOn(const Target& target, const Target& host) {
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

}  // namespace

const std::string& HostTarget() {
  static const auto* const target = new std::string(DetectTarget());
  return *target;
}

absl::Status CheckRunsHere(absl::string_view text) {
  XF_ASSIGN_OR_RETURN(const Target target, ParseTarget(text));
  XF_ASSIGN_OR_RETURN(const Target host, ParseTarget(HostTarget()));
  return CheckRunsOn(target, host);
}

int Suitability(const Target& target, const Target& own) {
  if (!CheckRunsOn(target, own).ok()) return 0;
  if (target.isa != own.isa) return target.width();
  if (target.dot_extensions() != own.dot_extensions()) return 50 + target.dot_extensions();
  return 100 + (target.l1_bytes == own.l1_bytes) + (target.l2_bytes == own.l2_bytes) +
         (target.cpu == own.cpu);
}

std::string HostName() {
#if defined(__x86_64__)
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (absl::StartsWith(line, "model name")) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return HostCpuForTuning();
#else
  return absl::StrCat("AArch64 (", HostCpuForTuning(), ")");  // Linux gives only numbers.
#endif
}

}  // namespace crossfuse::cpu
