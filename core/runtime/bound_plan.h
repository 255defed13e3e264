// A plan with the sizes of one call filled in. It is what a warm call looks up and runs.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "compiler/plan.h"
#include "crossfuse/program.h"
#include "runtime/checks.h"
#include "runtime/prepared_launch.h"

namespace crossfuse {

// What a plugin is told of a tensor's address. Few classes keep the variants few.
int32_t AlignmentOf(const Tensor& tensor);

struct BoundLaunch {
  std::vector<int64_t> symbols;
  std::vector<Tensor> matrices;  // The layouts of Launch::matrices.
  bool idle = false;             // It would store nothing.
  bool updates = false;          // It writes to an input.
  LaunchChecks checks;
  // Its alignments are those of the first call.
  PreparedLaunch usual;
};

class BoundPlan {
 public:
  // `symbols` are the graph's, and `plan_symbols` the plan's. Compiles nothing.
  static absl::StatusOr<std::unique_ptr<BoundPlan>> Bind(std::shared_ptr<const Plan> plan,
                                                         std::vector<int64_t> symbols,
                                                         absl::Span<const int64_t> plan_symbols,
                                                         absl::Span<const Tensor> inputs);
  absl::Status Compile(Device& device, const CompileOptions& options);
  // Gives each launch its checks, with messages from the labels of the graph that was planned.
  absl::Status DescribeChecks(const Graph& graph, Device& device);

  const Plan& plan() const { return *plan_; }
  const std::vector<int64_t>& symbols() const { return symbols_; }
  // A slot's type, sizes and strides. Its offset is a view's, in elements.
  const Tensor& layout(int slot) const { return layouts_[slot]; }
  const BoundLaunch& launch(int index) const { return launches_[index]; }
  int check_count() const { return check_count_; }  // Of all launches.

  // The same launch, for alignments other than its usual ones. It may have to compile.
  absl::StatusOr<std::shared_ptr<const PreparedLaunch>> Realign(Device& device, int index,
                                                                const Alignments& alignments) const;

 private:
  absl::Status Prepare(Device& device, absl::Span<const int> indices,
                       absl::Span<PreparedLaunch* const> targets) const;

  std::shared_ptr<const Plan> plan_;
  std::vector<int64_t> symbols_;
  std::vector<Tensor> layouts_;
  std::vector<BoundLaunch> launches_;
  int check_count_ = 0;
  CompileOptions options_;
  mutable std::mutex mutex_;
  mutable std::vector<std::vector<std::shared_ptr<const PreparedLaunch>>> realigned_;
};

}  // namespace crossfuse
