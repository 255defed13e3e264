// Runs one case on a device, and decides whether what happened is correct.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "crossfuse/conformance/case.h"
#include "crossfuse/internal/planning.h"
#include "crossfuse/program.h"

namespace crossfuse::conformance {

enum class Outcome : uint8_t {
  kPass,
  kFail,
  kCrash,
  kTimeout,
  kInvalid,  // The reference cannot run the case, so the fault is not the device's.
  kUnsupported,
  kExpectedFailure,
  kUnexpectedPass,
  kOutOfMemory,  // On the host or the device.
};

absl::string_view Name(Outcome outcome);
bool IsFailure(Outcome outcome);
// A failure that does not show the device to be wrong.
bool IsUnjudged(Outcome outcome);

// The elements of outputs and updated inputs, by how tightly the judge could pin them down.
struct Coverage {
  int64_t exact = 0;
  int64_t bounded = 0;
  int64_t unconstrained = 0;  // Such as the quotient by a sum that may be zero.

  void operator+=(const Coverage& other) {
    exact += other.exact;
    bounded += other.bounded;
    unconstrained += other.unconstrained;
  }
};

struct Verdict {
  Outcome outcome = Outcome::kPass;
  std::string message;
  int launches = 0;  // The most in any round.
  Coverage coverage;
  double seconds = 0;
};

// Each round runs twice, on fenced memory with two different poisons. It passes if every element is
// within its bounds, layouts are right, nothing else in memory changed, and the two runs agree.
// This happens in the calling process; a Runner survives a plugin that crashes. With `general`, a
// case that has symbols runs on the plugin's general variants, which were selected for other sizes.
Verdict Judge(const Case& c, Device& device, bool general = false);

// Compiles launches with their source, for a person to read. It passes by the kernel cache, and
// compiles each distinct kernel once.
class LaunchCompiler {
 public:
  LaunchCompiler(const Plugin& plugin, std::string target)
      : plugin_(&plugin), target_(std::move(target)) {}

  const std::string& target() const { return target_; }
  absl::StatusOr<CompiledKernel> Compile(const PlannedLaunch& launch);

 private:
  const Plugin* plugin_;
  std::string target_;
  std::map<std::pair<std::string, std::string>, CompiledKernel> done_;  // By kernel and variant.
};

}  // namespace crossfuse::conformance
