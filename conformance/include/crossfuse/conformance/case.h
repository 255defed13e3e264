// A test case: a graph, and how to make its arguments. docs/reference/conformance.md describes its
// text, which is the graph's text form with directives in comments, so any .xf file is a case.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/graph.h"

namespace crossfuse::conformance {

// How to make one input or scalar. The lists are empty, or have an entry for each dim.
struct InputSpec {
  std::string fill;      // Such as "uniform:-1:1". Empty for the type's default.
  std::string data;      // In place of a fill: the elements' bytes, repeated if they are too few.
  bool nonzero = false;  // Zeros become ones.
  std::vector<int64_t> order;    // The dims, from the outermost in memory to the innermost.
  std::vector<int64_t> steps;    // Multiplies the stride; 0 makes the dim a broadcast.
  std::vector<int64_t> gaps;     // Unused elements after each run along the dim.
  std::vector<int64_t> strides;  // In place of the three above.
  int64_t offset = 0;            // Elements from a 64-byte boundary to the first.

  friend bool operator==(const InputSpec&, const InputSpec&) = default;
};

// The symbols' values for one call. A symbol that is left out is as near to 64 as its range allows.
using Round = std::map<std::string, int64_t>;

enum class Tier : uint8_t { kQuick, kDefault, kFull };  // Each includes those before it.

struct Case {
  std::string name;
  std::string about;
  std::string source;  // The public report behind it.
  Tier tier = Tier::kDefault;

  Graph graph;
  std::vector<Round> rounds = {{}};         // One program runs them all, in order.
  std::map<std::string, InputSpec> inputs;  // By the name of an input or scalar.
  uint64_t seed = 0;
  bool deterministic = false;

  std::optional<int> max_launches;
  bool expect_fault = false;  // The run must end in an OutOfRange error.
  std::string abi_check;      // If set, the graph only gives this check a kernel to work with.
};

// Expands each case in the text over its parameters. Names start with `name`.
absl::StatusOr<std::vector<Case>> ParseCases(absl::string_view text, absl::string_view name);
// How many that would give, at the cost of reading the text once.
absl::StatusOr<size_t> CountCases(absl::string_view text);
std::string PrintCase(const Case& c);

// Reads "n=5" into the round.
absl::Status ParseSymbolValue(const Graph& graph, absl::string_view text, Round& round);

// What a device may lack. A case that uses none of these is in the core profile.
inline constexpr absl::string_view kOptionalFeatures[] = {"f64", "scatter", "scan", "philox"};
std::vector<absl::string_view> FeaturesOf(const Graph& graph);

}  // namespace crossfuse::conformance
