// A schedule is chosen in two steps, each of which scores a list: first the order of the loops,
// with its vector axis, and then the registers in a step. Flags follow from the machine model.
#include "schedule/choose.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>

#include "crossfuse/internal/accesses.h"
#include "crossfuse/internal/grid.h"
#include "schedule/loop_nest.h"

namespace crossfuse::cpu {
namespace {

constexpr double kScattered = 1e18;  // The stride of an index that is read from data.

// An access at the sizes of one launch.
struct SizedAccess : MemoryAccess {
  double elements = 1;  // Distinct ones.
  // The typical distance between neighbours along each axis; 0 if they are the same element.
  std::vector<double> strides;

  double bytes() const { return elements * ByteSize(dtype); }
};

// Best first. Among equals, the one that was listed first.
std::vector<Schedule> Ranked(const std::multimap<double, Schedule>& scored) {
  std::vector<Schedule> ranked;
  for (const auto& [score, schedule] : scored) {
    if (score <= kWorthTiming * scored.begin()->first) ranked.push_back(schedule);
  }
  return ranked;
}

class Chooser {
 public:
  Chooser(const MachineModel& machine, const Part& part, absl::Span<const int64_t> symbols)
      : machine_(machine),
        kernel_(part.kernel),
        section_(kernel_.sections[0]),
        symbols_(symbols),
        piece_lanes_(part.piece_lanes),
        unrolled_(part.unrolled) {
    const Section& section = section_;
    for (const Expr& extent : section.extents) extents_.push_back(Evaluate(extent, symbols));
    for (int axis : part.single) extents_[axis] = 1;
    for (const MemoryAccess& access : ListAccesses(section, AnalyzeDependence(section))) {
      SizedAccess& sized = accesses_.emplace_back(SizedAccess{access, Count(access.axes)});
      for (int axis = 0; axis < section.rank(); ++axis)
        sized.strides.push_back(Stride(access, axis));
      bytes_ += sized.bytes();
    }
  }

  // Each axis may be the vector axis. These schedules have one register in a step.
  std::vector<Schedule> RankOrders() const {
    Schedule natural{.order = std::vector<int>(section_.rank()),
                     .lanes = width_,
                     .tail_lanes = width_,
                     .piece = piece_lanes_ > 0};
    std::iota(natural.order.begin(), natural.order.end(), 0);
    natural.disjoint = DisjointAxes();
    const auto store = std::ranges::find_if(accesses_, &MemoryAccess::is_store);
    const bool follows_output = section_.parallel == section_.rank() && store != accesses_.end() &&
                                std::ranges::none_of(section_.stores, IsScatter);
    if (follows_output) natural.order = OrderFor(*store);

    std::multimap<double, Schedule> scored;
    const auto add = [&](Schedule s) {
      s.kind = KindFor(section_, s.axis());
      if (IsLegal(kernel_, section_, s)) scored.emplace(OrderCost(s), std::move(s));
    };
    if (Schedule packed = WithPackOrder(natural); packed.packs()) add(packed);
    for (auto axis = natural.order.rbegin(); axis != natural.order.rend(); ++axis) {
      Schedule s = natural;
      std::erase(s.order, *axis);
      s.order.push_back(*axis);
      add(s);
      // Stores to separate lanes cost more than any loads, if the output's lines fill a register.
      if (follows_output && extents_[natural.axis()] >= width_) break;
    }
    return Ranked(scored);
  }

