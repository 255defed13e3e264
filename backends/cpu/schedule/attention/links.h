// The products of a chain. Their sums go to tiles, and their forms follow from the chain's:
//
//                 many queries                        few queries
//   scores        a = keys, b = queries, packed       the same, in the dot form
//   sums          a = values, b = weights             a = weights, b = values
#pragma once

#include "schedule/attention/tiles.h"

namespace crossfuse::cpu {

void AddScoreLink(ChainBuilder& c, const Chain::Dot& dot, int scores);
// Weights and values are both widened, since values would have to be transposed to form pairs.
void AddSumLink(ChainBuilder& c, const Chain::Dot& dot, int weights, int sums);

}  // namespace crossfuse::cpu
