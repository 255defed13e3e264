// How a kernel description is laid over the threads of a GPU. A schedule is the plugin's variant:
// it holds every choice that depends on the sizes, the alignments or the device, so that the
// generated program depends on the description and the schedule alone.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "crossfuse/codegen/simt/program.h"
#include "crossfuse/device_api/kernel.h"
#include "simt/limits.h"

namespace crossfuse::simt {

inline constexpr int kMinBlockThreads = 128;

// A team is the threads that share one row, and a sweep is their loop over its columns.
struct Sweep {
  int team = 1;    // Under kShared and kStreamed it may be a cluster of several blocks.
  int unroll = 1;  // Vectors that a thread loads before it uses any.
  friend bool operator==(const Sweep&, const Sweep&) = default;
};

struct SectionSchedule {
  enum class Kind : uint8_t {
    kMap,        // Nothing is combined along rows; threads take consecutive vectors.
    kTranspose,  // A map in which some loads pass through a tile of shared memory.
    kRegisters,  // A team holds its row in registers: `unroll` vectors for each thread.
    kShared,     // A team loops over its row, and later passes read it from shared memory.
    kStreamed,   // A team loops over its row, and each pass reads it again.
    kSplit,      // Several blocks share a row. Each pass is a device kernel that leaves partials.
    kNoColumns,  // The rows are empty, so only row stores happen.
  };

  Kind kind = Kind::kMap;
  bool wide_indices = false;
  int threads = kBlockThreads;

  // A vector is `lanes` consecutive positions along `axis`, and neighbouring threads take
  // neighbouring vectors. The axis is -1 only at rank 0.
  int axis = -1;
  int lanes = 1;
  // For each site, how many lanes share one access, or 0 if all read the same element. The sites
  // are the loads and index instructions in order, and then the stores.
  std::vector<int> widths;
  // If not -1, rows start at any alignment. Each is cut into vectors where this site is aligned,
  // and the elements at its two ends are done one at a time.
  int peel_site = -1;
  // Strided or misaligned loads that cut their vectors out of full accesses, and those of them
  // whose first element may be anywhere in an access.
  std::vector<int> windowed_sites;
  std::vector<int> realigned_sites;

  Sweep rows;
  // A sum of exp(x - max x) is found in the pass that finds the maximum, by rescaling as it grows.
  bool online_softmax = false;
  // Column stages accumulate in registers during the pass over the rows, or else have this sweep.
  bool fuse_columns = false;
  Sweep columns;
  // The blocks that each compute unit is given, where they share out the work of leaving partials.
  int resident = 4;
  // A row's data is asked into the cache ahead of the step, pass or row that loads it.
  bool prefetch = false;

  int tile_axis = -1;  // For kTranspose, the axis along which the tiled loads are contiguous.
  std::vector<int> tiled_sites;
  int tile_side = kLargeTile;
  // For kMap with a short axis: threads take so many positions along `tile_axis` before they move
  // along any other, so that loads and stores which lie in different orders both fill cache lines.
  int tile = 1;

  friend bool operator==(const SectionSchedule&, const SectionSchedule&) = default;
};

struct Schedule {
  int subgroup_width = 32;
  int compute_units = 1;
  std::vector<SectionSchedule> sections;
  friend bool operator==(const Schedule&, const Schedule&) = default;
};

// `symbols` and `alignments` are as in xf_select_args.
Schedule ChooseSchedule(const Kernel& kernel, absl::Span<const int64_t> symbols,
                        absl::Span<const int32_t> alignments, const DeviceProperties& device);

// Schedules that are worth timing against each other. The first is ChooseSchedule's.
std::vector<Schedule> CandidateSchedules(const Kernel& kernel, absl::Span<const int64_t> symbols,
                                         absl::Span<const int32_t> alignments,
                                         const DeviceProperties& device);

// The variant key, such as "subgroup=32 units=132; map axis=1 lanes=4 unroll=2 widths=4,4".
std::string ToString(const Schedule& schedule);
// Refuses a key that is malformed, or that is not of this kernel's form.
absl::StatusOr<Schedule> ParseSchedule(absl::string_view key, const Kernel& kernel);

// `schedule` comes from ChooseSchedule or ParseSchedule for this kernel.
absl::StatusOr<Program> Generate(const Kernel& kernel, const Schedule& schedule,
                                 const Dialect& dialect);

}  // namespace crossfuse::simt
