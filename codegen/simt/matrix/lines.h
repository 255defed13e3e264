// Lays a Distribution over a section's axes, so that the body can be computed for a whole tile. A
// side of the tile is a range of some axes, which count as one in row-major order:
//
//   const Lines rows = LocateLines(body, d, Direction::kDown, {queries, first_query, 64}, batch);
//   const Lines columns = LocateLines(body, d, Direction::kAcross, {keys, first_key, 32});
//   const Lanes bias = ComputeTile(body, value, ListVectors(d, rows, columns));
#pragma once

#include <map>
#include <vector>

#include "simt/emit/body.h"
#include "simt/matrix/distribution.h"
#include "simt/schedule/uses.h"

namespace crossfuse::simt {

// The place at that number along `axes`, and at `within` along others. Its lanes run along the
// last.
Place PlaceAlong(BodyEmitter& body, const Axes& axes, Value number, const Place& within = {},
                 int lanes = 1, const Value& valid = true);

struct Range {
  Axes axes;
  Value first;
  int size = 1;  // No line lies beyond the end if this divides the positions along the axes.
  int lanes = 1;
  // Lines beyond the end repeat the last one, so that they need no predicate. Otherwise they are
  // not valid.
  bool clamp = false;
};

// A row or a column that the thread has elements of, or with lanes, several neighbours.
struct Line {
  Place place;
  Value number;  // Along the range's axes.
  Value inside;  // The condition that it is not beyond the end.
};
using Lines = std::map<int, Line>;  // By distance from the thread's first.

Lines LocateLines(BodyEmitter& body, const Distribution& d, Direction side, const Range& range,
                  const Place& within = {});

// The row is the position's kept place, and the column its swept one.
struct TileVector : Run {
  Position position;
  const Line *row, *column;
};
std::vector<TileVector> ListVectors(const Distribution& d, const Lines& rows, const Lines& columns);

// One value for each element of the distribution.
Lanes ComputeTile(BodyEmitter& body, int32_t value, absl::Span<const TileVector> vectors);
void IssueTile(BodyEmitter& body, int32_t value, absl::Span<const TileVector> vectors);

// The value of the thread whose number differs in these bits.
Value ShuffleXor(c::Code& code, DType dtype, const Value& x, int bits);
Value Add(c::Code& code, DType dtype, const Value& a, const Value& b);

}  // namespace crossfuse::simt
