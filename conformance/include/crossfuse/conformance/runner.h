// Judges cases in child processes, so that a crash or a hang costs one case.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "crossfuse/conformance/judge.h"

namespace crossfuse::conformance {

struct RunnerOptions {
  std::string device;  // "PLUGIN:INDEX". If empty, the first of `plugin`, or else the CPU.
  std::string plugin;  // A plugin's file, in place of searching for one.
  int jobs = 1;
  double timeout_seconds = 120;  // For each case; ten times as long for one of the full tier.
  bool general = false;          // As for Judge.
};

struct DeviceSummary {
  std::string id, name, target, plugin_path, fingerprint;
  bool simulated = false;
};

struct ModelVerdict {
  Verdict verdict;  // The first wrong kernel's, or else the whole model's.
  // The smallest case that is known to fail: that kernel's, or else the model.
  std::optional<Case> culprit;
};

// The children are forked, so the calling process must not have started threads or opened a driver.
class Runner {
 public:
  // Fails if the device cannot be opened.
  static absl::StatusOr<std::unique_ptr<Runner>> Create(const RunnerOptions& options);
  ~Runner();

  const DeviceSummary& device() const { return device_; }

  // Judges make(0) to make(count - 1), and calls `done` as each ends, in any order. If that returns
  // false, no more are started.
  void Run(int64_t count, absl::FunctionRef<Case(int64_t)> make,
           absl::FunctionRef<bool(int64_t, const Verdict&)> done);
  Verdict Run(const Case& c);
  // Judges each of its KernelCases, and then the whole.
  ModelVerdict RunModel(const Case& model);
  // The source that the plugin generates for the case's first round, or nothing if it fails to.
  std::string Code(const Case& c);

 private:
  class Worker;
  explicit Runner(RunnerOptions options);

  RunnerOptions options_;
  DeviceSummary device_;
  std::vector<Worker> workers_;
};

// The device that the options name, opened in this process.
absl::StatusOr<Device*> OpenDevice(const RunnerOptions& options);
DeviceSummary Summarize(const Device& device);

}  // namespace crossfuse::conformance
