// Tensors in NumPy's .npy files and in safetensors files.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/tensor.h"

namespace crossfuse::cli {

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

// The form is told from the contents. A .npy file holds one tensor, whose name is empty. NumPy has
// no bf16, so its elements are two opaque bytes there ("V2"), as the ml_dtypes package saves them.
absl::StatusOr<NamedTensors> DecodeTensors(absl::string_view bytes);

// These take row-major host tensors.
std::string EncodeNpy(const Tensor& tensor);
std::string EncodeSafetensors(const NamedTensors& tensors);

}  // namespace crossfuse::cli
