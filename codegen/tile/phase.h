// A phase is the part of a section that one device kernel runs, with its tiling.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "crossfuse/codegen/tile/program.h"

namespace crossfuse::tile {

// A tile is `lines` positions of one axis by `lanes` of another, and the lanes are adjacent in the
// scratchpad. Either axis may be parallel or inner, or -1 for none. Other axes are plain loops.
struct Tiling {
  int line_axis = -1, lane_axis = -1;
  int lines = 1, lanes = 1;
  uint64_t covered = 0;    // The axes that one tile spans whole.
  bool long_rows = false;  // Sums must be blocked.

  int step(int axis) const { return axis == lane_axis ? lanes : axis == line_axis ? lines : 1; }
};

struct Phase {
  // It is lowered, and none of its extents is 0. It has column stages only if a tile spans its
  // rows' whole length. Each core then stores its own partial results, in its row of the buffer.
  Section section;
  // The last parallel axis numbers the parts of a row, and the stages cover only that part.
  bool split = false;
  Tiling tiling;
};

// What all phases of a kernel share.
struct Context {
  const DeviceProperties& device;
  const Dialect& dialect;
  std::vector<Buffer> buffers;  // The kernel's, and then those in the workspace.
  bool deterministic = false;
};

struct PhaseCode {
  // Statements that see b0..., k0... and s0... for the buffers, scalars and symbols; `faults` and
  // `ticket`; and `turn`, which counts from the core whose turn it is to take the first unit.
  std::string text;
  Expr units;  // Pieces of work that can go to different cores.
  int64_t scratch_bytes = 0;
  int scalar_loops = 0;
};

PhaseCode Emit(const Phase& phase, const Context& context);

// How many tiles there are along these axes.
Expr CountTiles(const Section& section, const Tiling& tiling, uint64_t axes);

// Whether positions can collide in a way that needs all of them on one core.
bool IsSerial(const Section& section, const Context& context);

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
inline uint64_t Bit(int axis) { return axis < 0 ? 0 : uint64_t{1} << axis; }

}  // namespace crossfuse::tile
