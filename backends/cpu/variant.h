// The variant key: the symbols that are taken as constants, and a schedule for each section. For
// example "s1=8: along order=0,1 lanes=8,8 keep; map order=0 lanes=32,8".
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/device_api/kernel.h"
#include "routines.h"
#include "target.h"

namespace crossfuse::cpu {

std::string ChooseVariant(const Target& target, const Kernel& kernel,
                          absl::Span<const int64_t> symbols);

// Refuses a key that is malformed, or that is not of this kernel's form.
absl::StatusOr<Routines> ApplyVariant(const Kernel& kernel, absl::string_view variant);

}  // namespace crossfuse::cpu
