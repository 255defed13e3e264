#include "runtime/run_memory.h"

#include <algorithm>
#include <cstring>

#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/overlap.h"
#include "runtime/fork_guard.h"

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

RunMemory::RunMemory(const BoundPlan& bound, absl::Span<const Tensor> inputs, RunStream& stream)
    : bound_(bound),
      inputs_(inputs),
      stream_(stream),
      device_(stream.device()),
      host_(stream.host()),
      owned_(bound.memory().owner_count),
      places_(inputs.size() + owned_.size()),
      lease_(device_.pool(), stream.handle()) {}

void RunMemory::Locate(int slot) {
  const Tensor& tensor = (*this)[slot];
  places_[bound_.PlaceOf(slot)] = {{tensor.base, tensor.offset}, AlignmentOf(tensor)};
}

absl::Status RunMemory::Own(int slot, absl::StatusOr<Tensor> tensor) {
  if (!tensor.ok()) return tensor.status();
  Owned(slot) = *std::move(tensor);
  Locate(slot);
  return absl::OkStatus();
}

absl::Status RunMemory::Begin() {
  for (int input = 0; input < std::ssize(inputs_); ++input) Locate(input);
  if (bound_.plan().offloaded) lease_.Begin();
  if (!stream_.borrowed()) return absl::OkStatus();
  for (const Tensor& input : inputs_) XF_RETURN_IF_ERROR(lease_.Use(input, /*made_by_run=*/false));
  return absl::OkStatus();
}

absl::Status RunMemory::End() {
  if (!lease_.active()) return absl::OkStatus();
  const Blocking blocking(host_);
  return lease_.End(/*awaited=*/!stream_.borrowed());
}

absl::Status RunMemory::Do(step::Allocate step) {
  if (const int64_t arena = step.slot - std::ssize(bound_.plan().slots); arena >= 0) {
    return Own(step.slot, Arena(bound_.memory().arena_bytes[arena]));
  }
  const Tensor& layout = bound_.layout(step.slot);
  return Own(step.slot,
             bound_.plan().slots[step.slot].visible ? FromHost(layout) : Scratch(layout));
}

absl::Status RunMemory::Do(step::Reuse step) {
  if (host_.IsUnshared(step.input)) return Do(step::View{step.slot, step.input});
  XF_RETURN_IF_ERROR(Do(step::Allocate{step.slot}));
  return CopySpan(Owned(step.slot), inputs_[step.input]);
}

absl::Status RunMemory::Do(step::View step) {
  const Tensor& layout = bound_.layout(step.slot);
  return Own(step.slot,
             host_.View((*this)[step.base], layout.sizes, layout.strides, layout.offset));
}

// The copy has its source's alignment, so that the same kernels run as would on memory that a
// framework lent.
absl::Status RunMemory::Do(step::Upload step) {
  const Tensor& source = (*this)[step.source];
  Tensor& copy = Owned(step.slot) = bound_.layout(step.slot);
  Locate(step.slot);
  if (source.numel() == 0) return absl::OkStatus();
  const bool may_stay = IsInput(step.source) && !bound_.plan().updated[step.source];
  if (std::optional<Tensor> kept = may_stay ? host_.FindCopy(step.source) : std::nullopt;
      kept && kept->device == &device_ && bound_.Fits(step.slot, *kept)) {
    return Own(step.slot, *std::move(kept));
  }
  copy.offset = reinterpret_cast<intptr_t>(source.data()) & (64 - ByteSize(source.dtype));
  XF_ASSIGN_OR_RETURN(copy.owner,
                      device_.pool().Allocate(copy.offset + source.span_bytes(), kDefaultStream));
  copy.base = copy.owner.get();
  copy.device = &device_;
  Locate(step.slot);
  XF_RETURN_IF_ERROR(device_.Copy(XF_COPY_TO_DEVICE, {copy.base, copy.offset},
                                  {source.base, source.offset}, source.span_bytes()));
  XF_RETURN_IF_ERROR(device_.Synchronize());  // The source may be freed at any later step.
  host_.OnCopy({.to_device = true, .bytes = source.span_bytes()});
  if (may_stay) host_.OfferCopy(step.source, copy);
  return absl::OkStatus();
}

absl::Status RunMemory::Do(step::Download step) {
  const Tensor& target = (*this)[step.slot];
  const auto [base, offset] = Address(step.source);
  const Tensor source{target.dtype, target.sizes, target.strides, base, offset, &device_};
  if (target.numel() == 0) return absl::OkStatus();
  host_.OnCopy({.to_device = false, .bytes = target.span_bytes()});
  if (target.span_bytes() == target.numel() * ByteSize(target.dtype)) {
    XF_RETURN_IF_ERROR(device_.Copy(XF_COPY_TO_HOST, {target.base, target.offset},
                                    {source.base, source.offset}, target.span_bytes()));
    return device_.Synchronize();
  }
  // The gaps between its elements may be another tensor's.
  XF_ASSIGN_OR_RETURN(const Tensor whole, source.CopyTo(nullptr));
  CopyElements(target, 0, static_cast<char*>(target.data()), static_cast<char*>(whole.data()));
  return absl::OkStatus();
}

