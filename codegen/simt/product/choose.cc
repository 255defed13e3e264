// Chooses a product's tiles: it lists the shapes that fit, and ranks them by an estimate of cycles.
#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "simt/product/operand.h"
#include "simt/product/tiling.h"
#include "simt/schedule/chooser.h"

namespace crossfuse::simt {
namespace {

using enum Direction;
using Route = Tiling::Route;

// What is loaded for each element, leaving out what many share, such as scales.
double ElementBytes(const Operand& operand) {
  const Section& section = operand.section;
  const uint64_t last = AxisBit(operand.VectorAxis(kAcross)) | AxisBit(operand.VectorAxis(kDown));
  double bytes = 0;
  for (int32_t id : Slice(section, operand.values)) {
    const Instr& instr = section.body[id];
    if (instr.kind == Instr::Kind::kLoad && (instr.index.axes() & last) == last)
      bytes += ByteSize(instr.dtype);
  }
  return bytes / operand.period();
}

// Products that share a launch share the device. Those that differ only in size then get the same
// blocks, and so stay one device kernel.
double ShareOfKernel(const Chooser& chooser) {
  const auto work = [&](const Section& section) {
    double products = 0;
    for (const Stage& stage : section.stages) {
      if (stage.is_dot())
        products += CountPositions(section, section.grid_axes() | stage.axes, chooser.symbols());
    }
    return products;
  };
  double all = 0;
  for (const Section& section : chooser.facts.kernel().sections) all += work(section);
  return std::max(work(chooser.section), 1.0) / std::max(all, 1.0);
}

class TileChooser {
 public:
  TileChooser(const Chooser& chooser, Product product, bool swap)
      : chooser_(chooser),
        machine_(chooser.machine),
        model_(chooser.machine.products),
        product_(std::move(product)),
        unit_(FirstUnit(product_, chooser.facts.kernel().numerics, machine_.device.matrix_units)),
        batch_(Size(product_.Count(product_.batch))),
        m_(Size(product_.Count(product_.m))),
        n_(Size(product_.Count(product_.n))),
        units_(machine_.device.compute_units * ShareOfKernel(chooser)) {
    base_.swap = swap;
    const auto last = [](const Axes& axes) { return axes.empty() ? -1 : axes.back(); };
    static_cast<Layout&>(base_) = Vectorize(product_.epilogue, last(product_.m), last(product_.n));
    bool wide = base_.wide_indices;
    for (const Operand& operand : product_.operands) {
      const int down = operand.period() > 1 ? -1 : operand.VectorAxis(kDown);
      int across = operand.VectorAxis(kAcross);
      if (down >= 0 && across >= 0 && operand.section.extents[across].max() < kShortestVector &&
          operand.section.extents[down].max() >= kShortestVector && operand.IsDenseAlong({down})) {
        across = -1;
      }
      Layout layout = Vectorize(operand.section, down, across);
      // A copy moves one access, so a narrower vector is better than one in several pieces.
      if (operand.IsLoad() && operand.LoadWidth(layout) * ByteSize(operand.dtype()) >= 4) {
        layout.LimitLanes(operand.LoadWidth(layout));
      }
      wide |= layout.wide_indices;
      base_.operand_down.push_back(down >= 0 && layout.axis == down);
      layouts_.push_back(std::move(layout));
      longest_ = std::max(longest_, Size(operand.depth()));
    }
    base_.wide_indices = wide;
    const SectionFacts epilogue(chooser.facts.kernel(), product_.epilogue);
    // What is read for each element, such as a residual, should not wait for one load at a time.
    if (std::ranges::any_of(epilogue.accesses(), [&](const MemoryAccess& access) {
          return access.buffer >= 0 && !access.is_store() && access.axes == epilogue.all_axes();
        })) {
      base_.unroll = machine_.loop_unroll;
    }
  }

  // From the fastest. Where a weight can stay in registers, it does.
  std::vector<Tiles> Rank() const {
    std::multimap<double, Tiles> all;
    const int most_m = PowerOfTwo(m_, 16, model_.max_tile);
    const int least_n = unit_ != nullptr ? unit_->n : 8;
    const int most_n = PowerOfTwo(n_, least_n, model_.max_tile);
    for (int m = 16; m <= most_m && SuitsDirect(); m *= 2) Offer(m, most_n, /*direct=*/true, all);
    const bool is_direct = !all.empty();
    for (int m = 16; m <= most_m && !is_direct; m *= 2) {
      for (int n = least_n; n <= std::min(most_n, m); n *= 2) Offer(m, n, /*direct=*/false, all);
    }
    std::vector<Tiles> ranked;
    for (auto& [cycles, s] : all) ranked.push_back(std::move(s));
    return ranked;
  }

