// Orders a section's work into sweeps, which are the traversals of a row. A stage can run only
// after the row stages whose results it reads, so the softmax of kernel.h takes three:
//
//   sweep 0: stage 0, the maximum     sweep 1: stage 1, the sum     sweep 2: the store
//
// Work goes as early as it can, which frees its registers, with two exceptions that go last. An
// in-place store would replace what a later sweep still has to read. A scan's values exist only
// while it runs, so it shares a sweep with the stores that it feeds, which may be in place. Dots
// have loops of their own, and are in no sweep.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "crossfuse/device_api/analysis.h"

namespace crossfuse {

// The entries are numbers of stages, or of element stores. Row and column stores follow all sweeps.
struct Sweep {
  std::vector<int> row_stages;
  std::vector<int> scan_totals;  // Scans whose operands this sweep only reduces.
  std::vector<int> scans;
  std::vector<int> column_stages;
  std::vector<int> stores;
};

struct SweepOptions {
  // Rows are cut into parts that run at once, so a scan needs the totals of the parts before its
  // own from an earlier sweep.
  bool split_rows = false;
  // Otherwise column stages are left out. The caller then has to keep in-place stores from
  // replacing what those read.
  bool column_stages = true;
  // Every element store waits for the last sweep, and not only those that must.
  bool stores_last = false;
};

// There are none if the section has neither stages nor element stores.
std::vector<Sweep> AssignSweeps(const Section& section, absl::Span<const Buffer> buffers,
                                absl::Span<const Dependence> dependence, SweepOptions options = {});

// The instructions whose values these stores, or the sweep's stores and stages, read directly.
std::vector<int32_t> StoreInputs(const Section& section, absl::Span<const int> stores);
std::vector<int32_t> SweepInputs(const Section& section, const Sweep& sweep);

// For each instruction, how many of the sweeps need it. A load above 1 is read again, or kept.
std::vector<int> CountSweepsUsing(const Section& section, absl::Span<const Sweep> sweeps);

}  // namespace crossfuse
