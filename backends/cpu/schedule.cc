#include "schedule.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>

#include "plan.h"

namespace crossfuse::cpu {
namespace {

// A section that moves more than this does not stay in the last-level cache.
constexpr double kStreamBytes = 12 << 20;
// Loads and stores, as in an optimizer's step.
constexpr double kManyStreams = 7;
// Below this, all of a section's data stays in a core's own cache whatever the order.
constexpr double kStageBytes = 256 << 10;
// Rows up to this long have their saved values in a core's own cache.
constexpr int64_t kLongestKeptRow = 64 << 10;
constexpr int64_t kLongestStagedRow = 16 << 10;
// With fewer tasks than this, long rows are split. It must not depend on the thread count.
constexpr int64_t kFewTasks = 16;
constexpr int64_t kSplitElements = 1 << 16;

// A load or a store, at the sizes of one launch.
struct Traffic {
  const Instr* load = nullptr;
  int element_bytes = 0;
  DType dtype = DType::kF32;
  double elements = 1;  // Distinct ones.
  // The typical distance between neighbours along each axis; 0 if they are the same element.
  std::vector<double> strides;
};

class Chooser {
 public:
  Chooser(const Target& target, const Kernel& kernel, const Section& section,
          absl::Span<const int64_t> symbols)
      : target_(target),
        kernel_(kernel),
        section_(section),
        symbols_(symbols),
        dependence_(AnalyzeDependence(section)) {
    for (const Expr& extent : section.extents) extents_.push_back(Evaluate(extent, symbols));
    for (const Instr& instr : section.body) {
      if (instr.kind == Instr::Kind::kLoad) AddTraffic(instr.index, instr.dtype, &instr);
    }
    for (const Store& store : section.stores) {
      AddTraffic(store.index, kernel.buffers[store.buffer].dtype, nullptr);
    }
  }

  Schedule Choose() && {
    schedule_.order.resize(section_.rank());
    std::iota(schedule_.order.begin(), schedule_.order.end(), 0);
    schedule_.stream = bytes_ >= kStreamBytes;
    if (section_.parallel == section_.rank()) {
      ChooseMap();
    } else {
      ChooseReduction();
    }
    ChooseLanes();
    schedule_.peel = Peels();
    return std::move(schedule_);
  }

 private:
  static constexpr double kScattered = 1e18;

  void AddTraffic(const Expr& index, DType dtype, const Instr* load) {
    Traffic traffic{load, ByteSize(dtype), dtype};
    const uint64_t axes = AxesOf(index, dependence_);
    uint64_t indirect = 0;
    Walk(index, [&](const Expr& e) {
      if (e.kind() == Expr::Kind::kVar && e.var().kind == VarKind::kValue) {
        indirect |= dependence_[e.var().index].axes;
      }
    });
    for (int axis = 0; axis < section_.rank(); ++axis) {
      double stride = 0;
      if (axes >> axis & 1) {
        traffic.elements *= static_cast<double>(extents_[axis]);
        stride = indirect >> axis & 1 ? kScattered : TypicalStride(index, axis);
      }
      traffic.strides.push_back(stride);
    }
    bytes_ += traffic.elements * traffic.element_bytes;
    traffic_.push_back(std::move(traffic));
  }

  // Sampling serves indices with divisions as well as linear ones.
  double TypicalStride(const Expr& index, int axis) const {
    const auto at = [&](int64_t position) {
      return static_cast<double>(Evaluate(index, [&](Var var) -> int64_t {
        if (var.kind == VarKind::kSymbol) return symbols_[var.index];
        return var == Var{VarKind::kAxis, axis} ? position : 0;
      }));
    };
    return std::max(1.0, std::min(std::abs(at(1) - at(0)), std::abs(at(2) - at(1))));
  }

  // The time for one element, in arbitrary units, if the lanes run along this axis.
  double AxisCost(int axis, bool reduces) const {
    const double width = target_.width();
    const double extent = static_cast<double>(std::max<int64_t>(extents_[axis], 1));
    const double steps = std::ceil(extent / width);
    double step = 1;
    for (const Traffic& traffic : traffic_) {
      const double stride = traffic.strides[axis];
      const double share = traffic.elements / std::max(Count(~uint64_t{0}), 1.0);
      if (stride == 0) continue;
      // Far strides waste cache lines too, unless the data is small and so is used again.
      step += stride <= 4 ? stride : width * (1.25 + (stride <= 16 ? 0 : 2 * share));
    }
    const double tail = std::fmod(extent, width) == 0 ? 0 : step;
    return (steps * step + tail + (reduces ? 12 : 2)) / extent;
  }

