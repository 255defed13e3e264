// What the choosers of all kinds share: one launch's sizes and alignments, and from those, which
// axis is contiguous and how wide each access can be.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "simt/kinds/kinds.h"
#include "simt/schedule/facts.h"

namespace crossfuse::simt {

struct VectorUse;

// Choices that autotuning makes in place of the heuristics. One that does not apply is ignored.
struct Overrides {
  std::optional<int> threads, unroll, resident, tile;
  std::optional<int> neighbours;  // The threads that take neighbouring rows of a strided sweep.
  std::optional<bool> prefetch;
  bool windows = true;
  // The name of Shared, Streamed or Split, even if a row would fit in registers.
  absl::string_view loop;
  int tiling = 0;  // The rank of a product's tiles, by their estimated time.
  std::optional<int> stages;
  // The schedule must be valid for all sizes, so the symbols' values prove nothing.
  bool general = false;
};

inline int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The least power of two that is at least `n`, within bounds that are powers of two.
inline int PowerOfTwo(int64_t n, int low, int high) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(n, low, high)));
}

class Chooser {
 public:
  Chooser(const SectionFacts& facts, absl::Span<const int64_t> symbols,
          absl::Span<const int32_t> alignments, const MachineModel& machine,
          const Overrides& overrides);

  // For a rewritten section of the same launch.
  Chooser For(const SectionFacts& other) const {
    return {other, symbols_, alignments_, machine, overrides};
  }

  // Tries the kinds in order.
  SectionSchedule Choose() const;

  const SectionFacts& facts;
  const Section& section;
  const MachineModel& machine;
  const Overrides& overrides;
  std::vector<int64_t> extents;

  absl::Span<const int64_t> symbols() const { return symbols_; }
  absl::Span<const int32_t> alignments() const { return alignments_; }
  int64_t Count(uint64_t axes) const { return Evaluate(facts.Count(axes), symbols_); }
  // Whether Count holds wherever the schedule runs, so that it may size registers or tiles.
  bool IsKnown(uint64_t axes) const {
    return !overrides.general || facts.Count(axes).is_constant();
  }
  bool IsWide(int64_t magnitude) const { return overrides.general || magnitude >= INT32_MAX; }
  int64_t Vectors(const Layout& layout, uint64_t axes) const {
    return Count(axes) / (axes & AxisBit(layout.axis) ? layout.lanes : 1);
  }
  int64_t Step(int access, int axis) const { return facts.accesses()[access].Step(axis, symbols_); }
  int LastLongAxis(uint64_t axes) const;
  // Whether vectors lie along the rows, or else across them.
  bool AlongRows(const Layout& layout) const { return layout.axis >= section.parallel; }
  // Whether rows have a symbolic length that is no whole number of vectors. In registers, each
  // doubling of such a length would be one more variant.
  bool IsRagged(const Layout& layout) const;
  // The most vectors that a thread can have in flight within `budget` registers, if each lane takes
  // `words` of them.
  int MaxUnroll(const Layout& layout, int words, int budget) const;
  // The usual `unroll` for such vectors, if the preferred registers hold it.
  int Unroll(const Layout& layout, int words, int unroll) const;
  // How many neighbouring threads it takes to cover a cache line, or the whole axis.
  int LineThreads(const Layout& layout) const;
  // For a loop over `swept`, with a row for each position along the other axes.
  SweepSchedule LoopOver(const Layout& layout, uint64_t swept, int words) const;
  // For the column stages, if there are any.
  SweepSchedule ColumnSweep(const Layout& layout, bool prefetch) const;

  // The rest is in vectorize.cc, and needs every extent to be above 0.

  // The one of `axes` along which the access takes its shortest steps, or -1 if it does not move.
  int DensestAxis(int access, uint64_t axes) const;
  // The one of `axes` along which the most bytes are dense, or -1 if there are none.
  int BestAxis(uint64_t axes, bool stores_only = false) const;
  // The lanes that make a full access of the type that has the most bytes along this axis; and the
  // same, but fewer if the code would be too long.
  int FullLanes(int axis) const;
  int PreferredLanes(int axis) const;
  // Lanes that divide the axis. A symbolic extent gets all or one, which keeps its variants few.
  int FitLanes(int axis, int lanes) const;
  // Vectors along the axis, with each access as wide as can be proved. With `tiled` accesses, those
  // have their vectors along `tile_axis`.
  Layout Vectorize(int axis, absl::Span<const int> tiled = {}, int tile_axis = -1) const;
  // Regains wide accesses for long rows of an odd length or stride, or else changes nothing.
  Layout Peel(Layout layout) const;

  // These are in uses.cc.

  Layout VectorizeUses(absl::Span<const VectorUse> uses) const;
  // The access that brings the most bytes to the value, or -1.
  int LargestLoad(int32_t value) const;
  // How many neighbours along the axis seem to share each element of a load.
  int Repeats(int access, int axis) const;

 private:
  bool NeedsWideIndices() const;
  SectionSchedule ChooseContraction() const;
  double Footprint(int access) const;
  // With the symbols' values put in, if they are known, and `position` for `axis`.
  Expr Bind(const Expr& e, int axis = -1, const Expr& position = 0) const;
  bool Advances(int access, int axis, int stride) const;
  int WidestAccess(int access, int lanes) const;
  int Width(int access, int axis, int lanes, int repeats = 1) const;
  int PeeledWidth(int access, int axis, int lanes, int peel) const;
  bool CanUseWindow(int access, int axis, int lanes) const;
  void UseWindows(Layout& layout) const;

  absl::Span<const int64_t> symbols_;
  absl::Span<const int32_t> alignments_;
  int cost_ = 1;   // A rough count of instructions for one position.
  Layout scalar_;  // With one lane.
};

}  // namespace crossfuse::simt
