// A plan with the sizes of one call filled in. It is what a warm call looks up and runs.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "plan/plan.h"
#include "runtime/memory_plan.h"
#include "runtime/prepared_launch.h"

namespace crossfuse {

class BoundPlan {
 public:
  // Checks the inputs' layouts and the plan's regions at these values of its symbols. It needs no
  // device, and never reads the tensors' memory.
  static absl::StatusOr<std::unique_ptr<BoundPlan>> Bind(std::shared_ptr<const Plan> plan,
                                                         absl::Span<const int64_t> symbols,
                                                         absl::Span<const Tensor> inputs);
  // Makes every launch ready to run on the device. If the result is Unimplemented, `refused` lists
  // the launches that the device does not support. With `as_graphs`, stretches of launches start as
  // one if the device can do that.
  absl::Status Load(Device& device, Preparer prepare = PrepareLaunches,
                    std::vector<int>* refused = nullptr, bool as_graphs = false);
  void SetOrigin(int launch, LaunchOrigin origin) { launches_[launch].origin = std::move(origin); }

  const Plan& plan() const { return *plan_; }
  Device& device() const { return *device_; }
  // Once it is loaded: the steps to run, which leave out empty launches, and where temporaries lie.
  const MemoryPlan& memory() const { return memory_; }
  const std::vector<int64_t>& call_symbols() const { return call_symbols_; }
  // A slot's type, sizes and strides. Its offset is a view's, in elements.
  const Tensor& layout(int slot) const { return layouts_[slot]; }
  // Of an input, an arena, or a slot with memory of its own: see Operand.
  int PlaceOf(int slot) const {
    return slot < plan_->inputs ? slot : plan_->inputs + memory_.owners[slot];
  }
  // Whether the tensor has that type and those sizes, and the strides that matter.
  bool Fits(int slot, const Tensor& tensor) const;
  const BoundLaunch& launch(int index) const { return launches_[index]; }
  int64_t input_bytes() const { return input_bytes_; }  // About how many a run reads.
  int check_count() const { return check_count_; }      // Of all launches.

  // The same launch, for alignments other than its usual ones. It may have to compile.
  absl::StatusOr<std::shared_ptr<const PreparedLaunch>> Realign(const BoundLaunch& launch,
                                                                const Alignments& alignments) const;

 private:
  void PlaceOperands();

  std::shared_ptr<const Plan> plan_;
  Device* device_ = nullptr;
  Preparer prepare_;
  std::vector<Step> steps_;
  MemoryPlan memory_;
  std::vector<int64_t> call_symbols_;
  std::vector<Tensor> layouts_;
  std::vector<BoundLaunch> launches_;
  int check_count_ = 0;
  int64_t input_bytes_ = 0;
  mutable std::mutex mutex_;
  mutable std::vector<std::vector<std::shared_ptr<const PreparedLaunch>>> realigned_;
};

}  // namespace crossfuse
