// What the scheduler and the emitter need to know of a device.
#pragma once

#include <string>

#include "crossfuse/codegen/simt/program.h"
#include "driver.h"

namespace crossfuse::opencl {

// As text, "opencl+f64+svm,units=2,shared=32768,subgroup=8,threads=256,parameters=1024". The
// defaults are the least that the plugin needs, all of which every full OpenCL 1.2 GPU has.
struct Target {
  static absl::StatusOr<Target> Parse(absl::string_view text);
  // What the device declares, what its driver is known to get wrong, and then the changes that
  // CROSSFUSE_OPENCL_FEATURES asks for.
  static absl::StatusOr<Target> Of(const Driver& cl, cl_device_id device);
  std::string ToString() const;

  bool emulates_subgroups() const { return !intel_shuffles && !khr_shuffles; }

  // Its shared_bytes leave out what emulated subgroups take.
  simt::DeviceProperties properties = {.subgroup_width = 8,
                                       .max_threads = simt::kBlockThreads,
                                       .shared_bytes = 32 * 1024 - simt::kExchangeBytes,
                                       .thread_words = 128};
  int parameter_bytes = 1024;

  // See simt::OpenClFeatures.
  bool f16 = false, f64 = false, atomics64 = false, rounded_division = false;
  bool intel_shuffles = false, khr_shuffles = false;
  bool svm = false;  // Memory has addresses. Otherwise a base is a cl_mem.

  // These work around a driver's faults.
  bool separate_barriers = false;  // See simt::Dialect.
  bool one_caller = false;         // Only one thread at a time may be in the driver.
  bool unoptimized = false;        // The driver is told not to optimize.
};

}  // namespace crossfuse::opencl
