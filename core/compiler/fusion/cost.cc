#include "compiler/fusion/cost.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/sweeps.h"

namespace crossfuse {
namespace {

// Processors of every kind do five to ten simple operations in the time that they move a byte.
constexpr double kBytesPerOperation = 0.15;
// Between a CPU's and a GPU's. One figure for all gives every device the same plan.
constexpr double kBytesPerLaunch = 256 * 1024;
// A value that does not vary along the last axis is computed once by each thread of a GPU, for this
// many neighbours. A little of such work hides in the wait for memory.
constexpr double kSharedByNeighbours = 16;
constexpr double kHiddenWork = 48;
// What a cluster of a GPU's multiprocessors, or a CPU core's share of the caches, holds of a row.
constexpr double kLongestRowOnChip = 2 << 20;
// The rows or columns of a product that share one computing of an element of the other operand.
constexpr double kBlockOfProduct = 256, kBlockOfQueries = 64;
constexpr double kPackings = 2;  // The fewest, on a device that has several threads.
// More for each score, if something is gathered for it or its keys are several axes. Either leaves
// most of a vector's lanes idle, and a chain has no wait for memory to hide that in.
constexpr double kUnvectorizedWork = 32;

int IndexWork(const Expr& index) {
  int work = 0;
  Walk(index, [&](const Expr& part) { work += part.is_binary() && part.axes() ? 8 : 0; });
  return work;
}

int Work(const Instr& instr) {
  const int guards = instr.kind == Instr::Kind::kOp ? 0 : static_cast<int>(instr.guard.size());
  return BaseCost(instr) + guards + IndexWork(instr.index);
}

double Min(double a, double b) { return std::min(a, b); }

// Fusion weighs it as a double, and the plan reports it as an Expr.
template <typename Number>
std::pair<Number, Number> Traffic(const Dag& dag, const Lowered& lowered,
                                  absl::Span<const Dependence> dependence, auto size, auto count) {
  const Section& section = lowered.section;
  std::vector<Number> loaded(lowered.buffers.size());
  for (const Instr& instr : section.body) {
    if (instr.kind != Instr::Kind::kLoad) continue;
    loaded[instr.ref] = loaded[instr.ref] + count(AxesOf(instr.index, dependence));
  }
  Number read = 0, written = 0;
  for (size_t buffer = 0; buffer < loaded.size(); ++buffer) {
    const DagNode& owner = dag[lowered.owners[buffer]];
    read =
        read + Min(loaded[buffer], DistinctElements<Number>(owner, size)) * ByteSize(owner.dtype);
  }
  for (const Store& store : section.stores) {
    written =
        written + count(ScopeAxes(section, store)) * ByteSize(lowered.buffers[store.buffer].dtype);
  }
  return {read, written};
}

}  // namespace

std::pair<Expr, Expr> CountTraffic(const Dag& dag, const Lowered& lowered) {
  return Traffic<Expr>(dag, lowered, AnalyzeDependence(lowered.section), std::identity(),
                       [&](uint64_t axes) { return CountPositions(lowered.section, axes); });
}

double Cost::total() const {
  return bytes() + bytes_read_again + work * kBytesPerOperation + kBytesPerLaunch;
}

Cost EstimateCost(const Dag& dag, const Lowered& lowered) {
  const Section& section = lowered.section;
  auto size = [&](const Expr& e) { return dag.Hint(e); };
  auto count = [&](uint64_t axes) { return CountPositions(section, axes, dag.hints); };
  const double all = count(section.grid_axes()), rows = count(section.parallel_axes());
  const uint64_t last_axis = AxisBit(section.rank() - section.local - 1);
  const std::vector<Dependence> dependence = AnalyzeDependence(section);

  Cost cost{.work = 2 * all * static_cast<double>(section.stages.size())};
  bool chain = false;
  for (const Stage& stage : section.stages) {
    if (!stage.is_dot()) continue;
    chain |= (stage.axes & section.inner_axes()) != 0;
    cost.work += count(section.grid_axes() | dependence[stage.operands[0]].axes |
                       dependence[stage.operands[1]].axes);
  }
  // What computes a product's operand runs for each of its elements, which are then stored.
  std::vector<uint64_t> operand_axes(section.body.size());
  for (const Stage& stage : section.stages) {
    if (stage.kind != Stage::Kind::kDot || chain) continue;
    for (int32_t operand : stage.operands) {
      for (int32_t id : Slice(section, {operand})) operand_axes[id] = dependence[operand].axes;
      if (section.body[operand].kind != Instr::Kind::kLoad)
        cost.work += count(operand_axes[operand]);
    }
  }
  if (chain && std::popcount(section.inner_axes()) > 1) cost.work += kUnvectorizedWork * all;
  double work_per_line = 0;
  for (size_t id = 0; id < section.body.size(); ++id) {
    const Instr& instr = section.body[id];
    const uint64_t axes = dependence[id].axes;
    if (chain && (axes & section.local_axes())) {
      // Keys and values are computed for each block of queries.
      const double queries = rows / std::max(count(axes & section.parallel_axes()), 1.0);
      cost.work += Work(instr) * count(axes) * std::ceil(queries / kBlockOfQueries);
    } else if (axes & section.local_axes()) {
      // The smaller operand is packed by each thread, and the larger for each block of the other.
      const double own = count(axes & section.grid_axes()), other = all / std::max(own, 1.0);
      cost.work += Work(instr) * count(axes | operand_axes[id]) *
                   (own < other ? kPackings : std::ceil(other / kBlockOfProduct));
    } else if (dependence[id].after_column_stage) {
      cost.work += Work(instr) * count(axes);
    } else if (axes & (section.inner_axes() | last_axis)) {
      const bool gathers =
          instr.kind == Instr::Kind::kLoad && instr.index.Contains(VarKind::kValue);
      cost.work += (Work(instr) + (chain && gathers ? kUnvectorizedWork : 0)) * all;
    } else {
      work_per_line += Work(instr);
    }
  }
  cost.work +=
      work_per_line * (section.inner_axes() ? rows : count(section.grid_axes() & ~last_axis));
  if (!section.inner_axes())
    cost.work += std::max(work_per_line - kHiddenWork, 0.0) * all / kSharedByNeighbours;
  std::tie(cost.bytes_read, cost.bytes_written) =
      Traffic<double>(dag, lowered, dependence, size, count);
  if (section.inner_axes() && cost.bytes_read > rows * kLongestRowOnChip) {
    const std::vector<int> sweeps =
        CountSweepsUsing(section, AssignSweeps(section, lowered.buffers, dependence));
    for (size_t id = 0; id < section.body.size(); ++id) {
      const Instr& instr = section.body[id];
      if (instr.kind != Instr::Kind::kLoad || sweeps[id] < 2) continue;
      cost.bytes_read_again +=
          (sweeps[id] - 1) * count(AxesOf(instr.index, dependence)) * ByteSize(instr.dtype);
    }
  }
  for (const Store& store : section.stores) {
    cost.work += IndexWork(store.index) * count(ScopeAxes(section, store));
  }
  return cost;
}

}  // namespace crossfuse
