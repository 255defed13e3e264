// Lists the ways to run a product, which are two forms, two ways round and some register tiles, and
// estimates the cycles of each. The three usual winners, for a linear layer, are:
//
//   a few rows     the dot form, with the weight as a: it is read once, as it is stored
//   more rows      the outer form, with the weight as a: only the activations are packed
//   very many      the outer form, with the weight as b, which is then the smaller operand
#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"
#include "schedule/contraction/schedule.h"
#include "schedule/schedule.h"

namespace crossfuse::cpu {
namespace {

int RoundUp(double count, int unit) { return static_cast<int>(std::ceil(count / unit)) * unit; }

class Chooser {
 public:
  Chooser(const MachineModel& machine, const Kernel& kernel, const Section& section,
          absl::Span<const int64_t> symbols, const ContractionSchedule& form)
      : machine_(machine),
        symbols_(symbols),
        c_(machine.target, kernel, section, form),
        form_(form),
        batch_(Size(c_.roles.batch)),
        m_(Size(c_.roles.m)),
        n_(Size(c_.roles.n)) {
    for (const DotRoles& dot : c_.roles.dots) k_ = std::max(k_, Size(dot.k));
  }

  void List(std::multimap<double, ContractionSchedule>& scored) const {
    // A weight was packed to be b.
    if (c_.roles.dots[0].a.panels && !c_.roles.dots[0].b.panels) return;
    if (form_.fold > 1 && (!c_.CanFold() || n_ > 4 * c_.lanes)) return;
    for (ContractionSchedule s : c_.dot_form ? DotTiles() : OuterTiles()) {
      s.dot_form = c_.dot_form;
      s.swap = form_.swap;
      s.fold = form_.fold;
      if (m_ <= 4 * s.rows && !s.across)
        s.rows = static_cast<int>(std::ceil(m_ / std::ceil(m_ / s.rows)));
      ChooseBlocks(s);
      // Where k is much the longest, parts also spare the threads from packing the same b.
      const double tiles = batch_ * std::ceil(m_ / 4 / s.rows) * std::ceil(n_ / s.columns);
      // They also leave the lines of a streamed b whole.
      const double longer = StreamsB() || s.across ? kFewTasks / 4 : kFewTasks;
      const bool few = tiles < kFewTasks || (batch_ < kFewTasks && k_ >= longer * std::max(m_, n_));
      s.split = few && k_ >= 2 * kPartDepth && m_ * n_ * k_ >= kSplitProducts;
      s.fused = c_.can_fuse && !s.split && (!c_.scatters || HasLargeSums());
      s.disjoint = s.fused && c_.scatters && AreMatricesDisjoint();
      scored.emplace(Cycles(s), s);
      if (!s.fused || !c_.reduces) continue;
      s.fused = false;
      scored.emplace(Cycles(s), s);
    }
  }

 private:
  // So that few variants serve all sizes, a run-time size counts as a power of two. Three
  // registers are a class too, since a last tile of one register would wait for its own results.
  double Size(const Axes& axes) const {
    const Expr count = c_.roles.Count(axes);
    const uint64_t size = std::max<int64_t>(Evaluate(count, symbols_), 1);
    if (count.is_constant()) return static_cast<double>(size);
    const uint64_t three = uint64_t{3} * c_.lanes;
    return static_cast<double>(size <= three ? std::min(std::bit_ceil(size), three)
                                             : std::bit_ceil(size));
  }

  // Whether they dwarf the operands, so that not storing them is worth the loss of threads.
  bool HasLargeSums() const {
    constexpr double kMostStoredSums = 1 << 22, kLongerThanDeep = 4;
    return batch_ * m_ * n_ > kMostStoredSums && std::min(m_, n_) >= kLongerThanDeep * k_;
  }

  bool AreMatricesDisjoint() const {
    const uint64_t free = CollisionFreeAxes(c_.roles.section->stores[0], symbols_);
    return std::ranges::all_of(c_.roles.batch, [&](int axis) { return free & AxisBit(axis); });
  }

