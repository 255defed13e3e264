// A schedule as text.
#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "crossfuse/device_api/status.h"
#include "simt/limits.h"
#include "simt/schedule.h"
#include "simt/section_facts.h"

namespace crossfuse::simt {
namespace {

using Kind = SectionSchedule::Kind;

constexpr std::array<absl::string_view, 7> kKindNames = {
    "map", "transpose", "registers", "shared", "streamed", "split", "no_columns"};

template <typename S, typename Visit>
void ForEachField(S& s, Visit visit) {
  visit("wide", s.wide_indices);
  visit("threads", s.threads);
  visit("axis", s.axis);
  visit("lanes", s.lanes);
  visit("team", s.rows.team);
  visit("unroll", s.rows.unroll);
  visit("peel", s.peel_site);
  visit("windowed", s.windowed_sites);
  visit("realigned", s.realigned_sites);
  visit("online", s.online_softmax);
  visit("fuse_columns", s.fuse_columns);
  visit("column_team", s.columns.team);
  visit("column_unroll", s.columns.unroll);
  visit("resident", s.resident);
  visit("prefetch", s.prefetch);
  visit("tile_axis", s.tile_axis);
  visit("tile", s.tile);
  visit("tiled", s.tiled_sites);
  visit("side", s.tile_side);
  visit("widths", s.widths);
}

std::string Print(int value) { return absl::StrCat(value); }
std::string Print(const std::vector<int>& values) { return absl::StrJoin(values, ","); }

bool Parse(absl::string_view text, bool& value) { return absl::SimpleAtob(text, &value); }
bool Parse(absl::string_view text, int& value) { return absl::SimpleAtoi(text, &value); }
bool Parse(absl::string_view text, std::vector<int>& values) {
  for (absl::string_view part : absl::StrSplit(text, ',')) {
    if (!Parse(part, values.emplace_back())) return false;
  }
  return true;
}

std::vector<std::string> Words(const SectionSchedule& s) {
  std::vector<std::string> words;
  ForEachField(s, [&](absl::string_view name, const auto& value) {
    words.push_back(absl::StrCat(name, "=", Print(value)));
  });
  return words;
}

bool ParseSection(absl::string_view text, SectionSchedule& s) {
  const std::vector<absl::string_view> words = absl::StrSplit(text, ' ');
  const auto kind = std::ranges::find(kKindNames, words[0]);
  if (kind == kKindNames.end()) return false;
  s.kind = static_cast<Kind>(kind - kKindNames.begin());
  for (int i = 1; i < words.size(); ++i) {
    const std::pair<absl::string_view, absl::string_view> field = absl::StrSplit(words[i], '=');
    bool parsed = false;
    ForEachField(s, [&](absl::string_view name, auto& value) {
      if (name == field.first) parsed = Parse(field.second, value);
    });
    if (!parsed) return false;
  }
  return true;
}

bool IsPowerOfTwo(int n, int low, int high) {
  return n >= low && n <= high && std::has_single_bit(static_cast<unsigned>(n));
}

// Whether the emitter can follow it. Whether it suits the sizes is up to whoever chose it.
bool Fits(const SectionSchedule& s, const SectionFacts& facts) {
  const int rank = facts.section().rank();
  const std::vector<Site>& sites = facts.sites();
  if (!IsPowerOfTwo(s.threads, kMinBlockThreads, 1024) || !IsPowerOfTwo(s.lanes, 1, 16) ||
      s.axis < (rank > 0 ? 0 : -1) || s.axis >= rank || s.widths.size() != sites.size() ||
      s.resident < 1 || s.resident > 64) {
    return false;
  }
  const bool clusters = (s.kind == Kind::kShared || s.kind == Kind::kStreamed) &&
                        s.axis >= facts.section().parallel &&
                        facts.Stages(Stage::Kind::kScan).empty();
  for (const auto& [sweep, blocks] :
       {std::pair(s.rows, clusters ? 16 : 1), std::pair(s.columns, 1)}) {
    if (!IsPowerOfTwo(sweep.team, 1, s.threads * blocks) || sweep.unroll < 1 || sweep.unroll > 64) {
      return false;
    }
  }
  if (s.online_softmax && s.kind == Kind::kNoColumns) return false;
  for (int site = 0; site < sites.size(); ++site) {
    const int width = s.widths[site];
    if (width == 0 ? sites[site].store >= 0 : !IsPowerOfTwo(width, 1, s.lanes)) return false;
    if (width * sites[site].element_bytes > 16) return false;
  }
  const auto is_direct = [&](int site) {
    return site >= 0 && site < sites.size() && sites[site].buffer >= 0 && !sites[site].indirect;
  };
  if (s.peel_site != -1 &&
      (!is_direct(s.peel_site) || rank == 0 || s.fuse_columns || s.rows.team < 2 * s.lanes))
    return false;
  for (int site : s.windowed_sites) {
    if (site < 0 || site >= sites.size() || s.widths[site] != s.lanes ||
        !facts.FitsWindow(site, s.axis, s.lanes)) {
      return false;
    }
  }
  if (s.fuse_columns && s.kind != Kind::kRegisters) return false;
  const bool can_tile =
      facts.IsPointwise() && s.tile_axis >= 0 && s.tile_axis < rank && s.tile_axis != s.axis;
  if (s.tile != 1 && !(s.kind == Kind::kMap && can_tile && IsPowerOfTwo(s.tile, 2, 64)))
    return false;
  if (s.kind == Kind::kMap) return !facts.CombinesAlongRows();
  if (s.kind != Kind::kTranspose) return true;
  return can_tile && IsPowerOfTwo(s.tile_side, kSmallTile, kLargeTile) &&
         std::ranges::all_of(s.tiled_sites,
                             [&](int site) { return is_direct(site) && sites[site].store < 0; });
}

}  // namespace

std::string ToString(const Schedule& schedule) {
  std::string key =
      absl::StrCat("subgroup=", schedule.subgroup_width, " units=", schedule.compute_units);
  const std::vector<std::string> defaults = Words(SectionSchedule());
  for (const SectionSchedule& s : schedule.sections) {
    absl::StrAppend(&key, "; ", kKindNames[static_cast<int>(s.kind)]);
    const std::vector<std::string> words = Words(s);
    for (int i = 0; i < words.size(); ++i) {
      if (words[i] != defaults[i]) absl::StrAppend(&key, " ", words[i]);
    }
  }
  return key;
}

absl::StatusOr<Schedule> ParseSchedule(absl::string_view key, const Kernel& kernel) {
  const std::vector<absl::string_view> parts = absl::StrSplit(key, "; ");
  const std::vector<absl::string_view> head = absl::StrSplit(parts[0], absl::ByAnyChar(" ="));
  Schedule schedule;
  bool ok = parts.size() == kernel.sections.size() + 1 && head.size() == 4 &&
            head[0] == "subgroup" && Parse(head[1], schedule.subgroup_width) &&
            head[2] == "units" && Parse(head[3], schedule.compute_units) &&
            IsPowerOfTwo(schedule.subgroup_width, 8, 64) && schedule.compute_units > 0;
  for (int i = 0; ok && i < kernel.sections.size(); ++i) {
    SectionSchedule& s = schedule.sections.emplace_back();
    ok = ParseSection(parts[i + 1], s) && Fits(s, SectionFacts(kernel, kernel.sections[i]));
  }
  if (!ok) return Invalid("\"", key, "\" is not a variant of this kernel");
  return schedule;
}

}  // namespace crossfuse::simt
