// Running a stretch of consecutive launches by one call of the plugin's replay extension.
//
// A run takes its memory as it always does, so addresses may differ from those that were recorded.
// Only the launches that use a changed address or scalar are updated:
//
//   recorded   exp(t0, a0)  sum(a0, a0 + 256)  div(a0, a0 + 256, t3)
//   this run   has another t3, so the third launch is updated, and all three start as one
//
// An allocator tends to cycle through a few sets of addresses, so a few recordings are kept.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "runtime/prepared_launch.h"

namespace crossfuse {

// Thread-safe.
class Replay {
 public:
  // Whether the device has the extension.
  static bool IsOffered(const Device& device);
  // Gives a Replay to the first launch of each stretch of `steps` that is worth one.
  static void Attach(absl::Span<const Step> steps, absl::Span<BoundLaunch> launches,
                     xf_replay_mode mode);

  Replay(std::vector<const BoundLaunch*> launches, xf_replay_mode mode);

  int size() const { return static_cast<int>(launches_.size()); }
  // False if it has done nothing, and the run must make the launches one by one. It sets
  // `updating` if a launch that writes to an input may have begun.
  absl::StatusOr<bool> Run(RunMemory& memory, RunStream& stream, absl::Span<const Literal> scalars,
                           bool& updating);

 private:
  // Something that may differ between runs, and the positions of the launches that take it.
  struct Variable {
    enum class Kind : uint8_t { kPlace, kScalar, kChecks } kind;
    int index;
    int32_t alignment = 0;  // A place's, as the launches were prepared for it.
    std::vector<int> users;
  };
  using Value = std::pair<uint64_t, uint64_t>;
  using Values = absl::InlinedVector<Value, 32>;
  struct Recording {
    std::shared_ptr<xf_recording> handle;
    xf_stream stream;
    Values values;
  };
  struct Context;

  bool KeepsKernels(const Context& run, const Variable& place) const;
  absl::StatusOr<bool> Read(const Context& run, Values& values) const;
  absl::Status Gather(const Context& run, int position, LaunchOperands& operands) const;
  int CountChanges(const Recording& recording, const Values& values) const;
  absl::Status Record(const Context& run, const Values& values);
  absl::Status Update(const Context& run, const Values& values, Recording& recording);
  absl::Status Provide(const Context& run, const Values& values);

  const std::vector<const BoundLaunch*> launches_;
  const xf_replay_extension& extension_;
  const xf_replay_mode mode_;
  std::vector<Variable> variables_;
  int first_update_ = INT32_MAX;  // The position of the first launch that writes to an input.
  LaunchInfo info_;               // Of the whole, as a graph.

  std::mutex mutex_;  // Guards the rest.
  bool has_run_ = false, refused_ = false;
  std::vector<Recording> recordings_;  // The one that was used last is first.
};

}  // namespace crossfuse