  std::vector<ContractionSchedule> OuterTiles() const {
    std::vector<ContractionSchedule> tiles;
    for (int vectors = 4; vectors >= 1; --vectors) {
      const int rows = std::min(machine_.accumulators / vectors, kMostTileRows);
      const int registers = (rows + 1) * vectors + 1 + c_.multiplies[0].temporaries;
      if (rows >= 4 && registers <= machine_.target.registers() &&
          c_.FitsPanels(vectors * c_.vector_columns) &&
          (vectors == 1 || (vectors - 1) * c_.vector_columns < n_)) {
        tiles.push_back({.rows = rows, .columns = vectors * c_.vector_columns});
      }
    }
    return tiles;
  }

  double DeepestDot(int columns) const {
    const int64_t fitting = machine_.dot_panel_bytes / ByteSize(c_.multiplies[0].b) / columns;
    return std::min<double>(std::bit_floor<uint64_t>(fitting), kLongestDot);
  }

  std::vector<ContractionSchedule> DotTiles() const {
    const Operand& a = c_.roles.dots[0].a;
    const int most = machine_.accumulators / 3;
    const int columns = static_cast<int>(std::ceil(n_ / std::ceil(n_ / most)));
    // Each row has its own copy of the code that computes a, and a register for the result.
    int rows =
        std::min(machine_.accumulators / columns, machine_.accumulators / (a.work > 2 ? 6 : 3));
    if (m_ * k_ > static_cast<double>(machine_.target.l1_bytes)) {
      const bool light = columns == 1 && a.work <= 2 && k_ <= DeepestDot(1);
      rows = std::min(rows, light ? machine_.most_light_dot_streams : machine_.most_dot_streams);
    }
    std::vector<ContractionSchedule> tiles = {{.rows = rows, .columns = columns}};
    if (c_.CanRunAcross() && a.along_some_lines && !a.panels && m_ >= c_.lanes) {
      tiles.push_back(
          {.across = true, .rows = VectorsAcross(columns) * c_.lanes, .columns = columns});
    }
    return tiles;
  }

  int VectorsAcross(int columns) const {
    // A vector of a that takes work may also keep a scale and an offset in registers.
    const bool computed = c_.roles.dots[0].a.work > 2;
    const int fitting = machine_.accumulators / (columns + (computed ? 2 : 0));
    const double most =
        std::bit_floor<unsigned>(std::clamp(fitting, 1, kMostVectorsAcross / (computed ? 2 : 1)));
    // A few tiles share the rows evenly.
    const double all = std::floor(m_ / c_.lanes);
    return static_cast<int>(all < 4 * most ? all / std::ceil(all / most) : most);
  }

  // Whether the operand is too large for the cache, and each step along k is another run of it.
  bool LiesAcross(const Operand& operand, double lines) const {
    return operand.along_lines && !operand.along_k && !operand.panels &&
           lines * k_ * ByteSize(operand.load->dtype) > machine_.packed_block_bytes;
  }

  bool StreamsB() const {
    return form_.fold == 1 && !c_.dot_form && LiesAcross(c_.roles.dots[0].b, n_) &&
           m_ <= kMostStreamingRows;
  }

