// Numbers on which the scheduler and the emitter must agree.
#pragma once

#include "crossfuse/device_api/expr.h"

namespace crossfuse::simt {

// The widest load or store of one thread.
inline constexpr int kMaxAccessBytes = 16;

// The most shared memory that a team uses at once to combine its threads' values.
inline constexpr int kMaxScratchBytes = 8 * 1024;

// The fewest trips that a block makes through its loop when it takes a chunk of a split row.
inline constexpr int kMinChunkSteps = 2;

// The elements of a row that each block of its cluster keeps in shared memory.
inline Expr SharedElements(const Expr& vectors, int lanes, int threads, int cluster) {
  return FloorDiv(vectors + threads * cluster - 1, threads * cluster) * (threads * lanes);
}

// A tile keeps each element in whole 32-bit words, which is what frees it of bank conflicts.
inline constexpr int TileWords(int element_bytes) { return (element_bytes + 3) / 4; }
inline constexpr int kMaxTileWords = 8;
// Of a transpose's square tile with so many words for each position. Its rows are padded by one.
inline constexpr int TileBytes(int side, int words) { return side * (side + 1) * 4 * words; }
inline constexpr int kSmallTile = 32, kLargeTile = 64;

}  // namespace crossfuse::simt
