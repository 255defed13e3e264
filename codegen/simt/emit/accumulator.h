// The running state of a stage, and the arithmetic that merges two such states.
#pragma once

#include <vector>

#include "simt/emit/part.h"
#include "simt/schedule/facts.h"

namespace crossfuse::simt {

// A value for each field: the value; or the value and its position; or the mean, the sum of squared
// deviations and the count; or the maximum and the sum of exponentials. Results are the first ones.
using State = std::vector<Value>;

// The stage's operands at some positions, which are all inside the grid or all outside it.
struct Batch {
  std::vector<State> operands;
  Value valid;
};

class Accumulator {
 public:
  Accumulator(c::Code& code, const SectionFacts& facts, int stage);

  const std::vector<DType>& fields() const { return fields_; }
  int results() const { return fields_.size() == 1 ? 1 : 2; }
  // Whether Merge(a, b) and Merge(b, a) have the same bits. Min and max may give either zero.
  bool symmetric() const {
    return !IsFloat(dtype_) || combiner_ == Combiner::kSum || combiner_ == Combiner::kProd;
  }

  State Identity() const;
  State Merge(const State& a, const State& b) const;
  State MergePairwise(std::vector<State> states) const;
  // `state` where `valid` holds, and else the identity.
  State Mask(const Value& valid, State state) const;
  // The state of some values. If any batch is valid then the first is.
  State Gather(const std::vector<Batch>& batches) const;
  State Finish(const State& state) const;

  // A state in variables, which start at the identity. Read also takes places in memory.
  State Declare() const;
  State Read(State variables) const;
  void Update(const State& variables, const State& state) const;

 private:
  State GatherMoments(const std::vector<Batch>& batches) const;
  Value Weight(const Value& x, const Value& peak) const;
  Value Number(double value) const { return c::Constant(Literal::FromDouble(dtype_, value)); }
  Value Fma(const Value& a, const Value& b, const Value& addend) const {
    return code_.Let(c::Call({Op::kFma, dtype_}, {a, b, addend}));
  }

  c::Code& code_;
  Combiner combiner_;
  bool online_softmax_;  // A maximum, with the sum of exp(x - maximum).
  DType dtype_;
  std::vector<DType> fields_;
};

}  // namespace crossfuse::simt
