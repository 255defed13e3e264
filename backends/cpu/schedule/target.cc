#include "schedule/target.h"

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cpu {

absl::StatusOr<Target> ParseTarget(absl::string_view text) {
  static constexpr absl::string_view kAvx2 =
      "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+popcnt,+sse4.1,+sse4.2,+ssse3";
  if (text == "sse2") return ParseTarget("x86_64:generic:");
  if (text == "avx2")
    return ParseTarget(absl::StrCat("x86_64:generic:", kAvx2, ":32K,512K,32768K"));
  if (text == "avx512") {
    return ParseTarget(
        absl::StrCat("x86_64:generic:", kAvx2, ",+avx512bw,+avx512dq,+avx512f,+avx512vl"));
  }
  const std::vector<std::string> parts = absl::StrSplit(text, ':');
  if (parts.size() < 3 || parts.size() > 4 || (parts[0] != "x86_64" && parts[0] != "aarch64")) {
    return Invalid("the target '", text,
                   "' is not sse2, avx2, avx512, or ARCHITECTURE:CPU:FEATURES[:CACHES] with the "
                   "architecture x86_64 or aarch64");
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
  const bool avx512 = target.isa == Target::Isa::kAvx512;
  target.has_vnni =
      avx512 ? has("+avx512vnni") : target.isa == Target::Isa::kAvx2 && has("+avxvnni");
  target.has_bf16_dot = avx512 && has("+avx512bf16");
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
