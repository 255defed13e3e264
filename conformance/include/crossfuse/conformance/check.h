// Judges a real program's run on its real arguments, as a framework's "check" option does.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/conformance/judge.h"
#include "crossfuse/program.h"

namespace crossfuse::conformance {

struct Mismatch {
  std::string message;
  // The text of a .xf file that repeats the run with no framework. It holds the inputs' values,
  // unless they are too large for a case, and then it says so and seeds them.
  std::string case_text;
};

struct CheckedRun {
  std::vector<Tensor> outputs;
  std::optional<Mismatch> mismatch;
  Coverage coverage;  // All zero if the reference met a fault in an element that nothing used.
};

// Does what program.Run does, waits for it, and compares its outputs, its updates and the operands
// of its calls with the reference. Each call runs once, and its results are taken as given. The
// program must have the default numerics, since no bounds are stated for the fast ones.
absl::StatusOr<CheckedRun> RunChecked(const Program& program, const Arguments& arguments,
                                      Host* host = nullptr);

// Which tensors' elements a case holds. The others are seeded.
enum class Kept : uint8_t {
  kAll,      // Unless they are too large for a case.
  kIndices,  // Integers, booleans and the tiny tensors from which those may be computed.
};

// Does what program.Run does, and gives the text of a case that repeats the run with no framework,
// even if the run fails. In it, the results of calls are inputs, and their operands outputs.
absl::StatusOr<std::vector<Tensor>> RunRecorded(const Program& program, const Arguments& arguments,
                                                Host& host, Kept kept, std::string& case_text);

}  // namespace crossfuse::conformance
