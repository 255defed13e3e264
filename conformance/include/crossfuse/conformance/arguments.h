// A case's seeded arguments, in host memory.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/conformance/case.h"
#include "crossfuse/program.h"

namespace crossfuse::conformance {

struct CaseArguments {
  // Each starts `offset` bytes into memory of its own. What lies between its elements is poison.
  std::vector<Tensor> inputs;
  std::vector<Literal> scalars;
  std::vector<int64_t> symbols;
  std::vector<std::optional<int64_t>> given_symbols;  // The same values.

  Arguments View() const { return {inputs, scalars, given_symbols}; }
};

// The InputSpec::data that gives an input with these strides the elements of this host tensor.
absl::StatusOr<std::string> DataOf(const Tensor& tensor);

// They meet the graph's requirements, or else the error says which they break.
absl::StatusOr<CaseArguments> MakeArguments(const Case& c, const Round& round);
// The same, except that the inputs have no memory. That is enough to plan and compile.
absl::StatusOr<CaseArguments> LayOutArguments(const Case& c, const Round& round);

}  // namespace crossfuse::conformance
