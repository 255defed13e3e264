// Building and reading a Distribution (matrix_unit.h). Every tile that a block's threads hold in
// registers has one: an operand on its way to shared memory, a matrix unit's fragments, the sums.
#pragma once

#include <optional>
#include <vector>

#include "crossfuse/codegen/simt/matrix_unit.h"
#include "simt/emit/part.h"

namespace crossfuse::simt {

// The way from an element to its neighbour.
enum class Direction { kAcross, kDown };  // To the next column, or to the next row.

inline Direction Other(Direction d) { return Direction{d == Direction::kAcross}; }
inline Offset Step(Direction d, int n) { return d == Direction::kDown ? Offset{n} : Offset{0, n}; }
inline int Along(Direction d, Offset o) { return d == Direction::kDown ? o.row : o.column; }

// Appends the bits that count `from`, 2 `from` and so on, below `to`.
void AppendBits(std::vector<Offset>& bits, Direction direction, int from, int to);

// A tile cut into vectors, which neighbouring threads take in turn. All sizes are powers of two.
// With fewer vectors than threads, the last threads repeat the first.
Distribution Coalesced(Offset size, Direction direction, int lanes, int threads);

inline int CountElements(const Distribution& d) { return 1 << d.elements.size(); }
// Where an element lies from its thread's first, and the reverse.
Offset OffsetOf(const Distribution& d, int element);
std::optional<int> ElementAt(const Distribution& d, Offset offset);

// How many neighbours in that direction each thread holds, up to `limit`.
int RunLength(const Distribution& d, Direction direction, int limit);
struct Run {
  Offset first;
  std::vector<int> elements;
};
// A thread's elements in runs of that length, which RunLength must allow.
std::vector<Run> Runs(const Distribution& d, Direction direction, int length);

// The exclusive or of values[i] over the bits i that are set in the u32 `x`.
Value MapBits(c::Code& code, const Value& x, absl::Span<const int> values);
// The row or the column of the thread's first element, as a u32.
Value FirstAlong(c::Code& code, const Distribution& d, Direction direction, const Value& thread);
// The condition that no earlier thread holds the same elements.
Value IsFirstHolder(c::Code& code, const Distribution& d, const Value& thread);

// The elements of `to`, moved by `at`, out of those of `from`, if each thread has its own already.
// So one product's sums become the next one's operand.
std::optional<Lanes> Rearrange(const Lanes& elements, const Distribution& from,
                               const Distribution& to, Offset at = {});

// A register holds one element of 32 bits or more, or else is a u32 that is full of them.
inline int ElementsPerRegister(DType dtype) { return std::max(4 / ByteSize(dtype), 1); }
Lanes ToRegisters(c::Code& code, DType dtype, const Lanes& elements);

}  // namespace crossfuse::simt