  void ChooseBlocks(ContractionSchedule& s) const {
    const DotRoles& dot = c_.roles.dots[0];
    const int bytes = ByteSize(c_.multiplies[0].b), group = c_.multiplies[0].group;
    double depth = 0, block_bytes = static_cast<double>(machine_.packed_block_bytes);
    if (c_.dot_form) {
      depth = DeepestDot(s.columns);
    } else if (StreamsB()) {
      // Memory bounds it, so a few lines of b are read at a time, each in one long run. More rows
      // need more lines, so that their sums are not loaded and stored too often.
      s.pack_b = c_.CanReadB(0) && m_ > machine_.most_rows_in_place;
      s.pack_a = s.pack_b && c_.CanReadA(0) && dot.a.strides && !dot.a.along_k &&
                 dot.a.strides->step.divisor() * bytes % (kAliasingBytes / 4) == 0;
      const double lines = std::clamp<double>(std::bit_ceil(static_cast<uint64_t>(m_)),
                                              kFewestStreams, kMostStreams);
      depth = group * (m_ > machine_.most_rows_in_place ? 4 * lines : lines);
      block_bytes /= 2;
    } else {
      // A narrow block can be deeper, which makes for longer runs through a. If those runs go the
      // other way, a wide block has a packed less often.
      const double width = std::min<double>(n_, kNarrowBlock) * (LiesAcross(dot.a, m_) ? 3 : 1);
      depth =
          std::min<double>(block_bytes / bytes / RoundUp(width, s.columns), kDeepestBlock * group);
      if (dot.a.nested && dot.a.along_lines) depth = std::min(depth, machine_.deepest_windows);
      // Windows use each cache line for several steps, and their copy would be far larger.
      s.pack_a = c_.CanReadA(0) && (dot.a.strides || dot.k.size() == 1) &&
                 (LiesAcross(dot.a, m_) || (dot.a.strides && !dot.a.along_k && Aliases(dot.a, m_)));
      if (c_.CanReadA(0) && dot.a.IsPagesApart() && s.rows > machine_.crowded_rows) {
        s.pack_a = n_ > s.columns;
        if (!s.pack_a) s.rows = machine_.crowded_rows;
      }
      s.pack_b = c_.CanReadB(0) && !dot.b.panels && m_ > s.rows &&
                 k_ * n_ * bytes > machine_.dot_panel_bytes &&
                 (m_ > kNarrowBlock || k_ * n_ * bytes > block_bytes || Aliases(dot.b, n_));
      s.spread = c_.CanReadA(0) && dot.a.strides && dot.a.along_k && n_ <= kMostSpreadColumns &&
                 m_ * k_ * bytes > static_cast<double>(machine_.resident_bytes);
      // Its streams should not break off, and the runtime keeps its sums short.
      if (s.spread)
        depth = std::min<double>(block_bytes / bytes / RoundUp(n_, s.columns), kLongestDot);
    }
    const bool fixed = std::ranges::all_of(
        c_.roles.dots, [&](const DotRoles& each) { return c_.roles.Count(each.k).is_constant(); });
    // Blocks of about equal depth. The runtime does the same for a run-time k.
    if (fixed) depth = k_ / std::ceil(k_ / depth);
    s.depth = RoundUp(depth, depth > kMostStreams ? 64 : kFewestStreams);
    const double panels = std::round(block_bytes / bytes / s.depth / s.columns);
    s.width =
        static_cast<int>(std::clamp<double>(panels, 1, 1.0 * kWidestBlock / s.columns)) * s.columns;
  }

  // Whether the steps of an operand that is read in place would crowd into a few sets of the cache.
  bool Aliases(const Operand& operand, double lines) const {
    const int bytes = ByteSize(operand.load->dtype);
    return lines * k_ * bytes > machine_.dot_panel_bytes &&
           operand.strides->step.divisor() * bytes % kAliasingBytes == 0;
  }

  // For each element, where the copy is contiguous along k or else along the lines.
  double PackCycles(const Operand& operand, const Axes& lines, const Axes& k, bool along_k) const {
    const bool straight = !operand.load || (along_k ? operand.along_k : operand.along_lines);
    const double move = straight                                 ? kCopyCycles
                        : operand.along_k || operand.along_lines ? kTransposeCycles
                                                                 : kGatherCycles * c_.lanes;
    const double cycles = (move + kOpCycles * operand.work) / c_.lanes;
    if (!operand.load || operand.strides) return cycles;
    // Where the axes of a role do not merge, the copy goes in boxes as small as the last of them.
    const auto runs = [&](const Axes& axes) {
      return axes.size() > 1 ? kRunCycles / Size({axes.back()}) : 0;
    };
    return cycles + (operand.along_k ? runs(k) : runs(lines)) +
           (straight ? 0 : runs(lines) + runs(k));
  }

