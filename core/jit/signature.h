// Which facts about a call's arguments a plan may rely on.
//
// A plan is made for a signature and serves every call that has it, so the signature is the guard
// on all that was learned from the first call's sizes: which symbolic sizes are 0 or 1, which are
// multiples of what the graph divides them by, and how each input's strides follow from its sizes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "compiler/compiler.h"
#include "crossfuse/graph.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

class SignatureClassifier {
 public:
  explicit SignatureClassifier(const Graph& graph);

  // `symbols` is what BindSymbols made of the same inputs.
  Specialization Classify(absl::Span<const int64_t> symbols, absl::Span<const Tensor> inputs) const;
  // The one signature of all calls that have no size of 0, and whose inputs of symbolic shape are
  // row-major. Any other call gets nothing.
  std::optional<Specialization> Generalize(absl::Span<const int64_t> symbols,
                                           absl::Span<const Tensor> inputs) const;
  // How many signatures Classify gives to those calls, if it tells apart only sizes of 1.
  std::optional<size_t> CountSignatures() const;

 private:
  // A size that is (symbol + offset) // divisor, where the divisor is symbolic.
  struct Ratio {
    int64_t offset;
    Expr divisor;
    friend bool operator==(const Ratio&, const Ratio&) = default;
  };

  void NoteDivision(const Expr& dividend, const Expr& divisor);
  Expr ClassifySymbol(size_t symbol, absl::Span<const int64_t> symbols, Specialization& made) const;

  const Graph& graph_;
  // For each symbol, the constants that shapes divide it by; empty unless it is in a shape.
  std::vector<std::vector<int64_t>> divisors_;
  // For each symbol. No symbol that has any is in the divisor of one.
  std::vector<std::vector<Ratio>> ratios_;
};

}  // namespace crossfuse
