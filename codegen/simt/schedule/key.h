// A whole kernel's schedule, and its variant key.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "simt/kinds/kinds.h"

namespace crossfuse::simt {

// What the generated code knows of the device.
struct DeviceShape {
  static constexpr absl::string_view kName = "device";
  int subgroup_width = 32;
  int compute_units = 1;

  void VisitFields(FieldVisitor visit);
};

struct Schedule {
  DeviceShape device;
  std::vector<SectionSchedule> sections;
};

std::string ToString(const Schedule& schedule);
// Refuses a key that is malformed, or that the emitter could not follow for this kernel. Whether it
// suits the sizes is up to whoever chose it.
absl::StatusOr<Schedule> ParseSchedule(absl::string_view key, const Kernel& kernel);

}  // namespace crossfuse::simt
