// The variants that take one step towards fewer registers, for when the vendor's compiler spills:
//
//   attention queries=64 keys=64   =>   attention queries=64 keys=32,
//                                       attention queries=32 keys=64
#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/strip.h"
#include "crossfuse/codegen/simt/program.h"
#include "crossfuse/device_api/status.h"
#include "simt/schedule/key.h"

namespace crossfuse::simt {
namespace {

template <typename Kind>
Kind Halved(Kind kind, int Kind::* field) {
  kind.*field /= 2;
  return kind;
}

// For a field that counts the lanes of vectors.
template <typename Kind, typename Owner>
Kind Narrowed(Kind kind, int Owner::* lanes) {
  const int half = kind.*lanes / 2;
  kind.LimitLanes(std::max(half, 1));
  kind.*lanes = half;
  return kind;
}

// Each list begins with the step that should lose least. A step must be right wherever the
// schedule is, or else be one that ParseSchedule or Generate refuses.
std::vector<SectionSchedule> Steps(const auto&) { return {}; }

std::vector<SectionSchedule> Steps(const Map& map) {
  if (map.peeled() || !map.windowed.empty()) return {Halved(map, &Map::unroll)};
  return {Halved(map, &Map::unroll), Narrowed(map, &Map::lanes)};
}

std::vector<SectionSchedule> Steps(const Tiles& tiles) {
  return {Halved(tiles, &Tiles::unroll), Halved(tiles, &Tiles::depth), Halved(tiles, &Tiles::m),
          Halved(tiles, &Tiles::n)};
}

std::vector<SectionSchedule> Steps(const Gemv& gemv) {
  return {Halved(gemv, &Gemv::unroll),
          gemv.across ? Narrowed(gemv, &Gemv::rows) : Halved(gemv, &Gemv::rows),
          Narrowed(gemv, &Gemv::run)};
}

std::vector<SectionSchedule> Steps(const Attention& attention) {
  Attention sliced = attention;
  sliced.slices *= 2;
  sliced.features = (attention.features / Attention::kStep + 1) / 2 * Attention::kStep;
  std::vector<SectionSchedule> steps = {Halved(attention, &Attention::keys),
                                        Halved(attention, &Attention::queries)};
  if (!attention.pin) std::get<Attention>(steps.emplace_back(attention)).pin = true;
  if (sliced.features < attention.features) steps.emplace_back(std::move(sliced));
  return steps;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> LeanerVariants(const Kernel& kernel,
                                                        absl::string_view variant) {
  const absl::string_view prefix = absl::ConsumePrefix(&variant, kChained) ? kChained : "";
  XF_ASSIGN_OR_RETURN(const Schedule origin, ParseSchedule(variant, kernel));
  // No report says which section spills, so they take turns.
  std::multimap<int, std::string> by_turn;
  for (size_t i = 0; i < origin.sections.size(); ++i) {
    int turn = 0;
    for (SectionSchedule& step :
         std::visit([](const auto& kind) { return Steps(kind); }, origin.sections[i])) {
      Schedule schedule = origin;
      schedule.sections[i] = std::move(step);
      const std::string key = ToString(schedule);
      if (ParseSchedule(key, kernel).ok()) by_turn.emplace(turn++, absl::StrCat(prefix, key));
    }
  }
  std::vector<std::string> keys;
  for (auto& [turn, key] : by_turn) keys.push_back(std::move(key));
  return keys;
}

}  // namespace crossfuse::simt
