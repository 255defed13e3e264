// Small whole models, and the cases that tell which of a model's kernels is wrong.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/conformance/case.h"
#include "crossfuse/device.h"

namespace crossfuse::conformance {

// A decoder with its cache, an encoder, a convolutional net, a quantized decoder and a training
// step, with random weights. `width` is that of a transformer's residual stream, a positive
// multiple of 64, and the other sizes grow with it.
std::vector<Case> BuiltInModels(int64_t width = 64);

// A case for each launch of the model's first round, in order, named such as "3_dot_add". It has
// that launch's nodes, and the reference's values for their operands. So its bounds are as tight as
// any small case's, where those of a whole model widen with every layer.
absl::StatusOr<std::vector<Case>> KernelCases(const Case& model, const Device& device);

}  // namespace crossfuse::conformance
