#include "absl/strings/str_format.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/kernel_cache.h"
#include "outputs.h"

namespace crossfuse::cli {

absl::StatusOr<bool> Cache(const CacheOptions& options) {
  Outputs outputs;
  XF_RETURN_IF_ERROR(outputs.Reserve(options.json, FileKind::kJson));
  XF_ASSIGN_OR_RETURN(const KernelCacheUsage usage, MeasureKernelCache(options.clear));
  const CacheReport report{.directory = KernelCacheDirectory(),
                           .kernels = usage.kernels,
                           .choices = usage.choices,
                           .bytes = usage.bytes,
                           .limit_bytes = KernelCacheLimit(),
                           .cleared = options.clear};
  if (report.directory.empty()) {
    absl::PrintF("no kernels are kept on disk; set CROSSFUSE_CACHE_DIR to keep them\n");
  } else {
    absl::PrintF("%s: %s%s, %s, %s of at most %s\n", report.directory,
                 options.clear ? "removed " : "", Plural(report.kernels, "kernel"),
                 Plural(report.choices, "tuning choice"), FormatBytes(report.bytes),
                 FormatBytes(report.limit_bytes));
  }
  XF_RETURN_IF_ERROR(outputs.Write(options.json, CacheJson(report)));
  return true;
}

}  // namespace crossfuse::cli
