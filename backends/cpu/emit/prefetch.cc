#include "emit/prefetch.h"

#include <algorithm>

#include "schedule/machine_model.h"

namespace crossfuse::cpu {

void Prefetch(const Point& point, absl::Span<const int32_t> work, int axis, int64_t distance) {
  if (!point.frame().nest().schedule.stream || point.lanes().mask) return;
  Ir& ir = point.ir();
  for (int32_t i : work) {
    const Instr& load = point.frame().section().body[i];
    if (load.kind != Instr::Kind::kLoad || load.index.Contains(VarKind::kValue) ||
        !(load.index.axes() >> axis & 1) || point.Stride(load.index) != Expr(1)) {
      continue;
    }
    const Point ahead = point.At(axis, ir.CreateAdd(point.position(axis), ir.getInt64(distance)));
    Value* address = ir.CreateGEP(ir.MemoryType(load.dtype), point.frame().Buffer(load.ref),
                                  ahead.EvaluateFirst(load.index));
    for (int byte = 0; byte < point.lanes().count * ByteSize(load.dtype); byte += kCacheLineBytes) {
      ir.Prefetch(ir.CreatePtrAdd(address, ir.getInt64(byte)), 1);
    }
  }
}

void PrefetchRuns(const Point& point, absl::Span<const int32_t> work, absl::Span<const int> order) {
  double run = 1;
  for (int axis : llvm::reverse(order)) {
    if (run >= kLongRun) return Prefetch(point, work, axis, 2);
    run *= static_cast<double>(point.frame().section().extents[axis].max());
  }
}

void PrefetchAlong(const Point& point, int sweep) {
  const LoopNest& nest = point.frame().nest();
  const std::vector<int> rows = nest.Loops(nest.section->parallel_axes());
  if (!nest.schedule.keep || rows.empty()) {
    return Prefetch(point, nest.Work(nest.sweeps[sweep]), nest.schedule.axis(), kPrefetchElements);
  }
  std::vector<int32_t> seen;
  for (int first = 0; first <= sweep; ++first) {
    std::vector<int32_t> fresh = nest.Work(nest.sweeps[first]);
    std::erase_if(fresh, [&](int32_t i) {
      return (nest.dependence[i].axes >> rows.back() & 1) == 0 || llvm::is_contained(seen, i);
    });
    seen.insert(seen.end(), fresh.begin(), fresh.end());
    const auto costliest = std::ranges::max_element(nest.sweeps.begin() + first + 1,
                                                    nest.sweeps.end(), {}, &ScheduledSweep::cost);
    if (first == sweep) {
      Prefetch(point, fresh, nest.schedule.axis(), kPrefetchElements);
    } else if (costliest - nest.sweeps.begin() == sweep) {
      Prefetch(point, fresh, rows.back(), 1);
    }
  }
}

}  // namespace crossfuse::cpu
