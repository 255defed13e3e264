// What lets a Program run at any sizes on kernels that were compiled ahead of time.
//
// A Program otherwise plans for the first call of each signature, and has a variant selected for
// each call's sizes. Here the plans are a fixed few, and the last of them assumes nothing of the
// sizes. Each kernel has the variants of some sample sizes, and general ones for all other sizes.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/program.h"

namespace crossfuse {

struct PrecompiledVariant {
  std::string description, variant;
  // What it was selected for.
  std::vector<int64_t> symbols;
  std::vector<int32_t> alignments;
  bool general = false;  // It is valid at all sizes, and at greater alignments.
};

// Enough to make the same plan again.
struct PrecompiledPlan {
  std::vector<int64_t> sizes;        // The graph's symbols. It serves the calls of their signature,
  bool general = false;              // or else all calls.
  bool library = false;              // It is for devices that have the vendor's library.
  std::vector<std::string> refused;  // The descriptions that it was planned around.
  std::vector<PrecompiledVariant> variants;
};

struct Precompiled {
  std::string target;  // That the variants were selected for. The device can run its kernels.
  // The layouts of the graph's last inputs. Those before them are the caller's, and row-major.
  std::vector<Tensor> fixed;
  std::vector<PrecompiledPlan> plans;
};

// Gives the plans and the variants to compile. It needs no device. `refused` has the descriptions
// that have turned out not to compile.
absl::StatusOr<std::vector<PrecompiledPlan>> PlanAhead(
    const Graph& graph, absl::Span<const Tensor> fixed, absl::Span<const int64_t> example,
    const Plugin& plugin, const std::string& target, const std::set<std::string>& refused);

}  // namespace crossfuse