 private:
  // Adds a tile of that size, if one fits, with its best split.
  void Offer(int m, int n, bool direct, std::multimap<double, Tiles>& all) const {
    std::optional<std::pair<Tiles, Tiling>> shape = Shape(m, n, direct);
    if (!shape) return;
    auto& [s, tiling] = *shape;
    std::pair<double, Tiles> best = {Cycles(s, tiling), s};
    const int64_t most = std::min<int64_t>(model_.max_split, longest_ / s.depth / kMinChunkSteps);
    for (s.split = 2; s.split <= most; s.split *= 2) {
      s.cluster = s.split <= machine_.max_cluster;
      if (const double cycles = Cycles(s, tiling); cycles < best.first) best = {cycles, s};
    }
    all.insert(std::move(best));
  }

  // A symbolic size counts as the next power of two, which keeps the variants few.
  int64_t Size(const Expr& count) const {
    const int64_t size = std::max<int64_t>(Evaluate(count, chooser_.symbols()), 1);
    return count.is_constant() ? size : static_cast<int64_t>(std::bit_ceil<uint64_t>(size));
  }

  // Along whichever of the two axes is dense. Either may be -1.
  Layout Vectorize(const Section& section, int first, int second) const {
    const SectionFacts facts(chooser_.facts.kernel(), section);
    const Overrides plain = {.windows = false, .general = chooser_.overrides.general};
    const Chooser own(facts, chooser_.symbols(), chooser_.alignments(), machine_, plain);
    const int axis = own.BestAxis(AxisBit(first) | AxisBit(second));
    if (axis >= 0 && own.Count(facts.all_axes()) > 0) return own.Vectorize(axis);
    return {.wide_indices = own.IsWide(MagnitudeBound(section, chooser_.symbols())),
            .axis = axis >= 0 ? axis : section.rank() - 1,
            .widths = std::vector(facts.accesses().size(), 1)};
  }

  // A weight that must be unpacked, and that few rows share, need not pass through shared memory.
  bool SuitsDirect() const {
    for (int i = 0; i < layouts_.size(); ++i) {
      const Operand& operand = product_.operands[i];
      if (!operand.is_b && (operand.IsLoad() || layouts_[i].lanes == 1)) return false;
    }
    return n_ <= model_.max_direct_lines;
  }

  // Halves the longer side of a warp's part for as long as it can. Other warps share the terms.
  void PlaceWarps(Tiles& s) const {
    const bool large = s.m * s.n >= model_.large_tile || (s.direct && s.m > 16);
    const int lanes = WarpLanes(unit_);
    s.threads =
        std::min(std::max(4 * lanes, large ? 2 * kMinThreads : kMinThreads), machine_.max_threads);
    // Each warp that has a direct operand's lines to itself should reuse the other operand.
    const int least_m = (unit_ != nullptr ? unit_->m : 16)
                        << (s.direct && product_.dots.size() == 1);
    for (int left = s.threads / lanes; left > 1; left /= 2) {
      const int m = s.m / s.warps_m, n = s.n / s.warps_n;
      if (m > least_m && (m >= n || s.direct)) {
        s.warps_m *= 2;
      } else if (n > 16 && !s.direct) {
        s.warps_n *= 2;
      }
    }
  }

  void SetLayouts(Tiles& s) const {
    const bool down = !product_.m.empty() && s.axis == product_.m.back();
    s.LimitLanes(down ? s.m : s.n);
    for (int i = 0; i < layouts_.size(); ++i) {
      const Operand& operand = product_.operands[i];
      Layout layout = layouts_[i];
      const int lines = operand.is_b ? s.n : s.m;
      layout.LimitLanes(s.operand_down[i] != 0 ? lines : std::max(s.depth / operand.period(), 1));
      s.operand_lanes.push_back(layout.lanes);
      s.operand_widths.insert(s.operand_widths.end(), layout.widths.begin(), layout.widths.end());
    }
  }

