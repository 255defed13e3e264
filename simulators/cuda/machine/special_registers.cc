// The registers that tell a thread where it is, such as %tid.

#include <algorithm>

#include "machine/warp.h"

namespace crossfuse::cudasim {
namespace {

template <typename F>
SpecialRegister::Fill PerWarp(F) {
  return [](const Warp& warp, int axis, uint32_t* lanes) {
    std::fill_n(lanes, kLanes, F{}(warp, warp.launch(), axis));
  };
}

template <typename F>
SpecialRegister::Fill PerLane(F) {
  return [](const Warp&, int, uint32_t* lanes) {
    for (int i = 0; i < kLanes; ++i) lanes[i] = F{}(i);
  };
}

void FillThreadIndex(const Warp& warp, int axis, uint32_t* lanes) {
  const Extent& block = warp.launch().block;
  Extent index = Unflatten(warp.first_thread, block);
  for (int i = 0; i < kLanes; ++i) {
    lanes[i] = index[axis];
    if (++index[0] < block[0]) continue;
    index[0] = 0;
    if (++index[1] < block[1]) continue;
    index[1] = 0;
    ++index[2];
  }
}

}  // namespace

SpecialRegister::Fill FindSpecialRegister(std::string_view name) {
#define PER_WARP(value)                                                        \
  PerWarp([]([[maybe_unused]] const Warp& w, [[maybe_unused]] const Launch& l, \
             [[maybe_unused]] int axis) -> uint32_t { return value; })
  static const std::pair<std::string_view, SpecialRegister::Fill> kRegisters[] = {
      {"%tid", FillThreadIndex},
      {"%ntid", PER_WARP(l.block[axis])},
      {"%ctaid", PER_WARP(w.block->index[axis])},
      {"%nctaid", PER_WARP(l.grid[axis])},
      {"%warpid", PER_WARP(w.first_thread / kLanes)},
      {"%smid", PER_WARP(w.block->index[0] % l.multiprocessors)},
      {"%nsmid", PER_WARP(l.multiprocessors)},
      {"%dynamic_smem_size", PER_WARP(l.dynamic_shared_bytes)},
      {"%clusterid", PER_WARP(w.block->index[axis] / l.cluster[axis])},
      {"%nclusterid", PER_WARP(l.grid[axis] / l.cluster[axis])},
      {"%cluster_ctaid", PER_WARP(w.block->index[axis] % l.cluster[axis])},
      {"%cluster_nctaid", PER_WARP(l.cluster[axis])},
      {"%cluster_ctarank", PER_WARP(w.block->rank())},
      {"%cluster_nctarank", PER_WARP(w.block->cluster.size())},
      {"%laneid", PerLane([](int i) { return i; })},
      {"%lanemask_eq", PerLane([](int i) { return Mask{1} << i; })},
      {"%lanemask_lt", PerLane([](int i) { return ~(kAllLanes << i); })},
      {"%lanemask_le", PerLane([](int i) { return ~(kAllLanes << i << 1); })},
      {"%lanemask_ge", PerLane([](int i) { return kAllLanes << i; })},
      {"%lanemask_gt", PerLane([](int i) { return kAllLanes << i << 1; })}};
#undef PER_WARP
  for (const auto& [spelling, fill] : kRegisters) {
    if (spelling == name) return fill;
  }
  return nullptr;
}

}  // namespace crossfuse::cudasim
