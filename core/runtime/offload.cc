#include "runtime/offload.h"

#include <cstring>

#include "crossfuse/device_api/status.h"
#include "runtime/memory_pool.h"

namespace crossfuse {
namespace {

// Both have the layout of `shape`.
void CopyElements(const Tensor& shape, int dim, char* to, const char* from) {
  const int64_t width = ByteSize(shape.dtype);
  if (dim == shape.rank()) return void(std::memcpy(to, from, width));
  for (int64_t i = 0; i < shape.sizes[dim]; ++i) {
    const int64_t step = i * shape.strides[dim] * width;
    CopyElements(shape, dim + 1, to + step, from + step);
  }
}

}  // namespace

absl::StatusOr<const Tensor*> Mirrors::Get(int slot, const Tensor& original, bool upload) {
  Tensor& mirror = mirrors_[slot];
  if (mirror.base) return &mirror;
  const int64_t skew =
      reinterpret_cast<intptr_t>(original.data()) & (64 - ByteSize(original.dtype));
  XF_ASSIGN_OR_RETURN(std::shared_ptr<void> memory,
                      device_.pool().Allocate(skew + original.span_bytes(), kDefaultStream));
  mirror = {original.dtype, original.sizes, original.strides, memory.get(), skew, &device_, memory};
  if (upload) {
    XF_RETURN_IF_ERROR(device_.Copy(XF_COPY_TO_DEVICE, {mirror.base, skew},
                                    {original.base, original.offset}, original.span_bytes()));
    XF_RETURN_IF_ERROR(device_.Synchronize());  // The original may be freed at any later step.
  }
  return &mirror;
}

absl::Status Mirrors::Download(int slot, const Tensor& original) {
  if (!stale_[slot]) return absl::OkStatus();
  stale_[slot] = false;
  const Tensor& mirror = mirrors_[slot];
  if (original.span_bytes() == original.numel() * ByteSize(original.dtype)) {
    XF_RETURN_IF_ERROR(device_.Copy(XF_COPY_TO_HOST, {original.base, original.offset},
                                    {mirror.base, mirror.offset}, original.span_bytes()));
    return device_.Synchronize();
  }
  // The gaps between its elements may be another tensor's.
  XF_ASSIGN_OR_RETURN(const Tensor staged, mirror.CopyTo(nullptr));
  CopyElements(original, 0, static_cast<char*>(original.data()), static_cast<char*>(staged.data()));
  return absl::OkStatus();
}

}  // namespace crossfuse
