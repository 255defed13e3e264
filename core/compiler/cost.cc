#include "compiler/cost.h"

#include <algorithm>

#include "crossfuse/device_api/analysis.h"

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

int IndexWork(const Expr& index) {
  int work = 0;
  Walk(index,
       [&](const Expr& part) { work += part.kind() > Expr::Kind::kSum && part.axes() ? 8 : 0; });
  return work;
}

int Work(const Instr& instr) {
  switch (instr.kind) {
    case Instr::Kind::kConstant:
    case Instr::Kind::kScalar:
    case Instr::Kind::kResult: return 0;
    case Instr::Kind::kOp: return Info(instr.op).cost;
    default: return 1 + static_cast<int>(instr.guard.size()) + IndexWork(instr.index);
  }
}

// For each instruction, how many of the passes over a row need it.
std::vector<int> CountPasses(const Section& section, absl::Span<const Dependence> dependence) {
  std::vector<std::vector<int32_t>> roots(section.stages.size() + 1);
  auto need = [&](int32_t id) { roots[dependence[id].pass].push_back(id); };
  for (const Stage& stage : section.stages) need(stage.operands[0]);
  for (const Store& store : section.stores) {
    if (store.scope == Store::Scope::kElement) need(store.value);
  }
  std::vector<int> passes(section.body.size());
  for (const std::vector<int32_t>& pass : roots) {
    for (int32_t id : Slice(section, pass, [](int32_t) { return false; })) ++passes[id];
  }
  return passes;
}

}  // namespace

double Cost::total() const {
  return bytes() + bytes_read_again + work * kBytesPerOperation + kBytesPerLaunch;
}

Cost EstimateCost(const Dag& dag, const Lowered& lowered, absl::Span<const int64_t> symbols) {
  const Section& section = lowered.section;
  auto size = [&](const Expr& e) { return static_cast<double>(Evaluate(e, symbols)); };
  auto count = [&](uint64_t axes) {
    double product = 1;
    for (int i = 0; i < section.rank(); ++i)
      product *= axes >> i & 1 ? size(section.extents[i]) : 1;
    return product;
  };
  const double all = count(~uint64_t{0}), rows = count(section.parallel_axes());
  const uint64_t last_axis = section.rank() ? uint64_t{1} << (section.rank() - 1) : 0;
  const std::vector<Dependence> dependence = AnalyzeDependence(section);

  Cost cost{.work = 2 * all * static_cast<double>(section.stages.size())};
  double work_per_line = 0;
  std::vector<double> loaded(lowered.buffers.size());
  for (size_t id = 0; id < section.body.size(); ++id) {
    const Instr& instr = section.body[id];
    const uint64_t axes = dependence[id].axes;
    if (dependence[id].after_column_stage) {
      cost.work += Work(instr) * count(axes);
    } else if (axes & (section.inner_axes() | last_axis)) {
      cost.work += Work(instr) * all;
    } else {
      work_per_line += Work(instr);
    }
    if (instr.kind == Instr::Kind::kLoad)
      loaded[instr.ref] += count(AxesOf(instr.index, dependence));
  }
  cost.work += work_per_line * (section.inner_axes() ? rows : count(~last_axis));
  if (!section.inner_axes())
    cost.work += std::max(work_per_line - kHiddenWork, 0.0) * all / kSharedByNeighbours;
  for (size_t buffer = 0; buffer < loaded.size(); ++buffer) {
    const DagNode& owner = dag[lowered.owners[buffer]];
    double elements = 1;
    for (int d = 0; d < owner.rank(); ++d)
      elements *= owner.strides[d] == 0 ? 1 : size(owner.shape[d]);
    cost.bytes_read += std::min(loaded[buffer], elements) * ByteSize(owner.dtype);
  }
  if (section.inner_axes() && cost.bytes_read > rows * kLongestRowOnChip) {
    const std::vector<int> passes = CountPasses(section, dependence);
    for (size_t id = 0; id < section.body.size(); ++id) {
      const Instr& instr = section.body[id];
      if (instr.kind != Instr::Kind::kLoad || passes[id] < 2) continue;
      cost.bytes_read_again +=
          (passes[id] - 1) * count(AxesOf(instr.index, dependence)) * ByteSize(instr.dtype);
    }
  }
  for (const Store& store : section.stores) {
    const double times = store.scope == Store::Scope::kElement ? all
                         : store.scope == Store::Scope::kRow   ? rows
                                                               : count(section.inner_axes());
    cost.bytes_written += times * ByteSize(lowered.buffers[store.buffer].dtype);
    cost.work += IndexWork(store.index) * times;
  }
  return cost;
}

}  // namespace crossfuse