  double Count(uint64_t axes) const {
    double count = 1;
    for (int axis = 0; axis < section_.rank(); ++axis) {
      if (axes >> axis & 1) count *= static_cast<double>(extents_[axis]);
    }
    return count;
  }

  // From the largest stride to the smallest, with the axes that it ignores outermost.
  std::vector<int> OrderFor(const Traffic& traffic) const {
    std::vector<int> order = schedule_.order;
    const auto key = [&](int axis) {
      return traffic.strides[axis] == 0 ? 2 * kScattered : traffic.strides[axis];
    };
    std::sort(order.begin(), order.end(),
              [&](int a, int b) { return std::pair(-key(a), a) < std::pair(-key(b), b); });
    return order;
  }

  static void MoveLast(std::vector<int>& order, int axis) {
    std::erase(order, axis);
    order.push_back(axis);
  }

  void ChooseMap() {
    const bool scatters =
        std::any_of(section_.stores.begin(), section_.stores.end(),
                    [](const Store& store) { return store.index.Contains(VarKind::kValue); });
    if (!section_.stores.empty() && !scatters) {
      schedule_.order = OrderFor(traffic_[traffic_.size() - section_.stores.size()]);
    }
    int best = schedule_.axis();
    if (extents_[best] < target_.width() || scatters) {
      for (int axis : schedule_.order) {
        if (AxisCost(axis, false) < AxisCost(best, false)) best = axis;
      }
    }
    if (best != schedule_.axis()) return MoveLast(schedule_.order, best);
    if (bytes_ >= kStageBytes && !scatters) ChooseSourceOrder();
  }

  void ChooseSourceOrder() {
    double most = bytes_ / 16;
    for (const Traffic& traffic : traffic_) {
      const double bytes = traffic.elements * traffic.element_bytes;
      if (!traffic.load || bytes <= most) continue;
      Schedule candidate = schedule_;
      candidate.source_order = OrderFor(traffic);
      const int axis = candidate.source_order.back();
      const bool helps = axis == schedule_.axis() ? extents_[axis] * traffic.element_bytes <= 64
                                                  : extents_[axis] >= target_.width();
      if (helps && StrideOf(traffic.load->index, axis) == Expr(1) &&
          PrefersSourceOrder(candidate, *traffic.load)) {
        schedule_.source_order = candidate.source_order;
        most = bytes;
      }
    }
  }

  // Where some operands run along the rows and others across them, no vector axis suits all. The
  // others are then transposed for a few whole rows at a time.
  bool StagesRows() {
    const int last = section_.rank() - 1;
    bool some_along = false;
    for (const Traffic& traffic : traffic_) {
      if (traffic.elements < Count(~uint64_t{0})) continue;
      some_along |= traffic.strides[last] == 1;
      if (!traffic.load && traffic.strides[last] > 1) return false;
    }
    if (!some_along || bytes_ < kStageBytes || extents_[last] < 2 * target_.width() ||
        Count(section_.inner_axes()) > kLongestStagedRow) {
      return false;
    }
    ChooseSourceOrder();
    if (!schedule_.source_order.empty() && schedule_.source_order.back() >= section_.parallel) {
      schedule_.source_order.clear();
    }
    return !schedule_.source_order.empty();
  }

