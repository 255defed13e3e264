// The arithmetic of a stage: its partial results, and how they are merged.
#pragma once

#include <vector>

#include "emit/point.h"

namespace crossfuse::cpu {

// A value, followed for argmin and argmax by its position.
using Partial = std::vector<Value*>;

class Reducer {
 public:
  Reducer(const Frame& frame, int stage);

  // Partials have the operand's type, and totals those of LoopNest::TotalTypes.
  Partial Start(int lanes) const;
  Partial StartTotal(int lanes) const { return ToTotal(Start(lanes)); }
  Partial ToTotal(Partial partial) const;
  Partial ToResults(Partial total) const;

  // The stage's operands at this point, in all of its lanes.
  Partial Operands(const Point& point) const;
  // The same in `lanes` lanes, of which those that are inactive or extra change nothing.
  Partial ActiveOperands(const Point& point, int lanes) const;

  Partial Merge(const Partial& earlier, const Partial& later) const;
  // The same, where `later` comes from the loops' next step.
  Partial Accumulate(const Partial& earlier, const Partial& later) const;
  // Merges the lanes pairwise into a scalar.
  Partial Fold(Partial partial) const;
  // Merges each lane of a total with those before it.
  Partial Prefix(Partial total) const;

 private:
  Partial Combine(const Partial& earlier, const Partial& later, bool in_order) const;
  Value* NoPosition() const;

  Ir& ir_;
  const Stage& stage_;
  DType dtype_, total_dtype_, position_dtype_;
  bool counts_up_ = false;  // The position is the number of the loops' iteration.
};

}  // namespace crossfuse::cpu
