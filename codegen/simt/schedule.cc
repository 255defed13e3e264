// The heuristics. They aim at the memory roofline: full-width accesses, each input read once, and
// enough loads in flight on every compute unit.
#include "simt/schedule.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>
#include <utility>

#include "simt/limits.h"
#include "simt/section_facts.h"
#include "simt/vectorize.h"

namespace crossfuse::simt {
namespace {

using Kind = SectionSchedule::Kind;

// The registers that a thread should give to a row's data, and the most that it may. With more
// than the first, fewer than 32 subgroups fit on a compute unit.
constexpr int kPreferredWords = 32;
constexpr int kMaxWords = 64;
constexpr int kMaxTeam = 512;
// Bounds the unrolled code of one thread, and with it the time to compile.
constexpr int kMaxUnrolledCost = 4096;
// Neighbouring threads should cover a cache line.
constexpr int kLineBytes = 128;
constexpr int kMinPeeledColumns = 512;
// It has a thread for each element of a row's two ragged ends.
constexpr int kMinPeeledTeam = 32;
constexpr int kMinWindowedColumns = 32;
constexpr int kMinTileExtent = 16;
// The team for a peeled row of a symbolic length, if that is below so many vectors.
constexpr int kRaggedTeam = 128;
constexpr int kRaggedVectors = 2048;

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The least power of two that is at least `n`, within bounds that are powers of two.
int PowerOfTwo(int64_t n, int low, int high) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(n, low, high))));
}

// Choices that autotuning makes in place of the heuristics. They keep those that are left at 0, and
// ignore what does not apply or would not be valid.
struct Overrides {
  int threads = 0;
  int unroll = 0;
  int resident = 0;
  int neighbours = 0;  // The threads that take neighbouring rows, where vectors lie across rows.
  int cluster = 0;
  int tile = 0;
  bool windows = true;
  std::optional<bool> prefetch;
  std::optional<Kind> loop;  // kShared, kStreamed or kSplit, even if a row would fit in registers.
};

int Or(int chosen, int otherwise) { return chosen != 0 ? chosen : otherwise; }

class SectionScheduler {
 public:
  SectionScheduler(const SectionFacts& facts, absl::Span<const int64_t> symbols,
                   absl::Span<const int32_t> alignments, const DeviceProperties& device,
                   const Overrides& overrides)
      : facts_(facts),
        section_(facts.section()),
        symbols_(symbols),
        device_(device),
        overrides_(overrides),
        vectorizer_(facts, symbols, alignments),
        rows_(Evaluate(section_.rows(), symbols)),
        columns_(Evaluate(section_.columns(), symbols)),
        cost_(facts.Cost()) {}

  SectionSchedule Run() {
    s_.wide_indices = std::max({MagnitudeBound(section_, symbols_), rows_, columns_}) >=
                      std::numeric_limits<int32_t>::max();
    s_.axis = section_.rank() - 1;
    s_.threads = std::min(Or(overrides_.threads, kBlockThreads), device_.max_threads);
    s_.widths.assign(facts_.sites().size(), 1);
    if (columns_ == 0) {
      s_.kind = Kind::kNoColumns;
    } else if (rows_ == 0) {
      s_.kind = facts_.CombinesAlongRows() ? Kind::kStreamed : Kind::kMap;
    } else if (section_.stages.empty()) {
      ScheduleMap();
    } else {
      ScheduleStages();
    }
    return s_;
  }

 private:
  bool along_rows() const { return s_.axis >= section_.parallel; }
  int max_team() const { return std::min(kMaxTeam, device_.max_threads); }
  int64_t CountOf(uint64_t axes) const { return Evaluate(facts_.Count(axes), symbols_); }
  int64_t VectorsOf(uint64_t axes) const {
    return CountOf(axes) / (axes & AxisBit(s_.axis) ? s_.lanes : 1);
  }

  // The most vectors that a thread should have in flight, if each lane takes so many registers.
  int Unroll(int words, int budget = kPreferredWords) const {
    const int by_code = kMaxUnrolledCost / (cost_ * s_.lanes);
    const int limit = std::clamp(std::min(budget / (words * s_.lanes), by_code), 1, 16);
    return static_cast<int>(std::bit_floor(static_cast<unsigned>(limit)));
  }

