// Cuts each section into loop nests, which run one after another, and gives each its tiling.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/section/variant_key.h"
#include "tile/machine_model.h"

namespace crossfuse::tile {

// A tile is `lines` positions of one axis by `lanes` of another, and the lanes are adjacent in the
// scratchpad. Either axis may be parallel or inner, or -1 for none. Other axes are plain loops.
struct Tiling {
  int line_axis = -1, lane_axis = -1;
  int lines = 1, lanes = 1;
  uint64_t covered = 0;      // The axes that one tile spans whole.
  bool blocked_sum = false;  // Rows are so long that float sums need a second accumulator.

  int step(int axis) const { return axis == lane_axis ? lanes : axis == line_axis ? lines : 1; }

  static constexpr absl::string_view kName = "tile";
  void VisitFields(FieldVisitor visit) {
    visit("lane", &lane_axis, {.min = -1});
    visit("line", &line_axis, {.min = -1});
    visit("lanes", &lanes, {.min = 1});
    visit("lines", &lines, {.min = 1});
    visit("covered", &covered);
    visit("blocked", &blocked_sum);
  }
};

// The part of a section that one device kernel runs.
struct LoopNest {
  // It is legalized, and none of its extents is 0. It has column stages only if a tile spans its
  // rows' whole length. Each core then stores its own partial results, in its row of the buffer.
  Section section;
  // The last parallel axis numbers the parts of a row, and the stages cover only that part.
  bool split = false;
  Tiling tiling;
};

// What all loop nests of a kernel share.
struct Context {
  MachineModel machine;
  const Dialect& dialect;
  std::vector<Buffer> buffers;  // The kernel's, and then those in the workspace.
  bool deterministic = false;
};

struct Schedule {
  Context context;
  std::vector<std::vector<LoopNest>> sections;
  // Where each buffer in the workspace starts, and last the workspace's size.
  std::vector<Expr> workspace_offsets = {0};
  std::string key;
};

// The first makes each choice from the sizes, and the second reads it from the first one's key.
Schedule ChooseSchedule(const Kernel& kernel, absl::Span<const int64_t> symbols,
                        const DeviceProperties& device, const Dialect& dialect);
absl::StatusOr<Schedule> ReadSchedule(const Kernel& kernel, absl::string_view key,
                                      const DeviceProperties& device, const Dialect& dialect);

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace crossfuse::tile
