// A loaded kernel: prepares launch records, and runs their tiles on the host's threads.
#pragma once

#include <memory>
#include <string>

#include "crossfuse/device_api/plugin.h"
#include "runtime/run.h"
#include "runtime/streams.h"

namespace crossfuse::cpu {

// An artifact that is linked into this process, and is freed with this object.
class Library {
 public:
  virtual ~Library() = default;
  virtual absl::StatusOr<void*> Find(const std::string& symbol) const = 0;
};

class Executable final : public plugin::Executable {
 public:
  static absl::StatusOr<std::unique_ptr<Executable>> Load(const xf_host& host, const Kernel& kernel,
                                                          std::unique_ptr<Library> library,
                                                          LaunchTable table);
  Executable(const xf_host& host, const Kernel& kernel, std::unique_ptr<Library> library,
             LaunchTable table);

  size_t buffer_count() const { return code_.buffers; }
  size_t scalar_count() const { return scalar_count_; }
  static const Needs& NeedsOf(const xf_launch_args& args);

  absl::StatusOr<plugin::Prepared> Prepare(absl::Span<const int64_t> symbols) const override;
  absl::Status Launch(const xf_launch_args& args) const override;
  // Goes through the steps of a launch that is not led, at that position among a team's.
  void TakePart(const xf_launch_args& args, int32_t position, Outcome& outcome,
                Member& member) const;
  // What that member would read first, where it is known.
  Streams FirstStreams(const xf_launch_args& args, Outcome& outcome, Member& member) const;
  // The error of a launch whose check has failed, which it also writes to that check's record.
  absl::Status Report(const xf_launch_args& args, const Outcome& outcome) const;

 private:
  absl::Status FindFunctions();

  const xf_host& host_;
  const std::unique_ptr<Library> library_;
  Code code_;
  const LaunchTable& table_ = code_.table;
  const size_t scalar_count_;
  std::vector<uint32_t> fault_kinds_;  // For each check.
};

absl::Status NoScratch(int64_t bytes);

}  // namespace crossfuse::cpu