absl::Status RunMemory::Do(step::Free step) {
  if (step.slot >= std::ssize(inputs_)) {
    Owned(step.slot).owner.reset();
  } else if (device_.host_memory() || stream_.borrowed()) {
    host_.Release(step.slot);
  }
  return absl::OkStatus();
}

absl::Status RunMemory::Adopt(int slot, Tensor result) {
  if (stream_.caller_device()) XF_RETURN_IF_ERROR(lease_.Use(result, /*made_by_run=*/true));
  for (size_t i = 0; i < inputs_.size(); ++i) {
    // A call may return a view of an input, whose old contents an update would take from under it.
    if (!bound_.plan().updated[i] || !MayOverlap(result, inputs_[i])) continue;
    XF_RETURN_IF_ERROR(Own(slot, FromHost(result)));
    return CopySpan(Owned(slot), result);
  }
  return Own(slot, std::move(result));
}

xf_pointer RunMemory::Address(int slot) const {
  const auto [arena, offset] = bound_.memory().slots[slot];
  const Tensor& tensor = (*this)[arena < 0 ? slot : arena];
  return {tensor.base, tensor.offset + offset};
}

bool RunMemory::FindOperands(const BoundLaunch& launch, absl::Span<const Literal> scalars,
                             LaunchOperands& operands) const {
  const auto address = [&](const Operand& operand) {
    const xf_pointer& start = places_[operand.place].address;
    return xf_pointer{start.base, start.offset + operand.offset};
  };
  bool usual = !launch.has_empty_buffer && !launch.usual.choice;
  operands.buffers.resize(launch.buffers.size());
  for (xf_pointer* next = operands.buffers.data(); const Operand& buffer : launch.buffers) {
    *next++ = address(buffer);
    usual &= places_[buffer.place].alignment == buffer.alignment;
  }
  if (launch.workspace.place >= 0) operands.workspace = address(launch.workspace);
  for (int scalar : launch.scalars) operands.scalars.push_back(scalars[scalar].bits);
  operands.stream = stream_.handle();
  operands.run_input_bytes = bound_.input_bytes();
  return usual;
}

absl::StatusOr<std::shared_ptr<const PreparedLaunch>> RunMemory::Realign(
    const BoundLaunch& launch, const LaunchOperands& operands) const {
  Alignments alignments;
  for (size_t i = 0; i < launch.buffers.size(); ++i) {
    const DType dtype = bound_.layout(launch.launch->buffers[i]).dtype;
    alignments.push_back(AlignmentOf(operands.buffers[i], dtype, &device_));
  }
  if (alignments == launch.usual.alignments) return nullptr;
  const Blocking blocking(host_);
  const ForkGuard guard;
  return bound_.Realign(launch, alignments);
}

absl::StatusOr<xf_pointer> RunMemory::StandInFor(int slot) {
  // A load that does not vary along an empty axis may be hoisted out of it, so it needs memory.
  Tensor layout = bound_.layout(slot);
  for (int64_t& size : layout.sizes) size = std::max<int64_t>(size, 1);
  XF_ASSIGN_OR_RETURN(stand_ins_.emplace_back(), Scratch(layout));
  return xf_pointer{stand_ins_.back().base, stand_ins_.back().offset};
}

absl::StatusOr<Tensor> RunMemory::Arena(int64_t bytes) {
  if (bound_.plan().offloaded) return Scratch({DType::kU8, {bytes}, {1}});
  Device* const device = stream_.caller_device();
  absl::StatusOr<Tensor> arena = host_.AllocateArena(bytes, device);
  if (device && arena.ok()) XF_RETURN_IF_ERROR(lease_.Use(*arena, /*made_by_run=*/true));
  return arena;
}

absl::StatusOr<Tensor> RunMemory::Scratch(const Tensor& layout) {
  if (!bound_.plan().offloaded) return FromHost(layout);
  return device_.pool().Empty(layout.dtype, layout.sizes, layout.strides, kDefaultStream);
}

absl::StatusOr<xf_pointer> RunMemory::LargerWorkspace(int64_t bytes) {
  if (workspaces_.empty() || workspaces_.back().sizes[0] < bytes) {
    XF_ASSIGN_OR_RETURN(Tensor larger, Scratch({DType::kU8, {bytes}, {1}}));
    workspaces_.push_back(std::move(larger));
  }
  return xf_pointer{workspaces_.back().base, workspaces_.back().offset};
}

absl::StatusOr<Tensor> RunMemory::FromHost(const Tensor& layout) {
  Device* const device = stream_.caller_device();
  absl::StatusOr<Tensor> tensor =
      host_.Allocate(layout.dtype, layout.sizes, layout.strides, device);
  if (device && tensor.ok()) XF_RETURN_IF_ERROR(lease_.Use(*tensor, /*made_by_run=*/true));
  return tensor;
}

absl::Status RunMemory::CopySpan(const Tensor& to, const Tensor& from) {
  if (stream_.caller_device()) {
    return stream_.Copy({to.base, to.offset}, {from.base, from.offset}, from.span_bytes());
  }
  std::memcpy(to.data(), from.data(), from.span_bytes());
  return absl::OkStatus();
}

}  // namespace crossfuse
