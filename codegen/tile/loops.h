// The loops of a loop nest. Cores take turns at its blocks of rows. If one tile spans the rows'
// whole length, a block is a single step, which loads, computes and stores. Otherwise each sweep is
// a loop of steps. For y = x - max(x), the two forms are:
//
//   for each of this core's blocks:         for each of this core's blocks:
//     step: load x, m = fold of x,            for each tile: step: load x, top = max(top, x)
//           store x - m                       m = fold of top
//                                             for each tile: step: load x, store x - m
#pragma once

#include "c/code.h"
#include "tile/schedule.h"

namespace crossfuse::tile {

struct LoopCode {
  c::Block block;
  Expr units;  // Pieces of work that can go to different cores.
  int64_t scratch_bytes = 0;
  int scalar_loops = 0;
};

LoopCode EmitLoops(const LoopNest& nest, const Context& context);

}  // namespace crossfuse::tile
