// The replay extension: launches as a list of prepared calls, or as one chain in a HIP graph.
#pragma once

#include "executable.h"

namespace crossfuse::hip {

class HipRecorder final : public plugin::Recorder {
 public:
  explicit HipRecorder(const Context& context) : context_(context) {}

  absl::StatusOr<std::unique_ptr<plugin::Recording>> Record(
      xf_replay_mode mode, absl::Span<const plugin::RecordedLaunch> launches) override;

 private:
  const Context& context_;
};

}  // namespace crossfuse::hip