  // The deepest steps, and then the most stages, that leave room for two blocks on a unit. Failing
  // that, the shallowest that fit at all.
  std::optional<std::pair<Tiles, Tiling>> Shape(int m, int n, bool direct) const {
    std::optional<std::pair<Tiles, Tiling>> fallback;
    const DeviceProperties& device = machine_.device;
    for (int depth = direct ? 1024 : 256; depth >= 4; depth /= 2) {
      Tiles s = base_;
      s.m = m, s.n = n, s.depth = depth, s.direct = direct;
      PlaceWarps(s);
      SetLayouts(s);
      for (const int stages : {4, 3}) {
        s.stages = device.async_copies ? chooser_.overrides.stages.value_or(stages) : 2;
        std::optional<Tiling> tiling = Tiling::Make(s, product_, chooser_.facts.kernel().numerics,
                                                    device.matrix_units, device.async_copies);
        if (!tiling) return fallback;
        if (tiling->shared_bytes > device.shared_bytes ||
            SumWords(s, *tiling) > model_.max_sum_words)
          continue;
        fallback = {s, *std::move(tiling)};
        if (IsComfortable(s, fallback->second)) return fallback;
      }
    }
    return fallback;
  }

  // A thread's registers for sums. FMAs need as many again for their operands.
  static int SumWords(const Tiles& s, const Tiling& tiling) {
    int words = 0;
    for (const BlockProduct& block : tiling.products) {
      const int each = ByteSize(block.sum_type()) / 4 * (block.unit().instruction.empty() ? 2 : 1);
      words += CountElements(block.sums()) * each;
    }
    return s.direct ? 2 * words : words;
  }

  static int BlocksByRegisters(const Tiles& s, const Tiling& tiling) {
    constexpr int kOtherWords = 64;
    const bool fma = tiling.products[0].unit().instruction.empty();
    return kUnitRegisters / s.threads / (SumWords(s, tiling) + (fma ? 0 : kOtherWords));
  }

  bool IsComfortable(const Tiles& s, const Tiling& tiling) const {
    int64_t loop_bytes = 0;
    int words = 0, accesses = 0, multiplies = 0;
    for (int i = 0; i < tiling.feeds.size(); ++i) {
      const Tiling::Feed& feed = tiling.feeds[i];
      const Operand& operand = product_.operands[i];
      const int vectors = CountElements(feed.loads) / feed.layout.lanes / operand.period();
      if (!s.direct && s.depth * ByteSize(feed.dtype) > model_.max_step_bytes) return false;
      loop_bytes += int64_t{feed.slots} * feed.tile_bytes();
      accesses += vectors;
      if (feed.route == Route::kCopied) continue;
      for (int32_t id : Slice(operand.section, operand.values)) {
        const Instr& instr = operand.section.body[id];
        if (instr.kind != Instr::Kind::kLoad || !(instr.index.axes() & AxisBit(feed.layout.axis)))
          continue;
        words += vectors * std::max(feed.layout.lanes * ByteSize(instr.dtype) / 4, 1);
      }
    }
    for (const BlockProduct& block : tiling.products) {
      int each = CountElements(block.sums()) * (s.depth / tiling.warps_k);
      // Compilers read a step's operands early, and those of f64 then crowd out the staged ones.
      if (ByteSize(block.sum_type()) == 8 && words > 0) each *= 4;
      multiplies += block.unit().instruction.empty()
                        ? each
                        : each / (CountElements(block.unit().sums) * block.unit().k);
    }
    const bool alone =
        BlocksByRegisters(s, tiling) < 2 || 2 * tiling.sum_bytes > machine_.device.shared_bytes;
    const int64_t room = machine_.device.shared_bytes / (alone ? 1 : 2) - model_.reserved_bytes;
    return s.depth < 2 * longest_ && loop_bytes <= room && words <= model_.max_fetched_words &&
           accesses <= model_.max_step_accesses && multiplies <= model_.max_step_multiplies;
  }

