#include "crossfuse/internal/products.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace crossfuse {

ProductChoice ChooseProduct(const Capabilities& device, const ProductRequest& product) {
  constexpr uint32_t kFirstVersionWithContractions = 2;
  if (device.kernel_version < kFirstVersionWithContractions) {
    return {false, "the device's plugin has no kernels for products"};
  }
  const absl::string_view type = Name(product.operands);
  if (!IsFloat(product.operands) && BitWidth(product.operands) > 8) {
    return {false, absl::StrCat("no kernel is tuned for products of ", type)};
  }
  if (!product.tuned_library) return {true, "the library has no tuned kernel for it"};
  if (product.convolution_gradient && product.operands == DType::kF32) {
    return {false, "the library's gradients of a convolution are faster in f32"};
  }
  const auto limit =
      device.contraction_rows.find(IsFloat(product.operands) ? product.operands : DType::kI8);
  if (limit == device.contraction_rows.end()) {
    return {true, absl::StrCat("the device prefers its own kernels for ", type, " at any size")};
  }
  // Few channels or pixels do not make it a product that memory bounds, as few rows do.
  if (product.convolution && !device.host_memory)
    return {false, "the library keeps a GPU's convolutions"};
  const int64_t rows = std::min(product.m, product.n);
  if (product.dequantized && rows <= device.dequantized_rows) {
    return {true, "the library would need its weight dequantized in memory"};
  }
  // Wider types have no matrix unit to make up for computing the scores again.
  if (product.scores && BitWidth(product.operands) == 16 && rows <= device.scores_rows) {
    return {true, "the library would store attention's scores"};
  }
  if (limit->second <= 0) {
    return {false, absl::StrCat("the device prefers the library for ", type, " at any size")};
  }
  return {rows <= limit->second,
          absl::StrCat("the device prefers its own kernels for ", type, " up to ", limit->second,
                       " rows, and this has ", rows <= limit->second ? "no more" : "more")};
}

}  // namespace crossfuse
