// Links the compiler's relocatable objects into this process.
#pragma once

#include "runtime/executable.h"

namespace crossfuse::cpu {

// The object is position-independent ELF for this machine, with code and constants but no
// variables. What it calls is found among this plugin's own libraries. Thread-safe.
absl::StatusOr<std::unique_ptr<Library>> Link(absl::string_view object);

}  // namespace crossfuse::cpu