  void ChooseReduction() {
    const auto has_stage = [&](Stage::Kind kind) {
      return std::any_of(section_.stages.begin(), section_.stages.end(),
                         [&](const Stage& stage) { return stage.kind == kind; });
    };
    const bool scans = has_stage(Stage::Kind::kScan);
    const bool has_columns =
        std::any_of(section_.stores.begin(), section_.stores.end(),
                    [](const Store& store) { return store.scope == Store::Scope::kColumn; });
    int best = section_.rank() - 1;
    const auto cost = [&](int axis) {
      return AxisCost(axis, axis >= section_.parallel && Count(section_.inner_axes()) <=
                                                             static_cast<double>(extents_[axis]));
    };
    for (int axis = best - 1; axis >= 0; --axis) {
      const bool allowed = axis < section_.parallel ? !has_columns : !scans;
      if (allowed && cost(axis) < cost(best)) best = axis;
    }
    if (StagesRows()) best = section_.rank() - 1;
    MoveLast(schedule_.order, best);
    const double rows = Count(section_.parallel_axes());
    const double columns = Count(section_.inner_axes());
    const bool across = best < section_.parallel;
    schedule_.kind = across ? Schedule::Kind::kAcross : Schedule::Kind::kAlong;

    const bool scatters =
        std::any_of(section_.stores.begin(), section_.stores.end(), [](const Store& store) {
          return store.scope == Store::Scope::kElement && store.index.Contains(VarKind::kValue);
        });
    const double tasks = across ? rows / std::clamp<double>(extents_[best], 1, 512) : rows;
    schedule_.split = schedule_.source_order.empty() && !scans && !scatters && tasks < kFewTasks &&
                      rows * columns >= 2 * kSplitElements &&
                      columns >= (across ? 2 * kBlockTerms : kSplitElements / 2);
    schedule_.keep = !across && !schedule_.split && columns <= kLongestKeptRow &&
                     Count(section_.inner_axes()) * target_.width() <=
                         static_cast<double>(kLongestKeptRow * extents_[best]);
  }

  bool Peels() const {
    const int axis = schedule_.axis();
    const Store* store = LeadingStore(kernel_, section_, axis);
    if (!schedule_.stream || !store || schedule_.kind == Schedule::Kind::kAcross ||
        !schedule_.source_order.empty() || target_.isa == Target::Isa::kNeon ||
        extents_[axis] * ByteSize(kernel_.buffers[store->buffer].dtype) < kShortestRaggedStream) {
      return false;
    }
    // Fixed patterns and partial columns both need steps that start in the same places.
    const auto is_general = [&](const Instr& instr) { return !StrideOf(instr.index, axis); };
    const auto is_column = [](const Store& other) { return other.scope == Store::Scope::kColumn; };
    if (std::ranges::any_of(section_.body, is_general) ||
        std::ranges::any_of(section_.stores, is_column)) {
      return false;
    }
    const Expr start = Substitute(store->index - section_.axis(axis), [&](const Expr& variable) {
      return variable.var().kind == VarKind::kSymbol ? symbols_[variable.var().index] : variable;
    });
    return start.divisor() % schedule_.tail_lanes != 0;
  }

  // A map whose indices divide the vector axis by a small odd number has fixed patterns only if its
  // steps are a multiple of that. Otherwise 1.
  int OddPeriod() const {
    if (schedule_.kind != Schedule::Kind::kMap || !schedule_.source_order.empty()) return 1;
    int period = 1;
    for (const Traffic& traffic : traffic_) {
      if (!traffic.load) continue;
      Walk(traffic.load->index, [&](const Expr& e) {
        if ((e.kind() == Expr::Kind::kFloorDiv || e.kind() == Expr::Kind::kMod) &&
            (e.axes() >> schedule_.axis() & 1) && e.rhs().min() > 0 && e.rhs().max() < 8) {
          const auto divisor = static_cast<unsigned>(e.rhs().max());
          period = std::lcm(period, static_cast<int>(divisor >> std::countr_zero(divisor)));
        }
      });
    }
    return period;
  }

