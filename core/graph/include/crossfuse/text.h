// The text form of a graph, which docs/reference/text-format.md describes. Its files end in .xf.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "crossfuse/graph.h"

namespace crossfuse {

// One line for each node, so that parsing gives back the same nodes in the same order.
std::string PrintGraph(const Graph& graph);

// An error's message starts with "LINE:COLUMN: ", both counted from 1.
absl::StatusOr<Graph> ParseGraph(absl::string_view text);

// Takes "true", "-3", "1.5e-3", "inf" or "nan", or the value's bits in the form "0x7fc00001".
// Floats are rounded to the type; an integer that does not fit is an error.
absl::StatusOr<Literal> ParseLiteral(DType dtype, absl::string_view text);
// Text from which ParseLiteral gets the same bits.
std::string PrintLiteral(Literal literal);

}  // namespace crossfuse