  // A step takes the longest of its arithmetic, its traffic and the latency that is left exposed.
  double Cycles(const Tiles& s, const Tiling& tiling) const {
    const double units = units_ * (s.cluster && s.split > 2 ? model_.cluster_share : 1);
    const double tiles = 1.0 * batch_ * DivideUp(m_, s.m) * DivideUp(n_, s.n);
    const double waves = std::ceil(tiles * s.split / units);
    const int most = std::min<int64_t>(machine_.device.shared_bytes / tiling.shared_bytes,
                                       BlocksByRegisters(s, tiling));
    const double resident = std::clamp<double>(most, 1, waves);

    double cycles = 0, memory_bytes = 0;
    for (const std::vector<int>& loop : product_.Loops()) {
      const int64_t depth = Size(product_.operands[product_.dots[loop[0]].a].depth());
      double multiply = 0, issue = 0, shared = 0, loaded = 0, ahead = s.stages - 1;
      for (int dot : loop) {
        const BlockProduct& block = tiling.products[dot];
        const int bytes = ByteSize(block.unit().a_type);
        const double products = 1.0 * s.m * s.n * s.depth;
        if (block.unit().instruction.empty()) {
          issue += products * bytes / 4;
        } else {
          multiply += products * bytes / model_.unit_bytes_per_cycle;
        }
        shared += 1.0 * s.depth * bytes * ((s.direct ? 0 : s.m * s.warps_n) + s.n * s.warps_m);
      }
      for (int i : OperandsOf(product_, loop)) {
        const Tiling::Feed& feed = tiling.feeds[i];
        const Operand& operand = product_.operands[i];
        const double elements = 1.0 * feed.size.row * s.depth;
        const double bytes = ElementBytes(operand);
        const double run = Along(feed.dense, feed.size), run_bytes = run * bytes;
        const double part_line = std::max<double>(run_bytes, kSectorBytes) * model_.part_line_cost;
        loaded += elements / run * (run_bytes >= kLineBytes || bytes == 0 ? run_bytes : part_line);
        memory_bytes += bytes * batch_ * (operand.is_b ? n_ : m_) * depth;
        issue += elements * model_.access_cost / (feed.layout.lanes * operand.period());
        if (feed.route != Route::kDirect) shared += feed.tile_bytes();
        if (feed.route == Route::kCopied) continue;
        ahead = 1;
        for (int32_t id : Slice(operand.section, {operand.values[0]})) {
          issue += elements * BaseCost(operand.section.body[id]) / 2;
        }
      }
      // FMAs issue their own loads of shared memory, which the broadcasts hide from the banks.
      if (multiply == 0) issue += shared;
      const double step =
          std::max({multiply + issue / model_.lanes_per_cycle, shared / kLineBytes,
                    loaded / model_.load_bytes_per_cycle, model_.latency / ahead / resident});
      cycles +=
          (step + model_.barrier_cycles / resident) * DivideUp(depth, int64_t{s.depth} * s.split);
    }
    const double sum_cycles = tiling.sum_bytes / model_.load_bytes_per_cycle;
    // The memory is shared by all units. Of the tilings that it bounds, the lighter still wins.
    const double bound = memory_bytes / model_.memory_bytes_per_cycle / units_;
    cycles = std::max(waves * cycles, (3 * bound + waves * cycles) / 4);
    cycles += waves * (sum_cycles + 2 * model_.latency / resident);
    if (s.cluster) return cycles + model_.latency;
    if (s.split == 1) return cycles;
    const double partial_bytes = 2 * tiles * s.split * tiling.sum_bytes / tiling.warps_k;
    return cycles + model_.launch_cycles + partial_bytes / model_.memory_bytes_per_cycle / units_;
  }

  const Chooser& chooser_;
  const MachineModel& machine_;
  const MachineModel::Products& model_;
  const Product product_;
  const MatrixUnit* const unit_;
  const int64_t batch_, m_, n_;
  const double units_;
  int64_t longest_ = 1;  // Of the dots' depths.
  Tiles base_;
  std::vector<Layout> layouts_;  // By operand, with vectors as long as they can be.
};

}  // namespace

// The side with more lines is a, since a matrix unit takes more of those.
std::optional<Tiles> Tiles::Choose(const Chooser& chooser) {
  std::optional<Product> product = Product::Read(chooser.section, /*swap=*/false);
  if (!product) return std::nullopt;
  const bool swap = Evaluate(product->Count(product->m), chooser.symbols()) <
                    Evaluate(product->Count(product->n), chooser.symbols());
  if (swap) product = Product::Read(chooser.section, swap);
  if (!product) return std::nullopt;
  const std::vector<Tiles> ranked = TileChooser(chooser, *std::move(product), swap).Rank();
  if (ranked.empty()) return std::nullopt;
  return ranked[chooser.overrides.tiling < ranked.size() ? chooser.overrides.tiling : 0];
}

}  // namespace crossfuse::simt
