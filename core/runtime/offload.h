// Device copies of host tensors, for a run whose kernels cannot reach host memory.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/device.h"
#include "crossfuse/tensor.h"

namespace crossfuse {

// Each copy has its original's strides and alignment, so that the same kernels run as would on
// memory that a framework lent.
class Mirrors {
 public:
  Mirrors(Device& device, size_t slots) : device_(device), mirrors_(slots), stale_(slots) {}

  // Made on first use, with the original's contents if `upload` is set.
  absl::StatusOr<const Tensor*> Get(int slot, const Tensor& original, bool upload);
  void MarkWritten(int slot) { stale_[slot] = true; }
  // Brings the original up to date, if a kernel has written to its copy.
  absl::Status Download(int slot, const Tensor& original);
  void Drop(int slot) { mirrors_[slot] = {}; }

 private:
  Device& device_;
  std::vector<Tensor> mirrors_;
  std::vector<bool> stale_;
};

}  // namespace crossfuse
