// Cuts what lies between a chain's dots into pieces, one for each sweep over the keys. Costly
// values pass from one to the next in tiles, each of which is used again as soon as it is free:
//
//   m = row max of t              t = tanh(tile0)              tile0 = tanh(tile0); m = max of it
//   e = exp(t - m)                                     =>      tile0 = exp(tile0 - m); s = sum of
//   it w = e / (row sum of e)                                     tile0 = tile0 / s
#pragma once

#include <map>
#include <vector>

#include "schedule/attention/tiles.h"

namespace crossfuse::cpu {

// `tiles` maps the instructions that are in tiles to those: at first the scores, and in the end
// also the weights and the results of the row stages, which lie in `home`.
void AddSweeps(ChainBuilder& c, absl::Span<const int32_t> weights, table::Home home,
               std::map<int32_t, int>& tiles);

}  // namespace crossfuse::cpu
