#include "simt/schedule/key.h"

#include <concepts>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "crossfuse/device_api/status.h"
#include "simt/machine_model.h"
#include "simt/product/thin_dots.h"
#include "simt/schedule/facts.h"

namespace crossfuse::simt {

void DeviceShape::VisitFields(FieldVisitor visit) {
  visit("subgroup", &subgroup_width, PowersOfTwo(8, 64));
  visit("units", &compute_units, {.min = 1});
}

void Layout::VisitFields(FieldVisitor visit) {
  visit("wide", &wide_indices);
  visit("threads", &threads, PowersOfTwo(kMinThreads, 1024));
  visit("axis", &axis, {.min = 0});
  visit("lanes", &lanes, PowersOfTwo(1, kMaxAccessBytes));
  visit("widths", &widths, {0, kMaxAccessBytes});
  visit("peel", &peel, {.min = 0});
  visit("windowed", &windowed);
  visit("realigned", &realigned);
  visit("repeats", &repeats, PowersOfTwo(1, 8));
}

void SweepSchedule::VisitFields(FieldVisitor visit, absl::string_view prefix) {
  visit(absl::StrCat(prefix, "team"), &team, PowersOfTwo(1, 1 << 14));
  visit(absl::StrCat(prefix, "unroll"), &unroll, {1, 64});
  visit(absl::StrCat(prefix, "resident"), &resident, {1, 64});
  visit(absl::StrCat(prefix, "prefetch"), &prefetch);
}

void Rows::VisitFields(FieldVisitor visit) {
  Layout::VisitFields(visit);
  rows.VisitFields(visit);
  columns.VisitFields(visit, "column_");
  visit("online", &online_softmax);
}

void Layout::LimitLanes(int most) {
  lanes = std::min(lanes, most);
  for (int i = 0; i < std::ssize(widths); ++i) {
    widths[i] = std::min(widths[i], std::max(most / RepeatsOf(i), 1));
    if (widths[i] == 1 && !repeats.empty()) repeats[i] = 1;
  }
}

bool Layout::Fits(const SectionFacts& facts) const {
  const int rank = facts.section().rank();
  bool fits = (axis >= 0 || rank == 0) && axis < rank && widths.size() == facts.accesses().size();
  for (int i = 0; fits && i < widths.size(); ++i) {
    const MemoryAccess& access = facts.accesses()[i];
    fits = widths[i] == 0
               ? !access.is_store()
               : lanes % widths[i] == 0 && widths[i] * ElementBytes(access) <= kMaxAccessBytes;
  }
  const auto fits_window = [&](size_t i) {
    return i < widths.size() && widths[i] == lanes && facts.FitsWindow(i, axis, lanes);
  };
  return fits && repeats.empty() && (!peeled() || (facts.IsDirect(peel) && facts.CanPeel(axis))) &&
         std::ranges::all_of(windowed, fits_window);
}

// A peeled row needs a thread for each element at its two ends.
bool SweepSchedule::Fits(const Layout& layout, int cluster) const {
  return team <= layout.threads * cluster && (!layout.peeled() || team >= 2 * layout.lanes);
}

bool Rows::Fits(const SectionFacts& facts, int cluster) const {
  return Layout::Fits(facts) && rows.Fits(*this, cluster) && columns.team <= threads;
}

std::string ToString(const Schedule& schedule) {
  KeyWriter writer;
  writer.Write(schedule.device);
  for (const SectionSchedule& section : schedule.sections) writer.Write(section);
  return writer.key();
}

absl::StatusOr<Schedule> ParseSchedule(absl::string_view key, const Kernel& kernel) {
  KeyReader reader(key);
  Schedule schedule;
  bool valid = reader.Read(schedule.device);
  for (const Section& section : kernel.sections) {
    const auto fits = [&](const auto& kind) {
      const SectionFacts facts(kernel, WithoutThinDots(section));
      using Kind = std::decay_t<decltype(kind)>;
      return std::derived_from<Kind, Contraction> == facts.Contracts() &&
             std::same_as<Kind, Sort> == HasSort(section) && kind.Fits(facts);
    };
    valid = valid && reader.Read(schedule.sections.emplace_back()) &&
            std::visit(fits, schedule.sections.back());
  }
  XF_RETURN_IF_ERROR(reader.Finish(valid));
  return schedule;
}

absl::Status CheckSupported(absl::string_view variant) {
  if (!absl::StrContains(variant, Unsupported::kName)) return absl::OkStatus();
  return absl::UnimplementedError("it has no schedule for these dots");
}

}  // namespace crossfuse::simt
