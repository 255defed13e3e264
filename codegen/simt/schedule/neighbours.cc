// The variants that are one step from a given one, for a tuner to climb through:
//
//   tiles m=64 n=64 stages=3   =>   tiles m=128 n=64 stages=3,  tiles m=32 n=64 stages=3,  ...
//                                   tiles m=64 n=64 stages=4,   tiles m=64 n=64 stages=2
#include <algorithm>

#include "crossfuse/codegen/simt/program.h"
#include "crossfuse/device_api/status.h"
#include "simt/schedule/key.h"

namespace crossfuse::simt {
namespace {

// A field whose every value gives right results at any sizes, as long as the schedule Fits.
struct Knob {
  absl::string_view kind, field;
  bool doubles = true;  // Or else it counts up and down.
};

constexpr Knob kKnobs[] = {
    {"tiles", "m"},         {"tiles", "n"},
    {"tiles", "depth"},     {"tiles", "stages", false},
    {"tiles", "warps_m"},   {"tiles", "warps_n"},
    {"tiles", "split"},     {"gemv", "team"},
    {"gemv", "unroll"},     {"attention", "queries"},
    {"attention", "keys"},  {"attention", "key_warps"},
    {"attention", "parts"}, {"attention", "stages", false},
};

// In every section of that kind. Returns whether there is one.
bool Turn(const Knob& knob, bool up, Schedule& schedule) {
  bool turned = false;
  const auto turn = [&](absl::string_view name, Field field, FieldRange) {
    if (name != knob.field) return;
    int& value = *std::get<int*>(field);
    value = knob.doubles ? (up ? value * 2 : value / 2) : value + (up ? 1 : -1);
    turned = true;
  };
  for (SectionSchedule& section : schedule.sections) {
    std::visit(
        [&]<typename Kind>(Kind& kind) {
          if (Kind::kName == knob.kind) kind.VisitFields({turn});
        },
        section);
  }
  return turned;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> NeighbourVariants(const Kernel& kernel,
                                                           absl::string_view variant) {
  XF_ASSIGN_OR_RETURN(const Schedule origin, ParseSchedule(variant, kernel));
  std::vector<std::string> keys;
  for (const Knob& knob : kKnobs) {
    for (bool up : {true, false}) {
      Schedule schedule = origin;
      if (!Turn(knob, up, schedule)) continue;
      std::string key = ToString(schedule);
      if (ParseSchedule(key, kernel).ok()) keys.push_back(std::move(key));
    }
  }
  return keys;
}

}  // namespace crossfuse::simt
