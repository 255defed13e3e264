#include "driver/profile.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

namespace crossfuse::cudasim {
namespace {

constexpr int kProfileVersion = 1;

std::string Json(const Counters::Global& global) {
  std::string widths;
  for (size_t i = 0; i < global.bytes_by_width.size(); ++i) {
    if (global.bytes_by_width[i] == 0) continue;
    widths +=
        StrFormat(R"(%s"%d": %.0f)", widths.empty() ? "" : ", ", 1 << i, global.bytes_by_width[i]);
  }
  return StrFormat(R"({"requests": %.0f, "sectors": %.0f, "efficient_sectors": %.0f, )"
                   R"("traffic_bytes": %.0f, "bytes_by_width": {%s}})",
                   global.requests, global.sectors, global.efficient_sectors, global.traffic_bytes,
                   widths);
}

}  // namespace

void AppendProfile(const std::string& path, const LoadedFunction& function, const Launch& launch,
                   int blocks_per_multiprocessor, const Counters& counters) {
  const uint64_t blocks = Volume(launch.grid);
  const double resident = std::min<double>(blocks_per_multiprocessor,
                                           static_cast<double>(blocks) / launch.multiprocessors);
  const size_t warps = blocks_per_multiprocessor * launch.warps_per_block();
  const std::string line = StrFormat(
      R"({"version": %d, "kernel": "%s", "blocks": %lu, "counted_blocks": %lu, "threads": %lu, )"
      R"("cluster": %lu, "registers": %d, "stack_bytes": %d, "shared_bytes": %u, )"
      R"("occupancy_percent": %zu, "instructions": %.0f, "tensor_core_products": %.0f, )"
      R"("read": %s, "written": %s, )"
      R"("shared_requests": %.0f, "bank_conflicts": %.0f, "bytes_in_flight_per_sm": %.0f})"
      "\n",
      kProfileVersion, function.kernel.name, blocks, counters.counted_blocks, Volume(launch.block),
      Volume(launch.cluster), function.registers, function.stack_bytes,
      function.kernel.static_shared_bytes + launch.dynamic_shared_bytes,
      100 * warps * kLanes / TheDriver().model.threads_per_multiprocessor, counters.instructions,
      counters.tensor_core_products, Json(counters.read), Json(counters.written),
      counters.shared_requests, counters.bank_conflicts,
      counters.bytes_in_flight_per_block * resident);
  std::FILE* const file = std::fopen(path.c_str(), "ae");
  const bool written = file != nullptr && std::fputs(line.c_str(), file) >= 0;
  if (file == nullptr || std::fclose(file) != 0 || !written) {
    Fail(CUDA_ERROR_UNKNOWN, "cannot write the profile %s: %s", path, std::strerror(errno));
  }
}

}  // namespace crossfuse::cudasim
