// Writes stores: wide ones, atomic ones, and those that wait in the workspace.
#pragma once

#include <vector>

#include "simt/body_emitter.h"

namespace crossfuse::simt {

// Computes every value before it stores any, so that loads of an updated buffer see the old data.
void EmitStores(BodyEmitter& body, const std::vector<int>& stores, const Position& position);

// Applies a deferred store, in blocks of kBlockThreads, and returns how many blocks that takes.
// Positions that collide are applied in row-major order.
Expr EmitCommit(BodyEmitter& body, int store);

}  // namespace crossfuse::simt