  int PreferredLanes() const {
    int lanes = vectorizer_.PreferredLanes(s_.axis);
    while (lanes > 1 && lanes * cost_ > kMaxUnrolledCost) lanes /= 2;
    return lanes;
  }

  // Lanes that divide the axis. A symbolic extent gets all or one, which keeps its variants few.
  int FitLanes(int axis, int lanes) const {
    while (vectorizer_.extent(axis) % lanes != 0) {
      lanes = section_.extents[axis].is_constant() ? lanes / 2 : 1;
    }
    return lanes;
  }

  // Regains wide loads where vectors are strided or misaligned. A load that is not plain falls back
  // to single elements at both ends of each row, so its rows must be long.
  void UseWindows() {
    s_.windowed_sites.clear();
    s_.realigned_sites.clear();
    for (int site = 0; overrides_.windows && site < s_.widths.size(); ++site) {
      const int shortest = facts_.sites()[site].IsPlain() ? kMinWindowedColumns : kMinPeeledColumns;
      const bool narrow =
          s_.widths[site] == 1 || (s_.widths[site] > 1 && 2 * s_.widths[site] < s_.lanes);
      if (!narrow || !vectorizer_.CanUseWindow(site, s_.axis, s_.lanes) ||
          vectorizer_.extent(s_.axis) < shortest) {
        continue;
      }
      s_.widths[site] = s_.lanes;
      s_.windowed_sites.push_back(site);
      if (s_.peel_site >= 0 || !vectorizer_.WindowIsAligned(site, s_.axis, s_.lanes)) {
        s_.realigned_sites.push_back(site);
      }
    }
  }

  void Vectorize(int lanes) {
    s_.lanes = FitLanes(s_.axis, lanes);
    for (int site = 0; site < s_.widths.size(); ++site) {
      const bool tiled = std::ranges::count(s_.tiled_sites, site) != 0;
      s_.widths[site] = vectorizer_.Width(site, tiled ? s_.tile_axis : s_.axis, s_.lanes);
    }
    if (s_.kind != Kind::kTranspose) UseWindows();
    bool any_wide = false;
    for (int site = 0; site < s_.widths.size(); ++site) {
      any_wide |= s_.widths[site] > 1 && facts_.sites()[site].buffer >= 0;
    }
    if (!any_wide) {
      s_.lanes = 1;
      std::ranges::fill(s_.widths, 1);
    }
  }

  // Regains wide accesses for long rows of an odd length or stride.
  bool TryPeeling() {
    const int lanes = PreferredLanes();
    if (s_.lanes == lanes || vectorizer_.extent(s_.axis) < kMinPeeledColumns) return false;
    const int peel_site = vectorizer_.PeelSite(s_.axis, lanes);
    if (peel_site < 0) return false;
    s_.lanes = lanes;
    s_.peel_site = peel_site;
    for (int site = 0; site < s_.widths.size(); ++site) {
      s_.widths[site] = vectorizer_.PeeledWidth(site, s_.axis, lanes, peel_site);
    }
    UseWindows();
    return true;
  }

  bool TryTranspose() {
    const int axis = vectorizer_.BestAxis(facts_.all_axes(), /*stores_only=*/true);
    if (vectorizer_.extent(axis) < kMinTileExtent) return false;
    const auto fits = [&](int side, int words) {
      return words <= kMaxTileWords && TileBytes(side, words) <= device_.shared_bytes;
    };
    int words = 0;
    for (int site = 0; site < facts_.sites().size(); ++site) {
      const Site& load = facts_.sites()[site];
      if (load.store >= 0 || load.buffer < 0 || load.indirect) continue;
      const int dense = vectorizer_.DensestAxis(site, facts_.all_axes());
      if (dense < 0 || dense == axis || vectorizer_.Step(site, axis) == 0 ||
          vectorizer_.extent(dense) < kMinTileExtent ||
          (s_.tile_axis >= 0 && dense != s_.tile_axis) ||
          !fits(kSmallTile, words + TileWords(load.element_bytes))) {
        continue;
      }
      words += TileWords(load.element_bytes);
      s_.tile_axis = dense;
      s_.tiled_sites.push_back(site);
    }
    if (s_.tiled_sites.empty()) return false;
    s_.kind = Kind::kTranspose;
    s_.threads = kBlockThreads;
    s_.tile_side = words <= 2 && fits(kLargeTile, words) ? kLargeTile : kSmallTile;
    s_.axis = axis;
    Vectorize(FitLanes(s_.tile_axis, PreferredLanes()));
    return true;
  }

