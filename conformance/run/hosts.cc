#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/reference_parts.h"
#include "judge/bounds.h"
#include "run/fenced_host.h"

namespace crossfuse::conformance {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kFenceBytes = 512;

int64_t RoundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// Bytes that end where a page that cannot be accessed begins.
absl::StatusOr<Tensor> BeforeGuardPage(int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE), usable = RoundUp(bytes, page);
  void* pages = mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::shared_ptr<void> owner;
  if (pages != MAP_FAILED) owner.reset(pages, [=](void* p) { munmap(p, usable + page); });
  if (!owner || mprotect(pages, usable, PROT_READ | PROT_WRITE) != 0) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes, " bytes"));
  }
  return Tensor{.dtype = DType::kU8,
                .sizes = {bytes},
                .strides = {1},
                .base = pages,
                .offset = usable - bytes,
                .owner = owner};
}

}  // namespace

Tensor BytesOf(const Tensor& x, int64_t start, int64_t count) {
  Tensor bytes = x;
  bytes.dtype = DType::kU8;
  bytes.sizes = {count};
  bytes.strides = {1};
  bytes.offset += start;
  return bytes;
}

absl::Status Upload(const Tensor& from, const Tensor& to) {
  const int64_t bytes = from.span_bytes();
  if (bytes == 0) return absl::OkStatus();
  if (to.device == nullptr) {
    std::memcpy(to.data(), from.data(), bytes);
    return absl::OkStatus();
  }
  XF_RETURN_IF_ERROR(
      to.device->Copy(XF_COPY_TO_DEVICE, {to.base, to.offset}, {from.base, from.offset}, bytes));
  return to.device->Synchronize();
}

absl::StatusOr<Tensor> Download(const Tensor& x) {
  if (x.device == nullptr) return x;
  return x.CopyTo(nullptr);
}

absl::StatusOr<Tensor> CaseHost::Place(const Tensor& input) {
  const Tensor bytes = BytesOf(input, -input.offset, input.offset + input.span_bytes());
  XF_ASSIGN_OR_RETURN(Tensor placed, Allocate(DType::kU8, bytes.sizes, bytes.strides, memory_));
  XF_RETURN_IF_ERROR(Upload(bytes, placed));
  placed.dtype = input.dtype;
  placed.sizes = input.sizes;
  placed.strides = input.strides;
  placed.offset += input.offset;
  return placed;
}

absl::Status CaseHost::Call(int /*index*/, absl::string_view name,
                            absl::Span<const Tensor> operands,
                            absl::Span<const int64_t> /*symbols*/, absl::Span<Tensor> results) {
  if (name != kCopyCall) return Invalid("there is no call named '", name, "'");
  for (size_t i = 0; i < std::min(results.size(), operands.size()); ++i) {
    Tensor& result = results[i];
    // A position that no node reads is left blank.
    if (result.dtype != operands[i].dtype || result.sizes != operands[i].sizes) continue;
    XF_ASSIGN_OR_RETURN(const Tensor source, Download(operands[i]));
    XF_ASSIGN_OR_RETURN(const Tensor copy,
                        Tensor::Empty(result.dtype, result.sizes, result.strides));
    reference::Copy(source, copy);
    XF_ASSIGN_OR_RETURN(result, Allocate(copy.dtype, copy.sizes, copy.strides, memory_));
    XF_RETURN_IF_ERROR(Upload(copy, result));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> FencedHost::Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                            Device* device) {
  Tensor tensor{.dtype = dtype, .sizes = sizes, .strides = strides, .device = device};
  const int64_t used = tensor.span_bytes();
  const bool on_host = device == nullptr || device->host_memory();
  const int64_t total = kFenceBytes + RoundUp(used, kAlignment) + (on_host ? 0 : kFenceBytes);
  XF_ASSIGN_OR_RETURN(Tensor whole, BeforeGuardPage(total));
  std::memset(whole.data(), poison_, total);
  if (!on_host) {
    XF_ASSIGN_OR_RETURN(whole, whole.CopyTo(device));
  }
  blocks_.push_back({whole, used});
  tensor.base = whole.base;
  tensor.offset = whole.offset + kFenceBytes;
  tensor.owner = whole.owner;
  return tensor;
}

absl::Status FencedHost::CheckFences() const {
  for (const auto& [whole, used] : blocks_) {
    const int64_t end = kFenceBytes + used;
    for (const auto& [start, count] : {std::pair<int64_t, int64_t>(0, kFenceBytes),
                                       std::pair<int64_t, int64_t>(end, whole.numel() - end)}) {
      XF_ASSIGN_OR_RETURN(const Tensor fence, Download(BytesOf(whole, start, count)));
      for (int64_t i = 0; i < count; ++i) {
        if (static_cast<const uint8_t*>(fence.data())[i] == poison_) continue;
        return absl::DataLossError(absl::StrCat("wrote outside a buffer of ", used,
                                                " bytes, at byte ", start + i - kFenceBytes));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace crossfuse::conformance
