#include "model/state_memory.h"

#include <algorithm>
#include <cstring>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/huge_pages.h"

namespace crossfuse {
namespace {

constexpr int64_t kAlignment = 64;

int64_t RoomFor(const Tensor& tensor) {
  return (std::max<int64_t>(tensor.span_bytes(), 1) + kAlignment - 1) / kAlignment * kAlignment;
}

// A decoder reads all of its cache for each token, in many tensors that are each too small for a
// huge page. So they share one block.
absl::Status CopyOnHost(absl::Span<Tensor* const> state) {
  int64_t bytes = 0;
  for (const Tensor* tensor : state) {
    if (__builtin_add_overflow(bytes, RoomFor(*tensor), &bytes)) {
      return absl::ResourceExhaustedError("the model's state is too large to allocate");
    }
  }
  XF_ASSIGN_OR_RETURN(const Tensor block, Tensor::Empty(DType::kU8, {bytes}));
  char* next = static_cast<char*>(block.data());
  AskForHugePages(block);
  for (Tensor* tensor : state) {
    tensor->base ? std::memcpy(next, tensor->data(), tensor->span_bytes())
                 : std::memset(next, 0, tensor->span_bytes());
    *tensor = {tensor->dtype, tensor->sizes, tensor->strides, next, 0, nullptr, block.owner};
    next += RoomFor(*tensor);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CopyState(absl::Span<Tensor* const> state, Device* home) {
  if (!home) return CopyOnHost(state);
  for (Tensor* tensor : state) {
    if (!tensor->base) XF_RETURN_IF_ERROR(CopyOnHost({tensor}));
    XF_ASSIGN_OR_RETURN(*tensor, tensor->CopyTo(home));
  }
  return absl::OkStatus();
}

}  // namespace crossfuse