  // Where the axis is shorter than a cache line, finds a load that goes on along another axis than
  // the one that threads would take next.
  void TileShortRuns() {
    const uint64_t others = facts_.all_axes() & ~AxisBit(s_.axis);
    const int64_t run = vectorizer_.extent(s_.axis);
    for (int site = 0; site < facts_.sites().size(); ++site) {
      const Site& load = facts_.sites()[site];
      if (load.buffer < 0 || load.indirect || (load.axes & others) != others) continue;
      const int next = vectorizer_.DensestAxis(site, others);
      const int64_t run_bytes = run * load.element_bytes;
      if (run_bytes >= kLineBytes || next < 0 || next == LastLongAxis(others) ||
          vectorizer_.Step(site, s_.axis) != 1 || vectorizer_.Step(site, next) != run) {
        continue;
      }
      s_.tile =
          FitLanes(next, Or(overrides_.tile, PowerOfTwo(DivideUp(kLineBytes, run_bytes), 2, 16)));
      if (s_.tile > 1) s_.tile_axis = next;
      return;
    }
  }

  void ScheduleMap() {
    s_.kind = Kind::kMap;
    if (section_.rank() == 0 || (facts_.IsPointwise() && TryTranspose())) return;
    s_.axis = vectorizer_.BestAxis(facts_.all_axes(), /*stores_only=*/false);
    Vectorize(PreferredLanes());
    if (facts_.IsPointwise() && TryPeeling()) {
      s_.kind = Kind::kSplit;
      const int64_t vectors = vectorizer_.extent(s_.axis) / s_.lanes;
      s_.rows = {.team = vectors < 256    ? kMinPeeledTeam
                         : vectors < 2048 ? 64
                                          : s_.threads,
                 .unroll = std::min(Or(overrides_.unroll, 2), Unroll(1))};
      return;
    }
    if (facts_.IsPointwise()) TileShortRuns();
    // A grid that is known to be small needs its threads more than it needs loads in flight.
    const Expr count = facts_.Count(facts_.all_axes());
    const bool small = count.max() / s_.lanes < int64_t{2048} * device_.compute_units;
    if (!small) s_.rows.unroll = std::min(Unroll(1), Or(overrides_.unroll, s_.lanes > 2 ? 2 : 4));
  }

  void ScheduleStages() {
    if (section_.rank() > 0) {
      s_.axis = vectorizer_.BestAxis(AxisBit(LastLongAxis(section_.parallel_axes())) |
                                         AxisBit(LastLongAxis(section_.inner_axes())) |
                                         AxisBit(rows_ * columns_ == 1 ? 0 : -1),
                                     /*stores_only=*/false);
      // A scan across rows has one thread for each vector of rows, so it needs many.
      const bool scans = !facts_.Stages(Stage::Kind::kScan).empty();
      if (scans && rows_ < 64 && columns_ > 1) s_.axis = LastLongAxis(section_.inner_axes());
      Vectorize(PreferredLanes());
    }
    const bool column_stages = !facts_.Stages(Stage::Kind::kColumn).empty();
    if (column_stages && along_rows() && TryRegisters(/*fuse_columns=*/true)) return;
    if (column_stages) {
      s_.columns = LoopingSweep(section_.parallel_axes(), 1);
      s_.resident = Or(overrides_.resident, s_.resident);
    }
    if (!facts_.CombinesAlongRows()) {
      s_.kind = Kind::kMap;
      return;
    }
    if (!column_stages && facts_.Stages(Stage::Kind::kScan).empty() && s_.axis >= 0 &&
        section_.inner_axes() == AxisBit(s_.axis)) {
      TryPeeling();
    }
    if (IsRagged() || !TryRegisters(/*fuse_columns=*/false)) ScheduleLoop();
  }

  // Whether rows have a symbolic length that is no whole number of vectors. In registers, each
  // doubling of such a length would be one more variant.
  bool IsRagged() const {
    return along_rows() && !section_.columns().is_constant() && overrides_.unroll == 0 &&
           (s_.lanes == 1 || s_.peel_site >= 0);
  }

