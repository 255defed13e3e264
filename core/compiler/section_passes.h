// Rewrites of a lowered section.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"

namespace crossfuse {

// Replaces every index and every condition of a guard, and drops conditions that then always hold.
void RewriteExprs(Section& section, absl::FunctionRef<Expr(const Expr&)> rewrite);

void RemoveDeadCode(Section& section);

// Gives a plugin the simplest grid for the section's accesses. It splits an axis where that removes
// a division, orders axes by stride, and merges neighbours that every access walks as one.
// `hints` are the symbols' likely values, and `buffers` says how much each access weighs.
void ArrangeAxes(Section& section, absl::Span<const Buffer> buffers,
                 absl::Span<const int64_t> hints);

}  // namespace crossfuse
