// Tensors in NumPy's .npy files and in safetensors files.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/tensor.h"

namespace crossfuse::cli {

inline constexpr size_t kMaxTensorFileMebibytes = 4096;

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

// The form is told from the contents. A .npy file holds one tensor, whose name is empty. NumPy has
// no bf16, so its elements are two opaque bytes there ("V2"), as the ml_dtypes package saves them.
// Without `elements`, the tensors have layouts and no memory.
absl::StatusOr<NamedTensors> DecodeTensors(absl::string_view bytes, bool elements = true);
// Whether a file's first 16 bytes are those of either form, or of an archive such as .npz or .pt.
bool StartsLikeTensors(absl::string_view start);

// These take row-major host tensors.
std::string EncodeNpy(const Tensor& tensor);
std::string EncodeSafetensors(const NamedTensors& tensors);

}  // namespace crossfuse::cli