  // Several registers a step hide latency. Fewer serve where there is much to keep in registers,
  // or where the code for each lane is long.
  void ChooseLanes() {
    const int width = target_.width();
    const int axis = schedule_.axis();
    schedule_.lanes = schedule_.tail_lanes = width;
    const Plan plan = MakePlan(kernel_, section_, schedule_);
    if (plan.passes.size() < 2) schedule_.keep = false;
    int cost = 0;
    size_t accumulators = 0;
    for (const Pass& pass : plan.passes) {
      cost = std::max(cost, pass.cost);
      size_t registers = 0;
      for (int stage : pass.stages) {
        if (section_.stages[stage].kind != Stage::Kind::kRow) continue;
        registers += section_.stages[stage].operands.size() == 2 ? 3
                     : ByteSize(plan.OperandType(stage)) == 8    ? 2
                                                                 : 1;
      }
      accumulators = std::max(accumulators, registers);
    }
    double narrow = 0, other = 0;
    bool contiguous = true, gathers = false;
    for (const Traffic& traffic : traffic_) {
      const double stride = traffic.strides[axis];
      if (stride == 0) continue;
      const bool staged = traffic.load && PrefersSourceOrder(schedule_, *traffic.load);
      contiguous &= stride == 1;
      gathers |= stride > 4 && !staged;
      if (traffic.dtype == DType::kBF16) {
        ++narrow;
      } else if (traffic.element_bytes > 1) {
        ++other;
      }
    }
    const bool along = schedule_.kind == Schedule::Kind::kAlong;
    int registers = cost <= 64 && contiguous && accumulators <= 2 ? 4 : 2;
    // Four registers of random words take one of Philox's blocks.
    const auto draws = [](const Instr& instr) {
      return instr.kind == Instr::Kind::kOp && instr.op == Op::kPhilox;
    };
    if (contiguous && accumulators <= 2 && std::ranges::any_of(section_.body, draws)) registers = 4;
    // Many streams from memory flow best if they take turns a cache line at a time.
    if (schedule_.kind == Schedule::Kind::kMap && schedule_.stream && narrow == 0 &&
        other >= kManyStreams && cost <= 64) {
      registers = std::min(registers, 16 / width);
    }
    if (gathers || cost > 400 || (along && !plan.scans.empty())) registers = 1;
    const int64_t most = section_.extents[axis].max();
    while (registers > 1 &&
           (registers * width > most || (most < 8 * registers * width && most % width == 0 &&
                                         most % (registers * width) != 0))) {
      registers /= 2;
    }
    // A run-time extent that is short would spend all its time in the tail.
    if (extents_[axis] < 2 * width && !section_.extents[axis].is_constant()) registers = 1;
    const int period = OddPeriod();
    if (period * width <= std::min<int64_t>(kMostLanes, most) && period > 1) {
      registers = period;
      contiguous = false;
    }
    schedule_.lanes = registers * width;
    if (most > 1 && most < width) {
      schedule_.lanes = schedule_.tail_lanes = static_cast<int>(std::bit_ceil<uint64_t>(most));
    }
    schedule_.paired =
        registers > 1 && contiguous && narrow > other && schedule_.source_order.empty();
  }

  const Target& target_;
  const Kernel& kernel_;
  const Section& section_;
  absl::Span<const int64_t> symbols_;
  std::vector<Dependence> dependence_;
  std::vector<int64_t> extents_;
  std::vector<Traffic> traffic_;  // Loads, then stores.
  double bytes_ = 0;
  Schedule schedule_;
};

}  // namespace

Schedule ChooseSchedule(const Target& target, const Kernel& kernel, const Section& section,
                        absl::Span<const int64_t> symbols) {
  return Chooser(target, kernel, section, symbols).Choose();
}

bool CanStream(const Kernel& kernel, const Store& store, int axis) {
  return kernel.buffers[store.buffer].access == Access::kWrite &&
         store.scope == Store::Scope::kElement && store.mode == Store::Mode::kAssign &&
         store.guard.empty() && !store.index.Contains(VarKind::kValue) &&
         StrideOf(store.index, axis) == Expr(1);
}

const Store* LeadingStore(const Kernel& kernel, const Section& section, int axis) {
  for (const Store& store : section.stores) {
    if (CanStream(kernel, store, axis)) return &store;
  }
  return nullptr;
}

bool PrefersSourceOrder(const Schedule& schedule, const Instr& load) {
  if (schedule.source_order.empty() || load.index.Contains(VarKind::kValue)) return false;
  // The innermost loop in which the two orders differ decides.
  const auto [main, source] =
      std::mismatch(schedule.order.rbegin(), schedule.order.rend(), schedule.source_order.rbegin());
  if (main == schedule.order.rend() || !(load.index.axes() >> *main & 1)) return false;
  const std::optional<Expr> near = StrideOf(load.index, *source);
  const std::optional<Expr> far = StrideOf(load.index, *main);
  if (!near || !near->is_constant() || near->constant() <= 0) return false;
  return !far || !far->is_constant() ||
         std::abs(far->constant()) > std::max<int64_t>(near->constant(), 4);
}

}  // namespace crossfuse::cpu
