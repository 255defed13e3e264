// For front ends that have a library of their own, such as PyTorch: who should compute a product.
#pragma once

#include <cstdint>
#include <string>

#include "crossfuse/device_api/dtype.h"
#include "crossfuse/device_api/limits.h"

namespace crossfuse {

// A contraction as [m, k] times [k, n], with the sizes of a typical call.
struct ProductRequest {
  DType operands = DType::kF32;
  int64_t m = 1, n = 1;
  bool tuned_library = true;  // The alternative is a vendor's kernel, and not a plain loop.
  bool convolution_gradient = false;
  bool convolution = false;  // Or the gradient of one.
  // The library would need a value in memory that a generated kernel never stores: a weight that is
  // computed from narrow integers, or the scores of attention.
  bool dequantized = false, scores = false;
};

struct ProductChoice {
  bool generate = false;
  std::string reason;  // For people.
};

// It follows from its arguments alone, so that results repeat.
ProductChoice ChooseProduct(const Capabilities& device, const ProductRequest& product);

}  // namespace crossfuse
