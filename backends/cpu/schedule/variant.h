// The variant key: the symbols that are taken as constants, a schedule for each section with dots,
// and one for each section and piece. For example "fixed symbols=1 values=8; along order=0,1
// lanes=8 tail=8 keep; map order=0 lanes=32 tail=8".
#pragma once

#include <string>
#include <vector>

#include "schedule/contraction/decompose.h"
#include "schedule/machine_model.h"
#include "schedule/schedule.h"

namespace crossfuse::cpu {

// The best key, followed with `alternatives` by the others that are worth timing.
absl::StatusOr<std::vector<std::string>> RankVariants(const MachineModel& machine,
                                                      const Kernel& kernel,
                                                      absl::Span<const int64_t> symbols,
                                                      bool alternatives);

// A key that is valid for all sizes, and suits the typical ones.
absl::StatusOr<std::string> GeneralVariant(const MachineModel& machine, const Kernel& kernel,
                                           absl::Span<const int64_t> typical);

// The code for a section. Sections that differ only in their buffers, as an optimizer's do, share
// it.
struct Routine {
  Kernel kernel;  // One normalized section, with only the buffers that it uses.
  Schedule schedule;
};

struct RoutineCall {
  uint32_t routine = 0;
  std::vector<uint32_t> buffers;  // For each of the routine's, its number in the whole kernel.
};

struct ScheduledKernel {
  std::vector<Routine> routines;
  std::vector<RoutineCall> calls;  // One for each part of the Decomposition.
  std::vector<Microkernel> microkernels;
  LaunchTable table;  // The Decomposition's.
};

// Refuses a key that is malformed, or not legal for this kernel.
absl::StatusOr<ScheduledKernel> ApplyVariant(const Target& target, const Kernel& kernel,
                                             absl::string_view variant);

}  // namespace crossfuse::cpu
