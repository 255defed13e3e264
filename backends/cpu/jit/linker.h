// Links relocatable objects into this process, with LLVM's ORC.
#pragma once

#include "runtime/executable.h"

namespace crossfuse::cpu {

// Thread-safe.
absl::StatusOr<std::unique_ptr<Library>> Link(absl::string_view object);

}  // namespace crossfuse::cpu
