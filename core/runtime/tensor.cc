#include "crossfuse/tensor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_join.h"
#include "crossfuse/device.h"
#include "crossfuse/device_api/limits.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse {

Sizes RowMajorStrides(const Sizes& sizes) {
  Sizes strides(sizes.size(), 1);
  for (int d = std::ssize(sizes) - 2; d >= 0; --d) {
    // Sizes that overflow are for CheckLayout to refuse.
    __builtin_mul_overflow(strides[d + 1], std::max<int64_t>(sizes[d + 1], 1), &strides[d]);
  }
  return strides;
}

absl::Status Tensor::CheckLayout() const {
  if (strides.size() != sizes.size()) {
    return Invalid(sizes.size(), " sizes come with ", strides.size(), " strides");
  }
  double elements = 1, span = 1;
  bool negative = false;
  for (int d = 0; d < rank(); ++d) {
    negative |= sizes[d] < 0 || strides[d] < 0;
    elements *= std::max<double>(sizes[d], 1);
    span += std::max<double>(sizes[d] - 1.0, 0) * static_cast<double>(strides[d]);
  }
  if (!negative && elements <= kMaxElements && span <= kMaxElements) return absl::OkStatus();
  return Invalid("the sizes [", absl::StrJoin(sizes, ", "), "] and strides [",
                 absl::StrJoin(strides, ", "), "] ",
                 negative ? "must not be negative" : "are too large");
}

bool IsRowMajor(const Tensor& tensor) {
  int64_t stride = 1;
  for (int d = tensor.rank() - 1; d >= 0; stride *= tensor.sizes[d--]) {
    if (tensor.sizes[d] > 1 && tensor.strides[d] != stride) return tensor.numel() == 0;
  }
  return true;
}

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (int64_t size : sizes) count *= size;
  return count;
}

int64_t Tensor::span_bytes() const {
  int64_t last = 0;
  for (int d = 0; d < rank(); ++d) {
    if (sizes[d] == 0) return 0;
    last += (sizes[d] - 1) * strides[d];
  }
  return (last + 1) * ByteSize(dtype);
}

absl::StatusOr<Tensor> Tensor::Empty(DType dtype, Sizes sizes, Sizes strides, Device* device) {
  if (strides.empty()) strides = RowMajorStrides(sizes);
  Tensor tensor{.dtype = dtype, .sizes = std::move(sizes), .strides = std::move(strides)};
  XF_RETURN_IF_ERROR(tensor.CheckLayout());
  const int64_t bytes = std::max<int64_t>(tensor.span_bytes(), 1);
  if (device) {
    XF_ASSIGN_OR_RETURN(tensor.owner, device->Allocate(bytes));
  } else if (void* memory = nullptr; posix_memalign(&memory, 64, bytes) == 0) {
    tensor.owner.reset(memory, std::free);
  } else {
    return absl::ResourceExhaustedError(absl::StrCat("the host cannot allocate ", bytes, " bytes"));
  }
  tensor.base = tensor.owner.get();
  tensor.device = device;
  return tensor;
}

absl::StatusOr<Tensor> Tensor::CopyTo(Device* target) const {
  if (device && target && device != target) {
    XF_ASSIGN_OR_RETURN(const Tensor staged, CopyTo(nullptr));
    return staged.CopyTo(target);
  }
  XF_ASSIGN_OR_RETURN(Tensor copy, Empty(dtype, sizes, strides, target));
  Device* mover = device ? device : target;
  if (span_bytes() == 0) return copy;
  if (!mover) {
    std::memcpy(copy.data(), data(), span_bytes());
    return copy;
  }
  const xf_copy_kind kind = !device  ? XF_COPY_TO_DEVICE
                            : target ? XF_COPY_ON_DEVICE
                                     : XF_COPY_TO_HOST;
  XF_RETURN_IF_ERROR(mover->Copy(kind, {copy.base, 0}, {base, offset}, span_bytes()));
  XF_RETURN_IF_ERROR(mover->Synchronize());
  return copy;
}

}  // namespace crossfuse
