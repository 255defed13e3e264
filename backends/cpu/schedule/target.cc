#include "schedule/target.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cpu {
namespace {

#define XF_AVX2 "x86_64:generic:+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+popcnt,+sse4.1,+sse4.2,+ssse3"
constexpr std::pair<absl::string_view, absl::string_view> kShortNames[] = {
    {"sse2", "x86_64:generic:"},
    {"avx2", XF_AVX2 ":32K,512K,32768K"},
    {"avx512", XF_AVX2 ",+avx512bw,+avx512dq,+avx512f,+avx512vl"},
    {"neon", "aarch64:generic:+neon:32K,512K,2048K"},
    {"neon-dot", "aarch64:generic:+dotprod,+neon:64K,512K,8192K"},
    {"neon-bf16", "aarch64:generic:+bf16,+dotprod,+i8mm,+neon:64K,1024K,32768K"}};
#undef XF_AVX2

}  // namespace

absl::StatusOr<Target> ParseTarget(absl::string_view text) {
  for (const auto& [name, meaning] : kShortNames) {
    if (text == name) return ParseTarget(meaning);
  }
  const std::vector<std::string> parts = absl::StrSplit(text, ':');
  if (parts.size() < 3 || parts.size() > 4 || (parts[0] != "x86_64" && parts[0] != "aarch64")) {
    std::string names;
    for (const auto& [name, meaning] : kShortNames) absl::StrAppend(&names, name, ", ");
    return Invalid("the target '", text, "' is not ", names,
                   "or ARCHITECTURE:CPU:FEATURES[:CACHES] with the architecture x86_64 or aarch64");
  }
  Target target{parts[0], parts[1], parts[2]};
  const std::vector<std::string> features = absl::StrSplit(parts[2], ',');
  const auto has = [&](const char* name) {
    return std::find(features.begin(), features.end(), name) != features.end();
  };
  if (target.architecture == "aarch64") {
    target.isa = Target::Isa::kNeon;
    target.has_dotprod = has("+dotprod");
    target.has_i8mm = has("+i8mm");
  } else if (has("+avx512f") && has("+avx512bw") && has("+avx512dq") && has("+avx512vl")) {
    target.isa = Target::Isa::kAvx512;
  } else if (has("+avx2") && has("+fma")) {
    target.isa = Target::Isa::kAvx2;
  }
  const bool avx512 = target.isa == Target::Isa::kAvx512;
  target.has_vnni =
      avx512 ? has("+avx512vnni") : target.isa == Target::Isa::kAvx2 && has("+avxvnni");
  target.has_bf16_dot =
      avx512 ? has("+avx512bf16") : target.isa == Target::Isa::kNeon && has("+bf16");
  target.has_amx = has("+amx-tile");
  if (parts.size() == 3) return target;
  std::vector<int64_t> caches;
  for (absl::string_view size : absl::StrSplit(parts[3], ',')) {
    int kibibytes = 0;
    const bool valid = absl::ConsumeSuffix(&size, "K") && absl::SimpleAtoi(size, &kibibytes);
    caches.push_back(valid ? int64_t{kibibytes} << 10 : 0);
  }
  if (caches.size() < 2 || std::ranges::min(caches) <= 0) {
    return Invalid("the caches of the target '", text, "' are not two or more sizes such as 32K");
  }
  target.l1_bytes = caches[0];
  target.l2_bytes = caches[1];
  target.last_level_bytes = caches.back();
  return target;
}

}  // namespace crossfuse::cpu
