#pragma once

// cuda.h declares the functions that this library exports.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "crossfuse/simulator/fault.h"

namespace crossfuse::cudasim {

// A fault's code is a CUresult.
using simulator::Fail;
using simulator::Fault;
using simulator::Format;

}  // namespace crossfuse::cudasim
