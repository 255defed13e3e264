// A strided view of memory, on the host or on a device.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "crossfuse/device_api/dtype.h"

namespace crossfuse {

class Device;

using Sizes = absl::InlinedVector<int64_t, 6>;

struct Tensor {
  DType dtype = DType::kF32;
  Sizes sizes;
  Sizes strides;             // In elements.
  void* base = nullptr;      // A host address, or what the device's allocator gave.
  int64_t offset = 0;        // Bytes from `base` to the first element.
  Device* device = nullptr;  // Null for host memory.
  // Keeps the memory alive. A framework puts its own tensor object here.
  std::shared_ptr<void> owner;

  // Uninitialized memory, aligned to 64 bytes. Without strides it is row-major.
  static absl::StatusOr<Tensor> Empty(DType dtype, Sizes sizes, Sizes strides = {},
                                      Device* device = nullptr);

  int rank() const { return static_cast<int>(sizes.size()); }
  // Whether the sizes and strides match in number, are not negative, and cannot overflow.
  absl::Status CheckLayout() const;
  int64_t numel() const;
  // Bytes from the first element to the end of the last; 0 if there are none.
  int64_t span_bytes() const;
  // The first element of a tensor in host memory.
  void* data() const { return static_cast<char*>(base) + offset; }

  // A copy with the same strides, on `target` or else on the host. It has ended on return.
  absl::StatusOr<Tensor> CopyTo(Device* target) const;
};

Sizes RowMajorStrides(const Sizes& sizes);
// The stride of a dim of size 1 does not matter. The layout must be valid.
bool IsRowMajor(const Tensor& tensor);

}  // namespace crossfuse
