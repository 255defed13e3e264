// One run's memory: the tensors in its slots, and its arenas.
#pragma once

#include <vector>

#include "absl/container/fixed_array.h"
#include "runtime/memory_pool.h"
#include "runtime/run_stream.h"

namespace crossfuse {

class RunMemory {
 public:
  RunMemory(const BoundPlan& bound, absl::Span<const Tensor> inputs, RunStream& stream);

  absl::Status Begin();
  // After the run's last launch and wait.
  absl::Status End();

  const Tensor& layout(int slot) const { return bound_.layout(slot); }
  bool IsInput(int slot) const { return slot < std::ssize(inputs_); }
  // Of a slot that is not in an arena.
  const Tensor& operator[](int slot) const {
    return slot < std::ssize(inputs_) ? inputs_[slot] : owned_[bound_.memory().owners[slot]];
  }

  absl::Status Do(step::Allocate step);
  absl::Status Do(step::Reuse step);
  absl::Status Do(step::View step);
  absl::Status Do(step::Upload step);
  absl::Status Do(step::Download step);
  absl::Status Do(step::Free step);
  // Puts what a call returned in its slot.
  absl::Status Adopt(int slot, Tensor result);

  struct Place {
    xf_pointer address;
    int32_t alignment;
  };
  const Place& place(int index) const { return places_[index]; }
  // Fills in all that needs no help from the host. False if the usual variant cannot take that.
  bool FindOperands(const BoundLaunch& launch, absl::Span<const Literal> scalars,
                    LaunchOperands& operands) const;
  // The launch for operands that are aligned otherwise than usual, or else null.
  absl::StatusOr<std::shared_ptr<const PreparedLaunch>> Realign(
      const BoundLaunch& launch, const LaunchOperands& operands) const;
  // Memory for a slot that has no elements.
  absl::StatusOr<xf_pointer> StandInFor(int slot);
  // Memory that only kernels touch.
  absl::StatusOr<Tensor> Scratch(const Tensor& layout);

  // A workspace for a variant that needs more than the usual one. It lasts until the run ends.
  absl::StatusOr<xf_pointer> LargerWorkspace(int64_t bytes);

 private:
  Tensor& Owned(int slot) { return owned_[bound_.memory().owners[slot]]; }
  absl::Status Own(int slot, absl::StatusOr<Tensor> tensor);
  void Locate(int slot);
  xf_pointer Address(int slot) const;
  absl::StatusOr<Tensor> Arena(int64_t bytes);
  absl::StatusOr<Tensor> FromHost(const Tensor& layout);
  absl::Status CopySpan(const Tensor& to, const Tensor& from);

  const BoundPlan& bound_;
  const absl::Span<const Tensor> inputs_;
  RunStream& stream_;
  Device& device_;
  Host& host_;
  absl::InlinedVector<Tensor, 8> owned_;  // The slots that are neither inputs nor in an arena.
  absl::FixedArray<Place, 32> places_;
  MemoryPool::Lease lease_;
  std::vector<Tensor> stand_ins_;  // For empty tensors.
  std::vector<Tensor> workspaces_;
};

}  // namespace crossfuse
