// Weights that are stored in the order in which a product reads them: see Packing.
//
// A device that wants such panels maps them as they are, and its graphs undo the packing with
// views. Any other gets the weight unpacked.
#pragma once

#include "crossfuse/internal/model_file.h"

namespace crossfuse {

// Packs each f32 weight that only products of many rows multiply by. With a few rows, a weight is
// best read along its own lines, as it lies already.
absl::Status PackWeights(ModelContents& model, int64_t panel);

absl::Status VerifyPacking(const SavedTensor& tensor);

// The rest are for a device that reads panels of that width, or none if it is 0.

// The graph, whose packed inputs have the shape of their panels.
Graph GraphFor(const ModelContents& model, const SavedEntry& entry, int64_t panel);
// The layout that it takes the tensor in, without its data, and the same with them.
Tensor LayoutFor(const SavedTensor& tensor, int64_t panel);
absl::StatusOr<Tensor> ValueFor(const SavedTensor& tensor, int64_t panel);

}  // namespace crossfuse