  // The same order with each number of registers in a step, and with its flags.
  std::vector<Schedule> RankSteps(Schedule s, bool stream) const {
    const double rows = Count(section_.parallel_axes()), columns = Count(section_.inner_axes());
    const double extent = static_cast<double>(extents_[s.axis()]);
    const bool across = s.kind == Schedule::Kind::kAcross;
    const double tasks = across ? rows / std::clamp<double>(extent, 1, kRowsInTask) : rows;
    Try(s, &Schedule::split,
        tasks < kFewTasks && rows * columns >= 4 * kPartElements &&
            columns >= (across ? 2 * kBlockTerms : kPartElements));
    // A saved line is padded to a whole register.
    Try(s, &Schedule::keep,
        columns * std::max(extent, 1.0 * width_) <= machine_.longest_kept_row * extent);
    const LoopNest nest = MakeLoopNest(kernel_, section_, s);
    s.keep &= nest.sweeps.size() > 1;
    s.stream = stream;

    const int64_t most = section_.extents[s.axis()].max();
    if (most > 1 && most < width_) s.tail_lanes = static_cast<int>(std::bit_ceil<uint64_t>(most));
    Try(s, &Schedule::peel, stream && HasUnalignedLines(s));
    std::vector<int> counts = {1, 2, 4};
    if (const int period = OddPeriod(s.axis()); period > 1) counts.push_back(period);
    std::multimap<double, Schedule> scored;
    for (int registers : counts) {
      s.lanes = registers * s.tail_lanes;
      s.paired = false;
      if (registers > 1 && s.lanes > std::min<int64_t>(most, kMostLanes)) continue;
      if (registers > 1 && (unrolled_ || (s.piece && s.lanes > piece_lanes_))) continue;
      if (!IsLegal(kernel_, section_, s)) continue;
      Try(s, &Schedule::paired, IsMostlyBf16(s.axis()));
      scored.emplace(StepCost(nest, registers), s);
    }
    return Ranked(scored);
  }

  bool Streams() const {
    return piece_lanes_ == 0 && !unrolled_ && bytes_ >= machine_.stream_bytes;
  }
  // Whether a machine that is a little different, or busy, would want the opposite.
  bool IsNearStreaming() const { return bytes_ * kWorthTiming >= machine_.stream_bytes; }

 private:
  double Count(uint64_t axes) const { return CountPositions(section_, axes, symbols_); }

  double Stride(const MemoryAccess& access, int axis) const {
    if (!(access.axes & AxisBit(axis))) return 0;
    if (access.indirect_axes & AxisBit(axis)) return kScattered;
    // Of two steps, at most one jumps at the edge of a division.
    return std::max(1.0,
                    std::min<double>(access.Step(axis, symbols_), access.Step(axis, symbols_, 1)));
  }

  // Sets a flag if that is wanted and legal.
  void Try(Schedule& s, bool Schedule::* flag, bool wanted) const {
    s.*flag = wanted;
    s.*flag = wanted && IsLegal(kernel_, section_, s);
  }

  // The instructions for one element. Each line of the vector axis takes whole steps, one more for
  // a masked tail, and some overhead.
  double OrderCost(const Schedule& s) const {
    double step = 1;
    for (const SizedAccess& access : accesses_) {
      double stride = access.strides[s.axis()];
      if (IsPacked(s, access)) stride = std::min(stride, 2.0);
      // An access that is small is used again and again, and so stays in the cache.
      const double share = access.elements / std::max(Count(kAllAxes), 1.0);
      const double misses = stride * sizeof(float) > kCacheLineBytes ? share : 0;
      step +=
          stride <= kLongestShuffledStride ? stride : width_ * (kGatherCost + misses * kMissCost);
    }
    const double extent = std::max<double>(extents_[s.axis()], 1);
    const double steps = std::ceil(extent / width_) + (std::fmod(extent, width_) != 0);
    const bool folds =
        s.kind == Schedule::Kind::kAlong && Count(section_.inner_axes()) <= extents_[s.axis()];
    return (steps * step + (folds ? kFoldCost : kLoopCost)) / extent;
  }

