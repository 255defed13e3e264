// A place in a loop nest, and the values that are known there.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "emit/frame.h"

namespace crossfuse::cpu {

// The positions along one axis that a step handles together. If the schedule has aligned steps, the
// first is a multiple of `count`.
struct Lanes {
  int axis = -1;
  int count = 1;
  int pair_width = 0;     // If not 0, lanes alternate between this many even and odd positions.
  Value* mask = nullptr;  // Null if all are within the extent. The first always is.
  int active = 0;         // If not 0, how many are within the extent whenever not all are.

  // Each lane's distance from the first position.
  std::vector<int64_t> Offsets() const;
};

// An inner scope works on a copy, so that what it computes is forgotten when it ends. A value is a
// scalar unless it differs between lanes.
class Point {
 public:
  explicit Point(Frame& frame);
  Point At(int axis, Value* position) const;
  Point At(const Lanes& lanes, Value* position) const;

  Frame& frame() const { return *frame_; }
  Ir& ir() const { return frame_->ir(); }
  const Lanes& lanes() const { return lanes_; }
  Value* position(int axis) const { return positions_[axis]; }

  // The range of the task's tile along an axis.
  Value* Begin(int axis) const;
  Value* End(int axis) const;

  // Stages' results have to be set; everything else can be computed. Only the roots are sure to be
  // known afterwards.
  void Compute(absl::Span<const int32_t> roots);
  // Computes those of these instructions that do not wait for another loop.
  void Hoist(absl::Span<const int32_t> instrs);
  Value* Get(int32_t instr) const { return values_[instr]; }
  void Set(int32_t instr, Value* value) { values_[instr] = value; }
  void SetResults(int stage, llvm::ArrayRef<Value*> results);

  bool Varies(const Expr& e) const;
  Value* Evaluate(const Expr& e) const;
  // In the first lane. The expression has no Value variable that varies.
  Value* EvaluateFirst(const Expr& e) const;
  // Null where it is known to hold.
  Value* Test(const Guard& guard) const;
  // Each lane's value of e less the first's, if those are constants.
  std::optional<std::vector<int64_t>> Pattern(const Expr& e) const;
  // The difference between neighbouring positions, if it is the same for all.
  std::optional<Expr> Stride(const Expr& e) const;

  // This step's part of one of the nest's arrays. `part` is the part or the block.
  Value* ArrayAddress(int array, Value* part = nullptr) const;
  Value* ReadArray(int array, Value* part = nullptr) const;
  void WriteArray(int array, Value* value, Value* part = nullptr) const;

 private:
  Value* Emit(int32_t index);
  bool IsChoice(const Instr& instr) const;
  Value* EmitChoice(const Instr& select);
  Value* BeforeRoundTrip(const Instr& instr) const;
  bool IsPhiloxRun(const Instr& instr) const;
  std::optional<std::vector<Value*>> NarrowOperands(const Instr& instr) const;
  Value* EmitExpr(const Expr& e, bool all_lanes) const;
  Value* EmitDivision(const Expr& e, Value* a, Value* b) const;
  Value* TestTerm(const Expr& term) const;
  bool HasVaryingValue(const Expr& e) const;

  Frame* frame_;
  Lanes lanes_;
  uint64_t bound_axes_ = 0;
  std::vector<Value*> positions_;
  std::vector<Value*> values_;
};

}  // namespace crossfuse::cpu
