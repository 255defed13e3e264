#include "model/host_copy.h"

#include <cstring>

#include "crossfuse/device_api/status.h"

namespace crossfuse {
namespace {

template <int kBytes>
void Copy(const Tensor& from, const Tensor& to, int dim, const char* source, char* target) {
  if (dim == from.rank()) return static_cast<void>(std::memcpy(target, source, kBytes));
  const int64_t count = from.sizes[dim], in = from.strides[dim] * kBytes,
                out = to.strides[dim] * kBytes;
  if (dim + 1 == from.rank()) {
    for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * out, source + i * in, kBytes);
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    Copy<kBytes>(from, to, dim + 1, source + i * in, target + i * out);
  }
}

}  // namespace

void CopyElements(const Tensor& from, const Tensor& to) {
  if (from.numel() == 0) return;
  const int bytes = ByteSize(from.dtype);
  const auto copy = bytes == 1 ? Copy<1> : bytes == 2 ? Copy<2> : bytes == 4 ? Copy<4> : Copy<8>;
  copy(from, to, 0, static_cast<const char*>(from.data()), static_cast<char*>(to.data()));
}

absl::StatusOr<Tensor> RowMajorCopy(const Tensor& x) {
  XF_ASSIGN_OR_RETURN(Tensor copy, Tensor::Empty(x.dtype, x.sizes));
  CopyElements(x, copy);
  return copy;
}

}  // namespace crossfuse