  // What each register loses, in instructions, if a step has so many. They hide each other's
  // latency, but they lengthen the code and its shuffles, and their accumulators may not all fit.
  double StepCost(const LoopNest& nest, int registers) const {
    const Schedule& s = nest.schedule;
    // Philox is one long chain of multiplications.
    const bool draws = std::ranges::count(section_.body, Op::kPhilox, &Instr::op) > 0;
    double code = 0, accumulators = 0, shuffles = 0,
           stall = draws ? Info(Op::kPhilox).cost : kStallCost;
    for (const ScheduledSweep& sweep : nest.sweeps) {
      double words = 0;
      for (int stage : sweep.row_stages) {
        for (int32_t i : section_.stages[stage].operands) {
          words += std::max(ByteSize(section_.body[i].dtype) / 4, 1);
        }
      }
      accumulators = std::max(accumulators, words);
      code = std::max<double>(code, sweep.cost);
      // A scan waits for the lanes before it, however many there are.
      if (s.kind == Schedule::Kind::kAlong && !sweep.scans.empty()) stall = 0;
    }
    for (const SizedAccess& access : accesses_) {
      const double stride = access.strides[s.axis()];
      if (stride > 1) shuffles = 1;
      // A gather's scalar loads fill the wait already.
      if (stride > kLongestShuffledStride && !IsPacked(s, access)) stall = 0;
    }
    const auto loss = [&](int count) {
      const double spills = std::max(count * accumulators - kAccumulatorRegisters, 0.0);
      const double gathers = count % OddPeriod(s.axis()) == 0 ? 0 : width_ * kGatherCost;
      return (stall + kSpillCost * spills) / count + count * (code / kShortBody + shuffles) +
             gathers;
    };
    // What the full steps leave over goes a register at a time. So that few variants serve all
    // sizes, a run-time extent only counts as shorter than two registers or as long.
    const Expr& extent = section_.extents[s.axis()];
    const int64_t length =
        extents_[s.axis()] < 2 * width_ ? 1 : std::min(extent.max(), kTileElements);
    const double full = static_cast<double>(length - length % (registers * width_)) / length;
    return kLoopCost + full * loss(registers) + (1 - full) * loss(1);
  }

  bool IsPacked(const Schedule& s, const SizedAccess& access) const {
    return !access.is_store() && PrefersPackOrder(s, access.index);
  }

  // From the largest stride to the smallest, with the axes that it ignores outermost.
  std::vector<int> OrderFor(const SizedAccess& access) const {
    std::vector<int> order(section_.rank());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int axis) {
      return std::pair(access.strides[axis] == 0 ? -2 * kScattered : -access.strides[axis], axis);
    });
    return order;
  }

  // Adds the order of the largest load that the loops would read badly, if the data does not stay
  // in the cache anyway. Such a load is transposed, or has lines no longer than a cache line.
  Schedule WithPackOrder(Schedule s) const {
    // Where nothing large runs along the vector axis, another axis suits all.
    const auto runs_along = [&](const SizedAccess& access) {
      return access.strides[s.axis()] == 1 && access.elements == Count(kAllAxes);
    };
    if ((bytes_ < machine_.resident_bytes && !s.piece) ||
        Count(section_.inner_axes()) > machine_.longest_packed_row ||
        (section_.parallel < section_.rank() && std::ranges::none_of(accesses_, runs_along))) {
      return s;
    }
    double most = unrolled_ ? 0 : bytes_ / 16;
    for (const SizedAccess& access : accesses_) {
      Schedule packed = s;
      packed.pack_order = OrderFor(access);
      const int axis = packed.pack_order.back();
      const bool helps = axis == s.axis()
                             ? extents_[axis] * ByteSize(access.dtype) <= kCacheLineBytes
                             : extents_[axis] >= width_;
      // A piece may also read the members of a group in turn.
      const bool runs = StrideOf(access.index, axis) == Expr(1) ||
                        (s.piece && access.strides[axis] <= kLongestShuffledStride);
      if (helps && runs && access.bytes() > most && (!unrolled_ || axis != s.axis()) &&
          IsPacked(packed, access)) {
        s = packed;
        most = access.bytes();
      }
    }
    return s;
  }

