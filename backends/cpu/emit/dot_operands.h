// What the two kinds of the dot form share: a section whose stages are dots over its inner axes
// with one first operand, a, which is computed in registers.
#pragma once

#include <optional>
#include <vector>

#include "emit/nibble_table.h"
#include "emit/point.h"
#include "schedule/contraction/multiply.h"

namespace crossfuse::cpu {

class DotOperands {
 public:
  explicit DotOperands(Frame& frame);

  const Multiply& multiply() const { return multiply_; }
  // What computes a.
  const std::vector<int32_t>& work() const { return work_; }

  // Multiplies a at each point by each stage's b, which the points share. `sums` has a variable for
  // each point and stage.
  void Step(std::vector<Point> points, absl::Span<llvm::AllocaInst* const> sums) const;

  // The loads of a that are contiguous along the point's lanes, and vary along this other axis.
  std::vector<const Instr*> Streams(const Point& point, int axis) const;
  // So many elements beyond the load's first lane.
  Value* Address(const Point& point, const Instr& load, Value* further) const;

 private:
  // A vector of the type that is multiplied, with zeros in the lanes that are masked.
  Value* Converted(Point& point, int32_t id) const;

  Frame& frame_;
  Ir& ir_;
  const Section& section_;
  const int32_t a_;
  const std::vector<int32_t> work_;
  const Multiply multiply_;
  const std::optional<NibbleTable> table_;
};

}  // namespace crossfuse::cpu