  // One step along k of a register tile, which waits for its multiplications, its loads or its
  // own last results.
  double StepCycles(double rows, double vectors) const {
    if (vectors == 0) return 0;
    // A full tile of the outer form hides its loads, but for the way of b from the second level.
    if (!c_.dot_form && form_.fold == 1 && vectors > 1 && rows * vectors >= machine_.full_tile) {
      return rows * vectors * kOpCycles + kStepCycles + vectors * machine_.panel_cycles;
    }
    return std::max(
               {rows * vectors * kOpCycles, (rows + vectors) * kLoadCycles, kMultiplyLatency}) +
           kStepCycles;
  }

  double DotCycles(const ContractionSchedule& s, int i) const {
    const DotRoles& dot = c_.roles.dots[i];
    const double k = Size(dot.k), blocks = std::ceil(k / s.depth);
    const double steps = std::ceil(k / c_.multiplies[i].group), tiles = std::ceil(m_ / s.rows);
    double cycles = 0;
    if (s.across) {
      const auto tile = [&](double vectors) {
        return StepCycles(vectors, s.columns) + vectors * kOpCycles * dot.a.work / 2;
      };
      // The rows that are left over go one vector at a time.
      const double step = std::floor(m_ / s.rows) * tile(1.0 * s.rows / c_.lanes) +
                          std::ceil(std::fmod(m_, s.rows) / c_.lanes) * tile(1);
      const double panels = std::ceil(n_ / s.columns);
      // Each panel clears its sums, and then adds to them.
      const double sums = kCopyCycles * (1 + blocks) * s.columns * m_ / c_.lanes;
      cycles = panels * (k * step * kDotFormPenalty + sums) + (panels - 1) * kPieceCycles;
      // As the outer form waits for a b that it reads in place.
      if (dot.a.load) cycles += MemoryCycles(m_ * k * ByteSize(dot.a.load->dtype)) / 2;
    } else if (c_.dot_form) {
      const double line = Size(dot.k.empty() ? Axes() : Axes{dot.k.back()});
      const double vectors = k / line * std::ceil(line / c_.multiplies[i].group / c_.lanes);
      const double loads = dot.a.along_k || !dot.a.load ? 0 : kGatherCycles * c_.lanes;
      const double step = StepCycles(s.rows, s.columns) * kDotFormPenalty +
                          s.rows * (loads + kOpCycles * dot.a.work);
      cycles = tiles * std::ceil(n_ / s.columns) *
               (vectors * step + blocks * s.rows * s.columns * kFoldCost * kOpCycles);
      if (n_ > s.columns) cycles += blocks * m_ / kDotStripRows * n_ / s.columns * kPieceCycles;
      // Memory is idle during the later panels, where the outer form would go on streaming a.
      if (n_ > s.columns && dot.a.along_k && c_.CanReadA(i)) {
        cycles += MemoryCycles(m_ * k * ByteSize(dot.a.load->dtype)) / 2;
      }
    } else {
      const double vectors = std::ceil(n_ / c_.vector_columns),
                   full = 1.0 * s.columns / c_.vector_columns;
      const double step = std::floor(vectors / full) * StepCycles(s.rows, full) +
                          StepCycles(s.rows, std::fmod(vectors, full));
      cycles = tiles * (steps * step + blocks * (1 + s.fold) * s.rows * vectors);
      if (!s.pack_a && c_.CanReadA(i) && dot.a.IsPagesApart() && s.rows >= machine_.crowded_rows) {
        cycles *= kCrowdingPenalty;
      }
      if (s.pack_a || !c_.CanReadA(i)) {
        // Part of its wait for memory is hidden only if it runs along k. Otherwise its runs are
        // short.
        const double bytes = dot.a.load ? m_ * k * ByteSize(dot.a.load->dtype) : 0;
        const double waits =
            !LiesAcross(dot.a, m_) ? 0.5 : s.fold + (bytes > machine_.stream_bytes);
        const bool along_k = !dot.a.along_lines || c_.multiplies[i].group > 1;
        cycles +=
            std::ceil(n_ / s.width) *
            (m_ * k * PackCycles(dot.a, c_.roles.m, dot.k, along_k) + waits * MemoryCycles(bytes));
      }
    }
    // Packing waits for memory, unless a chunk of rows was there to prefetch the block.
    const double bytes = n_ * k * ByteSize(c_.multiplies[i].b);
    const double packing =
        n_ * k *
            (s.fold > 1 ? kGatherCycles / 2 : PackCycles(dot.b, c_.roles.n, dot.k, c_.dot_form)) +
        MemoryCycles(bytes) * (!c_.dot_form && dot.b.IsPrefetched() && m_ >= kChunkRows ? 0.25 : 1);
    cycles += s.pack_b || !c_.CanReadB(i) ? packing : MemoryCycles(bytes) / (dot.b.panels ? 8 : 2);
    // Each chunk of whole rows goes through all of b.
    if (s.fused && c_.reduces) {
      cycles += std::floor(m_ / kChunkRows) *
                (bytes > kMostKeptBytes ? packing : MemoryCycles(bytes) / 4);
    }
    return cycles;
  }

