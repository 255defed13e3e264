// Runs the routines of a saved model, which tie its graphs together where data decides what comes
// next. Selecting by a mask, and then branching, is:
//
//   %1 = graph 0 (%0)                 counts the mask
//   %2 %3 = graph 1 (%0), s0 = %1     has the count as a size
//   %4 = cond %3, routine 0, routine 1 (%2)
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "crossfuse/internal/model_file.h"

namespace crossfuse {

// Whether each step uses only what comes before it, and has the operands that its callees take.
// Types and sizes are checked by each graph, when it runs.
absl::Status VerifyRoutines(const ModelContents& model);

// It is given an entry's number, its first inputs, and the numbers and values of some symbols.
using GraphRunner = absl::FunctionRef<absl::StatusOr<std::vector<Tensor>>(
    uint32_t, absl::Span<const Tensor>, absl::Span<const std::pair<uint32_t, int64_t>>)>;

absl::StatusOr<std::vector<Tensor>> RunRoutine(absl::Span<const SavedRoutine> routines,
                                               uint32_t number, std::vector<Tensor> arguments,
                                               GraphRunner run_graph);

}  // namespace crossfuse
