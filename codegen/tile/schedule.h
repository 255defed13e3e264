// Cuts each section into loop nests, which run one after another, and gives each its tiling.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/internal/section_rewriter.h"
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

// One core sums a tile of `rows` by `columns`. It stages `steps` times `depth` terms at once.
struct MatrixTiling {
  static constexpr int kMostParts = 1024, kMostSide = 4096;

  bool empty = false;  // There are no sums, or they have no terms, so nothing runs.
  int rows = 1, columns = 1, depth = 1, steps = 1;
  int parts = 1;  // Into about so many, each sum is split.

  int stage() const { return steps * depth; }

  static constexpr absl::string_view kName = "matrix";
  void VisitFields(FieldVisitor visit) {
    visit("empty", &empty);
    visit("rows", &rows, {1, kMostSide});
    visit("columns", &columns, {1, kMostSide});
    visit("depth", &depth, {1, kMostSide});
    visit("steps", &steps, {1, kMostSide});
    visit("parts", &parts, {1, kMostParts});
  }
};

struct StridedMatrix {
  int buffer = 0;
  DType dtype = DType::kF32;
  Expr index;                   // It is taken at 0 along the axes of the rows and the columns.
  std::array<Expr, 2> strides;  // From one row to the next, and from one column to the next.
};

// One dot, on the matrix cores. Its rows, columns and terms are each some axes that count as one.
// The other axes are plain loops: over matrices, or over more terms of the same sums.
struct MatrixNest {
  MatrixUnit unit;
  Section grid;  // Only its extents.
  uint64_t matrix_axes = 0, term_axes = 0;
  Expr rows, columns, terms;
  std::array<StridedMatrix, 3> matrices;  // a, b and the sums.
  MatrixTiling tiling;

  Expr CountSums() const { return CountPositions(grid, matrix_axes) * rows * columns; }
};

// What all loop nests of a kernel share.
struct Context {
  MachineModel machine;
  const Dialect& dialect;
  std::vector<Buffer> buffers;  // The kernel's, and then those in the workspace.
  bool deterministic = false;
  bool general = false;  // The choices must hold at all sizes with no empty axis.
};

struct Schedule {
  Context context;
  // These three run in turn. The entries of each are independent, and the loop nests of one entry
  // run in order.
  std::vector<std::vector<LoopNest>> packings;
  std::vector<MatrixNest> products;
  std::vector<std::vector<LoopNest>> sections;
  // Where each buffer in the workspace starts, and last the workspace's size.
  std::vector<Expr> workspace_offsets = {0};
  std::string key;
};

// The first makes each choice from the sizes, and the second reads it from the first one's key.
absl::StatusOr<Schedule> ChooseSchedule(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                        bool general, const DeviceProperties& device,
                                        const Dialect& dialect);
absl::StatusOr<Schedule> ReadSchedule(const Kernel& kernel, absl::string_view key,
                                      const DeviceProperties& device, const Dialect& dialect);

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace crossfuse::tile
