// What a lowered section must also hold to, beyond the kernel format's own rules.
#pragma once

#include "compiler/lower/lower.h"

namespace crossfuse {

// Holds an update in place to the rule of kernel.h.
absl::Status CheckInPlace(const Dag& dag, const Lowered& lowered);

// Keeps a section whose dots run over its inner axes to the forms that plugins are promised.
absl::Status CheckChain(const Lowered& lowered);

}  // namespace crossfuse