  int LastLongAxis(uint64_t axes) const {
    for (int axis = section_.rank() - 1; axis >= 0; --axis) {
      if ((axes & AxisBit(axis)) && vectorizer_.extent(axis) > 1) return axis;
    }
    return -1;
  }

  // How many neighbouring threads it takes to cover a cache line, or the whole axis.
  int LineThreads() const {
    if (s_.axis < 0) return 1;
    if (overrides_.neighbours != 0 && !along_rows()) return overrides_.neighbours;
    const int element_bytes = kMaxAccessBytes / vectorizer_.PreferredLanes(s_.axis);
    const int line = std::clamp(kLineBytes / (s_.lanes * std::min(element_bytes, 8)), 8, 32);
    if (!section_.extents[s_.axis].is_constant()) return line;
    return PowerOfTwo(vectorizer_.extent(s_.axis) / s_.lanes, 1, line);
  }

  bool TryRegisters(bool fuse_columns) {
    if (overrides_.loop) return false;
    const std::vector<Pass> passes = facts_.Passes(/*split=*/false, fuse_columns);
    const int words = facts_.LiveWords(passes);
    const int64_t vectors = VectorsOf(section_.inner_axes());
    const bool rereads = passes.size() > 1 || fuse_columns;
    int low = 1, high = s_.threads;
    if (along_rows()) {
      low = s_.peel_site < 0 ? LineThreads() : kMinPeeledTeam;
      if (rereads) high = std::max(high, max_team());
    } else {
      high = facts_.Stages(Stage::Kind::kScan).empty() ? s_.threads / LineThreads() : 1;
    }
    const int preferred = Or(overrides_.unroll, std::min(Unroll(words), 8));
    const int team = PowerOfTwo(DivideUp(vectors, preferred), low, high);
    int64_t unroll = DivideUp(vectors, team);
    if (!section_.columns().is_constant()) unroll = PowerOfTwo(unroll, preferred, 1 << 20);
    // A longer row is better off in shared memory, which column stages cannot use.
    const bool spacious = overrides_.unroll != 0 || fuse_columns || (rereads && !along_rows());
    if (unroll > Unroll(words, spacious ? kMaxWords : kPreferredWords)) return false;
    if (fuse_columns && unroll * s_.lanes * words > kMaxWords) return false;
    s_.kind = Kind::kRegisters;
    s_.fuse_columns = fuse_columns;
    s_.rows = {.team = team, .unroll = static_cast<int>(unroll)};
    s_.threads = std::max(team, s_.threads);
    // With more vectors a thread has enough in flight, and asking for more evicts them from L2.
    s_.prefetch = overrides_.prefetch.value_or(fuse_columns && unroll == 1);
    if (fuse_columns) s_.resident = Or(overrides_.resident, 1024 / s_.threads);
    return true;
  }

  // The team for a loop over `swept`, with a row for each position along the other axes.
  Sweep LoopingSweep(uint64_t swept, int words) const {
    const int unroll = Or(overrides_.unroll, std::min(Unroll(words), s_.lanes > 2 ? 4 : 8));
    const int64_t vectors = VectorsOf(swept);
    if (swept & AxisBit(s_.axis)) return {vectors < 512 ? 32 : s_.threads, unroll};
    const int64_t row_vectors = VectorsOf(facts_.all_axes() & ~swept);
    if (vectors < 64 && row_vectors >= kBlockThreads) return {1, unroll};
    int neighbours = Or(overrides_.neighbours, 32);
    if (s_.axis >= 0 && vectorizer_.extent(s_.axis) < neighbours * s_.lanes)
      neighbours = LineThreads();
    return {s_.threads / neighbours, unroll};
  }

