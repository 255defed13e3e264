// Memory that shows what a kernel should not have touched.
#pragma once

#include <cstdint>
#include <vector>

#include "crossfuse/conformance/case_host.h"

namespace crossfuse::conformance {

// Fills each allocation with poison and puts a fence of it on both sides. In host memory a page
// that cannot be accessed follows within 64 bytes, which also catches reads past the end.
class FencedHost : public CaseHost {
 public:
  FencedHost(Device& device, uint8_t poison) : CaseHost(device), poison_(poison) {}

  absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                  Device* device) override;
  absl::Status CheckFences() const;

 private:
  struct Block {
    Tensor whole;  // As bytes, fences included.
    int64_t used_bytes;
  };

  uint8_t poison_;
  std::vector<Block> blocks_;
};

// `count` bytes of x's memory, starting `start` bytes from its first element.
Tensor BytesOf(const Tensor& x, int64_t start, int64_t count);
// Copies `from`, which is in host memory, over `to`, which has the same layout.
absl::Status Upload(const Tensor& from, const Tensor& to);
// x itself if it is in host memory, and otherwise a copy that is.
absl::StatusOr<Tensor> Download(const Tensor& x);

}  // namespace crossfuse::conformance
