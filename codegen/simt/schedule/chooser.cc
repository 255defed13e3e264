#include "simt/schedule/chooser.h"

#include <algorithm>
#include <utility>

#include "simt/product/thin_dots.h"
#include "simt/schedule/key.h"

namespace crossfuse::simt {

Chooser::Chooser(const SectionFacts& facts, absl::Span<const int64_t> symbols,
                 absl::Span<const int32_t> alignments, const MachineModel& machine,
                 const Overrides& overrides)
    : facts(facts),
      section(facts.section()),
      machine(machine),
      overrides(overrides),
      symbols_(symbols),
      alignments_(alignments) {
  for (int axis = 0; axis < section.rank(); ++axis) {
    // An axis that is 1 only for now must not be passed over.
    extents.push_back(std::max<int64_t>(Count(AxisBit(axis)), IsKnown(AxisBit(axis)) ? 0 : 2));
  }
  for (const Instr& instr : section.body) {
    const int each = instr.kind == Instr::Kind::kOp ? Info(instr.op).cost : 1;
    cost_ += ByteSize(instr.dtype) == 8 ? 2 * each : each;
  }
  scalar_ = {.wide_indices = IsWide(MagnitudeBound(section, symbols)),
             .threads = std::min(overrides.threads.value_or(kBlockThreads), machine.max_threads),
             .axis = section.rank() - 1,
             .widths = std::vector(facts.accesses().size(), 1)};
}

SectionSchedule Chooser::ChooseContraction() const {
  // Each kind gives nothing for a section that is not of its form.
  if (auto attention = Attention::Choose(*this)) return *attention;
  if (auto gemv = Gemv::Choose(*this)) return *gemv;
  if (auto tiles = Tiles::Choose(*this)) return *tiles;
  return Unsupported{};
}

SectionSchedule Chooser::Choose() const {
  if (HasSort(section)) return Sort::Choose(*this, scalar_);
  if (facts.Contracts()) return ChooseContraction();
  const int64_t rows = Count(section.parallel_axes()), columns = Count(section.inner_axes());
  const bool column_stages = facts.Has(Stage::Kind::kColumn);
  if (columns == 0) return NoColumns{scalar_};
  if (rows == 0) {
    if (facts.CombinesAlongRows()) return Streamed{{scalar_}};
    return column_stages ? SectionSchedule(Columns{scalar_}) : Map{scalar_};
  }

  if (section.stages.empty()) {
    if (section.rank() == 0) return Map{scalar_};
    if (auto transpose = Transpose::Choose(*this)) return *transpose;
    const Layout layout = Vectorize(BestAxis(facts.all_axes()));
    if (auto peeled = PeeledMap::Choose(*this, layout)) return *peeled;
    return Map::Choose(*this, layout);
  }

  // Vectors lie along the rows or across them, whichever is dense.
  const int along = LastLongAxis(section.inner_axes());
  int axis = BestAxis(AxisBit(LastLongAxis(section.parallel_axes())) | AxisBit(along) |
                      AxisBit(LastLongAxis(facts.all_axes()) < 0 ? 0 : -1));
  if (facts.Has(Stage::Kind::kScan) && rows < machine.min_scan_rows && columns > 1) axis = along;
  const Layout layout = section.rank() == 0 ? scalar_ : Peel(Vectorize(axis));

  if (column_stages && AlongRows(layout)) {
    if (auto fused = Registers::Choose(*this, layout, /*fuse_columns=*/true)) return *fused;
  }
  if (!facts.CombinesAlongRows()) return Columns{layout, ColumnSweep(layout, /*prefetch=*/false)};
  if (auto registers = Registers::Choose(*this, layout, /*fuse_columns=*/false)) return *registers;
  const Streamed streamed = Streamed::Choose(*this, layout);
  const std::optional<Shared> shared = Shared::Choose(*this, streamed);
  const int cluster = shared ? shared->rows.team / shared->threads : 1;
  if (auto split = Split::Choose(*this, streamed, cluster)) return *split;
  return shared ? SectionSchedule(*shared) : streamed;
}

int Chooser::LastLongAxis(uint64_t axes) const {
  int axis = section.rank() - 1;
  while (axis >= 0 && !((axes & AxisBit(axis)) && extents[axis] > 1)) --axis;
  return axis;
}

bool Chooser::IsRagged(const Layout& layout) const {
  return AlongRows(layout) && !section.columns().is_constant() && !overrides.unroll &&
         (layout.lanes == 1 || layout.peeled());
}

int Chooser::MaxUnroll(const Layout& layout, int words, int budget) const {
  const int limit = std::min(budget / words, machine.max_unrolled_cost / cost_) / layout.lanes;
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(limit, 1, machine.max_unroll)));
}

