#pragma once

#include <cuda.h>

#include "crossfuse/simulator/fault.h"

namespace crossfuse::cudasim {

using absl::StrFormat;

// A fault's code is a CUresult.
using simulator::Fail;
using simulator::Fault;

}  // namespace crossfuse::cudasim
