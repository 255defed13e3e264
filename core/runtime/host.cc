// What a run does where no framework says otherwise.
#include "crossfuse/host.h"

#include "crossfuse/device_api/status.h"
#include "runtime/memory_pool.h"

namespace crossfuse {

absl::StatusOr<Tensor> Host::Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                      Device* device) {
  if (!device) return Tensor::Empty(dtype, sizes, strides);
  return device->pool().Empty(dtype, sizes, strides, Stream().value_or(nullptr));
}

absl::StatusOr<Tensor> Host::AllocateArena(int64_t bytes, Device* device) {
  return Allocate(DType::kU8, {bytes}, {1}, device);
}

absl::StatusOr<Tensor> Host::View(const Tensor& base, const Sizes& sizes, const Sizes& strides,
                                  int64_t offset) {
  return Tensor{
      base.dtype,  sizes,     strides, base.base, base.offset + offset * ByteSize(base.dtype),
      base.device, base.owner};
}

absl::Status Host::Call(int, absl::string_view name, absl::Span<const Tensor>,
                        absl::Span<const int64_t>, absl::Span<Tensor>) {
  return absl::UnimplementedError(
      absl::StrCat("the graph calls '", name, "', and no host is here to run it"));
}

}  // namespace crossfuse