  // Whether the output has long lines, not all of which start at a whole register.
  bool HasUnalignedLines(const Schedule& s) const {
    const Store* store = LeadingStore(kernel_, section_, s.axis());
    if (!store || !machine_.target.has_streaming_stores() ||
        extents_[s.axis()] * ByteSize(kernel_.buffers[store->buffer].dtype) <
            kShortestRaggedStream) {
      return false;
    }
    const Expr start =
        Substitute(store->index - section_.axis(s.axis()), [&](const Expr& variable) {
          return variable.var().kind == VarKind::kSymbol ? symbols_[variable.var().index]
                                                         : variable;
        });
    return start.divisor() % s.tail_lanes != 0;
  }

  // Whether all accesses are contiguous, and more of them are bf16 than of other types above a
  // byte.
  bool IsMostlyBf16(int axis) const {
    int lead = 0;
    for (const SizedAccess& access : accesses_) {
      if (access.strides[axis] > 1) return false;
      if (access.strides[axis] == 1 && ByteSize(access.dtype) > 1)
        lead += access.dtype == DType::kBF16 ? 1 : -1;
    }
    return lead > 0 && OddPeriod(axis) == 1;
  }

  // A load at i0//3 is a fixed shuffle only if a step is a multiple of 3 lanes. This is the least
  // common multiple of the odd factors of such small divisors.
  int OddPeriod(int axis) const {
    int period = 1;
    for (const SizedAccess& access : accesses_) {
      Walk(access.is_store() ? 0 : access.index, [&](const Expr& e) {
        if (e.is_division() && (e.axes() & AxisBit(axis)) && e.rhs().min() > 0 &&
            e.rhs().max() < kShortMapAxis) {
          const auto divisor = static_cast<unsigned>(e.rhs().max());
          period = std::lcm(period, static_cast<int>(divisor >> std::countr_zero(divisor)));
        }
      });
    }
    return period;
  }

  std::vector<int> DisjointAxes() const {
    if (std::ranges::none_of(section_.stores, IsScatter)) return {};
    uint64_t axes = kAllAxes;
    for (const Store& store : section_.stores) {
      if (!IsScatter(store)) continue;
      const bool alone = std::ranges::count(section_.stores, store.buffer, &Store::buffer) == 1;
      axes &= (alone ? CollisionFreeAxes(store, symbols_) : 0) | ~ScopeAxes(section_, store);
    }
    std::vector<int> list;
    for (int axis = 0; axis < section_.rank(); ++axis) {
      if (axes & AxisBit(axis)) list.push_back(axis);
    }
    return list;
  }

  const MachineModel& machine_;
  const int width_ = machine_.target.width();
  const Kernel& kernel_;
  const Section& section_;
  absl::Span<const int64_t> symbols_;
  const int piece_lanes_;
  const bool unrolled_;
  std::vector<int64_t> extents_;
  std::vector<SizedAccess> accesses_;
  double bytes_ = 0;
};

}  // namespace

std::vector<Schedule> RankSchedules(const MachineModel& machine, const Part& part,
                                    absl::Span<const int64_t> symbols, bool alternatives) {
  const Chooser chooser(machine, part, symbols);
  const std::vector<Schedule> orders = chooser.RankOrders();
  std::vector<Schedule> ranked = chooser.RankSteps(orders[0], chooser.Streams());
  if (!alternatives || part.piece_lanes > 0) return {ranked[0]};
  if (chooser.IsNearStreaming())
    ranked.push_back(chooser.RankSteps(orders[0], !chooser.Streams())[0]);
  for (size_t i = 1; i < orders.size() && ranked.size() < kMostCandidates; ++i) {
    ranked.push_back(chooser.RankSteps(orders[i], chooser.Streams())[0]);
  }
  return ranked;
}

}  // namespace crossfuse::cpu