  void ScheduleLoop() {
    const Section online = WithOnlineSoftmax(section_);
    s_.online_softmax = online.stages.size() != section_.stages.size();
    const SectionFacts facts(facts_.kernel(), online);
    const std::vector<Pass> passes = facts.Passes(/*split=*/false, /*fuse_columns=*/false);
    const bool scans = !facts.Stages(Stage::Kind::kScan).empty();
    s_.rows = LoopingSweep(section_.inner_axes(), facts.LiveWords(passes));
    if (!along_rows() && scans) s_.rows.team = 1;
    const int64_t vectors = VectorsOf(section_.inner_axes());
    if (IsRagged() && s_.peel_site >= 0 && vectors < kRaggedVectors) {
      s_.rows.team = s_.threads = std::min(kRaggedTeam, s_.threads);
    }

    // How the row would lie in shared memory. It is spread over a cluster, where there are such,
    // until three blocks fit on a compute unit: then one can load while another computes.
    int column_bytes = 0;
    for (int32_t load : facts.RereadLoads(passes))
      column_bytes += ByteSize(online.body[load].dtype);
    const int64_t room = device_.shared_bytes - kMaxScratchBytes;
    const int threads =
        overrides_.threads == 0 && columns_ * column_bytes > room / 6 ? max_team() : s_.threads;
    const auto block_bytes = [&](int cluster) {
      return SharedElements(vectors, s_.lanes, threads, cluster).constant() * column_bytes;
    };
    int cluster = 1;
    while (!scans && cluster < device_.max_cluster && block_bytes(cluster) > room / 3) cluster *= 2;
    const bool whole_blocks = along_rows() && s_.rows.team == s_.threads;
    const int forced_cluster =
        whole_blocks && !scans ? std::min(overrides_.cluster, device_.max_cluster) : 0;
    cluster = Or(forced_cluster, cluster);
    const bool shares = overrides_.loop.value_or(Kind::kShared) == Kind::kShared && whole_blocks &&
                        column_bytes > 0 && block_bytes(cluster) <= room;

    const int64_t blocks =
        DivideUp(VectorsOf(section_.parallel_axes()), s_.threads / s_.rows.team) *
        (shares ? cluster : 1);
    const int64_t steps = vectors / (s_.rows.team * s_.rows.unroll);
    const bool few_blocks = blocks < 2 * device_.compute_units;
    if ((overrides_.loop ? overrides_.loop == Kind::kSplit : few_blocks) &&
        steps >= 4 * kMinChunkSteps) {
      s_.kind = Kind::kSplit;
      s_.resident = Or(overrides_.resident, s_.resident);
    } else if (shares) {
      s_.kind = Kind::kShared;
      s_.threads = threads;
      s_.rows.team = threads * cluster;
    } else {
      s_.kind = Kind::kStreamed;
      s_.rows.team *= Or(forced_cluster, 1);
    }
    // Few blocks fit beside a long row in shared memory, and they have too few loads in flight.
    s_.prefetch =
        overrides_.prefetch.value_or(s_.kind == Kind::kShared && block_bytes(cluster) > room / 3);
  }

  const SectionFacts& facts_;
  const Section& section_;
  absl::Span<const int64_t> symbols_;
  const DeviceProperties& device_;
  const Overrides& overrides_;
  Vectorizer vectorizer_;
  int64_t rows_, columns_;
  int cost_;
  SectionSchedule s_;
};

Schedule ScheduleWith(const Kernel& kernel, absl::Span<const int64_t> symbols,
                      absl::Span<const int32_t> alignments, DeviceProperties device,
                      const Overrides& overrides) {
  // Blocks and clusters come in powers of two.
  for (int* limit : {&device.max_threads, &device.max_cluster}) {
    *limit = static_cast<int>(std::bit_floor(static_cast<unsigned>(*limit)));
  }
  Schedule schedule{.subgroup_width = device.subgroup_width, .compute_units = device.compute_units};
  for (const Section& section : kernel.sections) {
    const SectionFacts facts(kernel, section);
    schedule.sections.push_back(
        SectionScheduler(facts, symbols, alignments, device, overrides).Run());
  }
  return schedule;
}

}  // namespace

Schedule ChooseSchedule(const Kernel& kernel, absl::Span<const int64_t> symbols,
                        absl::Span<const int32_t> alignments, const DeviceProperties& device) {
  return ScheduleWith(kernel, symbols, alignments, device, {});
}

std::vector<Schedule> CandidateSchedules(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                         absl::Span<const int32_t> alignments,
                                         const DeviceProperties& device) {
  std::vector<Schedule> candidates;
  const auto add = [&](const Overrides& overrides) {
    Schedule schedule = ScheduleWith(kernel, symbols, alignments, device, overrides);
    if (std::ranges::count(candidates, schedule) == 0) candidates.push_back(std::move(schedule));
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
  for (Kind loop : {Kind::kShared, Kind::kStreamed, Kind::kSplit}) add({.loop = loop});
  return candidates;
}

}  // namespace crossfuse::simt
