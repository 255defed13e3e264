// The running state of a stage, and the arithmetic that merges two such states.
#pragma once

#include <string>
#include <vector>

#include "simt/code.h"

namespace crossfuse::simt {

// A name for each field: the value; or the value and its position; or the mean, the sum of squared
// deviations and the count; or the maximum and the sum of exponentials.
using State = std::vector<std::string>;

// The stage's operands at some positions, which are all inside the grid or all outside it.
struct Batch {
  std::vector<std::vector<std::string>> operands;
  std::string valid;
};

class Accumulator {
 public:
  Accumulator(const Dialect& dialect, const Section& section, int stage);

  const std::vector<DType>& fields() const { return fields_; }
  // How many of the first fields are the stage's results.
  int results() const { return fields_.size() == 1 ? 1 : 2; }
  // Whether Merge(a, b) and Merge(b, a) have the same bits.
  bool symmetric() const;

  State Identity() const;
  State Merge(Code& code, const State& a, const State& b) const;
  State MergePairwise(Code& code, std::vector<State> states) const;
  // `state` where `valid` holds, and else the identity.
  State Mask(Code& code, const std::string& valid, State state) const;
  // The state of some values. If any batch is valid then the first is.
  State Gather(Code& code, const std::vector<Batch>& batches) const;
  State Finish(Code& code, const State& state) const;

  // A state in variables, which start at the identity.
  State Declare(Code& code) const;
  State Read(Code& code, const State& variables) const;
  void Update(Code& code, const State& variables, const State& state) const;

 private:
  bool finds_position() const {
    return combiner_ == Combiner::kArgMin || combiner_ == Combiner::kArgMax;
  }
  State GatherMoments(Code& code, const std::vector<Batch>& batches) const;
  State GatherSoftmax(Code& code, const std::vector<Batch>& batches) const;
  std::string Weight(Code& code, const std::string& x, const std::string& peak) const;
  std::string Number(double value) const;
  std::string Reciprocal(const std::string& count) const;

  const Dialect* dialect_;
  Combiner combiner_;
  DType dtype_;
  std::vector<DType> fields_;
};

}  // namespace crossfuse::simt
