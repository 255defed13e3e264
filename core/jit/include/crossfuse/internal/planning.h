// What a Program would do with given arguments, found without running it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "crossfuse/device_api/kernel.h"
#include "crossfuse/program.h"

namespace crossfuse {

// The value of every symbol, after checking the arguments' types and sizes and the requirements.
absl::StatusOr<std::vector<int64_t>> BindSymbols(const Graph& graph, const Arguments& arguments);

// One launch of a plan, with what a plugin needs in order to compile it.
struct PlannedLaunch {
  LaunchInfo info;  // Without a device.
  Kernel kernel;
  std::vector<int64_t> symbols;
  std::vector<int32_t> alignments;
  std::vector<Value> nodes;  // The graph's nodes that it computes, in part or whole.
  std::string boundary;      // Why it was not fused with the launch that feeds it, if one does.
};

// The launches that a Program would make for these arguments. It needs no device, and never reads
// the tensors' memory. It plans for a plugin that has no library, and without `plugin` for the
// least that one can be. Given a `target`, it plans around the kernels that `select` refuses.
absl::StatusOr<std::vector<PlannedLaunch>> PlanLaunches(const Graph& graph,
                                                        const Arguments& arguments,
                                                        const CompileOptions& options = {},
                                                        const Plugin* plugin = nullptr,
                                                        const std::string& target = "");

}  // namespace crossfuse
