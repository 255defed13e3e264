// One run's memory: the tensors in its slots, and its workspace.
#pragma once

#include <vector>

#include "runtime/memory_pool.h"
#include "runtime/run_stream.h"

namespace crossfuse {

class RunMemory {
 public:
  RunMemory(const BoundPlan& bound, absl::Span<const Tensor> inputs, RunStream& stream);

  absl::Status Begin();
  // After the run's last launch and wait.
  absl::Status End();

  const Tensor& operator[](int slot) const {
    return slot < std::ssize(inputs_) ? inputs_[slot] : owned_[slot - inputs_.size()];
  }

  absl::Status Do(step::Allocate step);
  absl::Status Do(step::Reuse step);
  absl::Status Do(step::View step);
  absl::Status Do(step::Upload step);
  absl::Status Do(step::Download step);
  absl::Status Do(step::Free step);
  // Puts what a call returned in its slot.
  absl::Status Adopt(int slot, Tensor result);

  // What a kernel is given for the slot, until the next call of this.
  absl::StatusOr<const Tensor*> ForKernel(int slot);
  // Memory that only kernels touch.
  absl::StatusOr<Tensor> Scratch(const Tensor& layout);

  // Launches run one after another, so they share one workspace, which grows as they ask.
  absl::StatusOr<xf_pointer> Workspace(int64_t bytes);
  void ReleaseWorkspace();

 private:
  Tensor& Owned(int slot) { return owned_[slot - inputs_.size()]; }
  absl::StatusOr<Tensor> FromHost(const Tensor& layout);
  absl::Status CopySpan(const Tensor& to, const Tensor& from);

  const BoundPlan& bound_;
  const absl::Span<const Tensor> inputs_;
  RunStream& stream_;
  Device& device_;
  Host& host_;
  absl::InlinedVector<Tensor, 8> owned_;  // The slots that follow the inputs.
  MemoryPool::Lease lease_;
  std::vector<Tensor> stand_ins_;  // For empty tensors.
  xf_pointer workspace_ = {};
  std::shared_ptr<void> workspace_owner_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace crossfuse