  double MemoryCycles(double bytes) const {
    const double level = bytes <= machine_.resident_bytes ? 0
                         : bytes <= machine_.stream_bytes ? 1
                                                          : 3;
    return level * bytes * kCyclesPerByte;
  }

  // For one vector. The sums may lie the other way round than what is stored, or than the rows.
  double EpilogueCycles() const {
    const Section& section = *c_.roles.section;
    if (c_.roles.m.empty() || c_.roles.n.empty()) return kCopyCycles;
    const int across = (c_.dot_form ? c_.roles.n : c_.roles.m).back();
    const bool transposes = std::ranges::any_of(section.stores, [&](const Store& store) {
      return store.scope == Store::Scope::kElement && StrideOf(store.index, across) == Expr(1);
    });
    // Rows that are too long to be transposed are gathered, in each of their sweeps.
    const bool gathers =
        c_.reduces && Evaluate(section.columns(), symbols_) > machine_.longest_packed_row;
    return !transposes ? kCopyCycles : gathers ? 2 * kGatherCycles * c_.lanes : kTransposeCycles;
  }

  double Cycles(const ContractionSchedule& s) const {
    // A transposed tile is also written in shorter runs.
    const double epilogue = EpilogueCycles(), waits = epilogue > kCopyCycles ? 1.5 : 0.5;
    const double memory = MemoryCycles(batch_ * m_ * n_ * sizeof(float)) / batch_;
    double cycles = c_.IsDirect(s) ? 0 : m_ * n_ * epilogue / c_.lanes + waits * memory;
    for (int i = 0; i < std::ssize(c_.roles.dots); ++i) cycles += DotCycles(s, i);
    cycles *= batch_;
    if (!s.fused) return cycles + 2 * MemoryCycles(batch_ * m_ * n_ * sizeof(float));
    // Whole rows may be too few for the threads.
    const double tasks = c_.reduces ? batch_ * std::ceil(m_ / s.rows) : kSplitTiles;
    return cycles * c_.lanes < kThreadedWork ? cycles : cycles * std::max(kSplitTiles / tasks, 1.0);
  }

  const MachineModel& machine_;
  absl::Span<const int64_t> symbols_;
  const Contraction c_;
  const ContractionSchedule form_;
  const double batch_, m_, n_;
  double k_ = 1;  // The longest.
};

}  // namespace

std::vector<ContractionSchedule> RankContractions(const MachineModel& machine, const Kernel& kernel,
                                                  const Section& section,
                                                  absl::Span<const int64_t> symbols,
                                                  bool alternatives) {
  std::multimap<double, ContractionSchedule> scored;
  for (ContractionSchedule form :
       {ContractionSchedule{}, {.dot_form = true}, {.fold = 2}, {.fold = 4}}) {
    for (bool swap : {false, true}) {
      form.swap = swap;
      Chooser(machine, kernel, section, symbols, form).List(scored);
    }
  }
  std::vector<ContractionSchedule> ranked;
  for (const auto& [cycles, schedule] : scored) {
    if (std::ssize(ranked) == (alternatives ? kMostCandidates : 1)) break;
    if (cycles <= kWorthTiming * scored.begin()->first) ranked.push_back(schedule);
  }
  return ranked;
}

}  // namespace crossfuse::cpu
