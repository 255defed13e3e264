// How long each launch of a program takes, and how long it would at the device's best rates.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "crossfuse/internal/tracer.h"
#include "crossfuse/program.h"

namespace crossfuse {

struct TimedLaunch {
  LaunchInfo info;
  LaunchOrigin origin;
  Kernel kernel;  // Empty for a library's.
  std::vector<int64_t> symbols;
  // Launches of one run that have the same kernel and sizes share a measurement. There is none on
  // a simulator, or if the launch cannot be repeated: for lack of room, or because it would then
  // fail a check.
  std::optional<double> seconds;
};

// Runs the graph once, with a generated kernel for every product. All launches have a time.
// Of the host, only Call is used.
absl::StatusOr<std::vector<TimedLaunch>> TimeLaunches(const Graph& graph,
                                                      const Arguments& arguments,
                                                      const Numerics& numerics, Device& device,
                                                      Host* host = nullptr);

// The least time that a launch could take.
struct RooflineBound {
  DType dtype = DType::kF32;  // Whose peak applies.
  double bytes = 0, operations = 0;
  double memory_seconds = 0, arithmetic_seconds = 0;  // At the device's two rates.

  double least_seconds() const { return std::max(memory_seconds, arithmetic_seconds); }
  const char* limit() const {
    return memory_seconds >= arithmetic_seconds ? "memory" : "arithmetic";
  }
};

// A device's best rates. Each is measured with generated kernels when it is first needed.
class PeakRates {
 public:
  explicit PeakRates(Device& device) : device_(&device) {}

  absl::StatusOr<RooflineBound> Bound(const TimedLaunch& launch);

  // Those measured so far. Bytes are those read and those written.
  double bytes_per_second() const { return bytes_per_second_; }
  const std::map<DType, double>& operations_per_second() const { return operations_per_second_; }

 private:
  Device* device_;
  double bytes_per_second_ = 0, fma_rate_ = 0;
  std::map<DType, double> operations_per_second_;
};

}  // namespace crossfuse
