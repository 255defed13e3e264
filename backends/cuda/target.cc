#include "target.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "crossfuse/codegen/simt/plugin.h"
#include "dialect.h"

namespace crossfuse::cuda {
namespace {

struct Typical {
  int architecture;
  int multiprocessors;
  int shared_kib;
};

// An architecture that is not listed takes the entry before it.
constexpr Typical kTypical[] = {
    {0, 16, 48},   {75, 40, 64},   {80, 108, 163},  {86, 84, 99},   {87, 16, 163},  {88, 16, 99},
    {89, 128, 99}, {90, 132, 227}, {100, 148, 227}, {110, 20, 227}, {120, 170, 99}, {121, 48, 99},
};

}  // namespace

absl::StatusOr<Target> ParseTarget(absl::string_view text) {
  absl::string_view name = simt::TargetArchitecture(text);
  Target target;
  const bool ok = absl::ConsumePrefix(&name, "sm_") &&
                  absl::SimpleAtoi(name, &target.architecture) && target.architecture > 0;
  simt::DeviceProperties& properties = target.properties;
  for (const Typical& typical : kTypical) {
    if (typical.architecture > target.architecture) break;
    properties.compute_units = typical.multiprocessors;
    properties.shared_bytes = typical.shared_kib * 1024;
  }
  // Later architectures have clusters too, but on parts that may be too small to place eight
  // blocks that each fill a multiprocessor.
  if (target.architecture >= 90 && target.architecture < 110) properties.max_cluster = 8;
  properties.matrix_units = MatrixUnits(target.architecture);
  properties.async_copies = target.architecture >= 80;
  if (!ok || !simt::ReadTargetFields(text, properties)) {
    return Invalid("\"", text,
                   "\" is not a CUDA target, such as sm_90 or sm_90,units=132,shared=232448");
  }
  return target;
}

bool RunsCubinsOf(int architecture, int compiled) {
  // A cubin for one of these runs on no other GPU, and they run no other's.
  constexpr int kTegras[] = {53, 62, 72, 87, 88, 101, 110};
  const auto is_tegra = [&](int a) { return std::ranges::count(kTegras, a) != 0; };
  if (is_tegra(architecture) || is_tegra(compiled)) return architecture == compiled;
  return architecture / 10 == compiled / 10 && architecture >= compiled;
}

int Suitability(const Target& target, const Target& own) {
  if (!RunsCubinsOf(own.architecture, target.architecture) ||
      target.properties.shared_bytes > own.properties.shared_bytes) {
    return 0;
  }
  if (target.architecture != own.architecture) return 50 + target.architecture % 10;
  // Their number decides how work is split, and never whether a kernel runs.
  const auto [few, many] =
      std::minmax(target.properties.compute_units, own.properties.compute_units);
  return 80 + 25 * few / std::max(many, 1);
}

std::string ToString(const Target& target) {
  return absl::StrCat("sm_", target.architecture, ",units=", target.properties.compute_units,
                      ",shared=", target.properties.shared_bytes);
}

}  // namespace crossfuse::cuda
