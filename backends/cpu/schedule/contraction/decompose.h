// Takes a section with dots apart into sections without, which the ordinary scheduler and emitter
// then handle, and microkernels. `y[m, n] = gelu(dot[k](norm(x[m, k]), f32(w[n, k])))` may become:
//
//   pack a      a[n*depth + k] = f32(w[n, k])
//   pack b      b[k*columns + m] = norm(x[m, k])
//   microkernel sums += a b
//   epilogue    y[m, n] = gelu(sums[n*pitch + m])
//
// The runtime calls such a piece on one tile at a time, and moves the pointer of a temporary so
// that the tile's first position falls on its start.
#pragma once

#include <array>
#include <optional>
#include <variant>
#include <vector>

#include "runtime/launch_table.h"
#include "schedule/attention/schedule.h"
#include "schedule/contraction/schedule.h"
#include "schedule/schedule.h"

namespace crossfuse::cpu {

// A function of the outer form: see runtime/task.h.
struct Microkernel {
  Multiply multiply;
  int lanes = 0, columns = 0;        // The columns of a register, and of a panel.
  std::vector<int> heights, widths;  // Of its register tiles, in rows and in vectors; descending.
  bool ragged_b = false, ragged_sums = false;  // Their lines are not padded to whole vectors.
  int last_lanes = 0;  // The columns of such a line's last vector, if every launch has the same.
  // In bytes, where they are the same in every launch.
  std::optional<int64_t> a_line, a_step, b_step;
  // If not 0, a's source is prefetched, and a step takes so many bytes of each of its rows.
  int ahead_bytes = 0;
  bool streams = false;  // That source is the rows themselves, a little further on.
  int next_b_bytes = 0;  // The same for the source of b's next block, and each of its columns.
  bool b_ahead = false;  // b is read in place, and each step prefetches that of the next block.
  // If not 0, b is read in place from panels of kPanelColumns, which lie so many bytes apart.
  int64_t panel_bytes = 0;
  bool listed_a = false;  // Its rows and steps are at the offsets that the Block lists.

  friend bool operator==(const Microkernel&, const Microkernel&) = default;
};

// A section for the ordinary scheduler.
struct Part {
  Kernel kernel;  // That one section, normalized. Temporaries follow the whole kernel's buffers.
  int piece_lanes = 0;  // For a piece, the most lanes that its tiles can be expected to fill.
  std::optional<Schedule> schedule;  // The dot form leaves no choice.
  Axes single;                       // A piece has one position at a time along these.
  bool ranged = false;               // As in Schedule.
  bool unrolled = false;  // Its body fills the registers already, and reads its data many times.
};

// The most positions in one call of a piece.
struct PieceTile {
  int m = 1, n = 1, k = 1;
};

struct Decomposition {
  // These give the number of an expression, and of a piece, in the table.
  uint32_t Add(const Expr& e);
  int AddPiece(size_t part, const std::array<Axes, kRoles>& axes, PieceTile tile, int k_unit = 1);

  // One for each section, which is the epilogue where it had dots, and then the other pieces.
  std::vector<Part> parts;
  std::vector<Microkernel> microkernels;
  LaunchTable table;  // Only its contractions, its pieces and their expressions.
};

// Whether the section has dots, and is no stencil.
bool IsProduct(const Section& section);

using DotSchedule = std::variant<ContractionSchedule, AttentionSchedule>;

// There is a legal schedule of the right kind for each section with dots that is no stencil.
Decomposition Decompose(const MachineModel& machine, const Kernel& kernel,
                        absl::Span<const DotSchedule> schedules);

std::string MicrokernelName(int number);

}  // namespace crossfuse::cpu
