// The traffic with which `explain` compares a plan's.
#pragma once

#include <cstdint>

#include "crossfuse/conformance/arguments.h"

namespace crossfuse::cli {

// The bytes that any plan must move: once for each element that it needs of an input or of a call's
// result, and once for each that it gives out. A gather counts as reading no element twice. Where
// it cannot tell which elements are needed, it counts the fewest that can be. Neither its time nor
// its memory depends on the tensors' sizes.
int64_t LeastBytes(const Graph& graph, const conformance::CaseArguments& arguments);

}  // namespace crossfuse::cli
