// The arenas of the CPU's last runs, which are kept for the next ones. The C library gives large
// blocks back to the system, so a fresh arena would fault in each of its pages on every call.
// Everything here needs the interpreter's lock.
#pragma once

#include <cstdint>

#include "torch_tensors.h"

namespace crossfuse::python {

// The smallest that is idle and large enough, or else a new one. It is busy until every copy of the
// result has been destroyed.
Tensor TakeSpareArena(const TorchTensors& torch, int64_t bytes);

// Gives them all back to PyTorch's allocator, the busy ones when their runs have ended.
void ReleaseSpareArenas();

}  // namespace crossfuse::python
