// Brings one operand's tile from memory into a block's threads, for one step after another.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "simt/matrix/shared_tile.h"
#include "simt/product/product.h"

namespace crossfuse::simt {

// Whether its vectors can go from memory to shared memory as they are, with no register between.
bool CanCopy(const Operand& operand, const Layout& layout);

class OperandEmitter {
 public:
  // The terms from `first` on, of which those from `end` on are zeros. Both are indices.
  struct Terms {
    Value first, end;
  };

  // The tile has `size.row` lines from `first_line` on. Threads hold it as `distribution` says,
  // which has the layout's vectors along `dense`. This writes all that is the same in every step.
  OperandEmitter(Part& code, const Kernel& kernel, const Operand& operand, const Layout& layout,
                 Direction dense, Offset size, Distribution distribution, const Value& batch,
                 const Value& first_line);

  const Distribution& distribution() const { return distribution_; }

  // Starts the copies, if CanCopy.
  void Copy(const Terms& terms, const SharedTile& tile, const Value& base);
  // Issues the loads, and gives them still packed, so that nothing waits for them.
  Lanes Fetch(const Terms& terms);
  // The thread's elements, from what Fetch gave for the same terms, perhaps in an earlier trip.
  Lanes Finish(const Terms& terms, const Lanes& fetched);

 private:
  struct Vector {
    Run run;
    Position position;
  };
  using LoadKey = std::tuple<int32_t, int, int>;  // With the places that it depends on.

  std::vector<Vector> Locate(const Terms& terms);
  LoadKey KeyOf(int32_t load, const Position& position) const;
  // As Layout::widths.
  int WidthOf(int32_t load, const Position& position) const;
  int CountAccesses(int32_t load, const Position& position) const;
  Lanes Compute(const Position& position, const std::map<LoadKey, Lanes>& loaded);

  Part& code_;
  const Operand& operand_;
  const Layout layout_;
  const Offset size_;
  const Distribution distribution_;
  const SectionFacts facts_;
  const SectionArrays no_arrays_;
  BodyEmitter body_;
  std::vector<Run> runs_;
  std::map<int, Place> lines_;  // By row, from the thread's first.
  std::vector<int32_t> loads_;  // Those that vary with the term, and wait for no other that does.
};

}  // namespace crossfuse::simt