int Chooser::Unroll(const Layout& layout, int words, int unroll) const {
  return std::min(MaxUnroll(layout, words, machine.preferred_words), unroll);
}

int Chooser::LineThreads(const Layout& layout) const {
  if (layout.axis < 0) return 1;
  if (overrides.neighbours && !AlongRows(layout)) return *overrides.neighbours;
  const int vector_bytes = layout.lanes * std::min(kMaxAccessBytes / FullLanes(layout.axis), 8);
  const int line =
      std::clamp(kLineBytes / vector_bytes, machine.min_line_threads, machine.line_threads);
  if (!section.extents[layout.axis].is_constant()) return line;
  return PowerOfTwo(extents[layout.axis] / layout.lanes, 1, line);
}

SweepSchedule Chooser::LoopOver(const Layout& layout, uint64_t swept, int words) const {
  const int usual = machine.loop_unroll * (layout.lanes > machine.few_lanes ? 1 : 2);
  const int unroll = overrides.unroll.value_or(Unroll(layout, words, usual));
  const int64_t vectors = Vectors(layout, swept);
  if (swept & AxisBit(layout.axis)) {
    return {vectors < machine.min_block_vectors ? machine.line_threads : layout.threads, unroll};
  }
  const int64_t row_vectors = Vectors(layout, facts.all_axes() & ~swept);
  if (vectors < machine.min_shared_columns && row_vectors >= kBlockThreads) return {1, unroll};
  const int neighbours = overrides.neighbours.value_or(machine.line_threads);
  const bool is_short = layout.axis >= 0 && extents[layout.axis] < neighbours * layout.lanes;
  return {layout.threads / (is_short ? LineThreads(layout) : neighbours), unroll};
}

SweepSchedule Chooser::ColumnSweep(const Layout& layout, bool prefetch) const {
  if (!facts.Has(Stage::Kind::kColumn)) return {};
  SweepSchedule sweep = LoopOver(layout, section.parallel_axes(), 1);
  sweep.resident = overrides.resident.value_or(sweep.resident);
  sweep.prefetch = prefetch;
  return sweep;
}

static std::string ChooseWith(const Kernel& kernel, absl::Span<const int64_t> symbols,
                              absl::Span<const int32_t> alignments, const DeviceProperties& device,
                              const Overrides& overrides) {
  const MachineModel machine = {device};
  Schedule schedule = {{device.subgroup_width, device.compute_units}};
  for (const Section& section : kernel.sections) {
    const SectionFacts facts(kernel, WithoutThinDots(section));
    schedule.sections.push_back(Chooser(facts, symbols, alignments, machine, overrides).Choose());
  }
  return ToString(schedule);
}

std::string ChooseVariant(const Kernel& kernel, absl::Span<const int64_t> symbols,
                          absl::Span<const int32_t> alignments, const DeviceProperties& device) {
  return ChooseWith(kernel, symbols, alignments, device, {});
}

std::string GeneralVariant(const Kernel& kernel, absl::Span<const int64_t> typical,
                           absl::Span<const int32_t> alignments, const DeviceProperties& device) {
  return ChooseWith(kernel, typical, alignments, device, {.general = !typical.empty()});
}

std::vector<std::string> CandidateVariants(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                           absl::Span<const int32_t> alignments,
                                           const DeviceProperties& device) {
  std::vector<std::string> keys;
  const auto add = [&](const Overrides& overrides) {
    std::string key = ChooseWith(kernel, symbols, alignments, device, overrides);
    const bool refused = !keys.empty() && !CheckSupported(key).ok();
    if (!refused && std::ranges::count(keys, key) == 0) keys.push_back(std::move(key));
  };
  add({});
  for (int threads : {128, 256, 512}) {
    for (int unroll : {1, 2, 4, 8}) add({.threads = threads, .unroll = unroll});
  }
  for (int resident : {2, 3, 6, 8}) add({.resident = resident});
  for (int neighbours : {8, 16}) add({.neighbours = neighbours});
  for (int tile : {8, 16}) add({.tile = tile});
  add({.windows = false});
  for (bool prefetch : {false, true}) add({.prefetch = prefetch});
  for (absl::string_view loop : {Shared::kName, Streamed::kName, Split::kName}) add({.loop = loop});
  for (int tiling = 1; tiling < 6; ++tiling) add({.tiling = tiling});
  for (int stages : {2, 3, 5}) add({.stages = stages});
  return keys;
}

}  // namespace crossfuse::simt
