#include <filesystem>
#include <fstream>

#include "absl/strings/str_format.h"
#include "commands.h"
#include "console.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/kernel_cache.h"
#include "files.h"

namespace crossfuse::cli {
namespace {

namespace fs = std::filesystem;

// The folder is the user's choice and may hold other things, so a name is not proof enough.
bool IsEntry(const fs::directory_entry& file) {
  std::error_code error;
  if (file.path().extension() != ".kernel" || !file.is_regular_file(error)) return false;
  constexpr absl::string_view kStart = "crossfuse kernel ";
  std::string start(kStart.size(), '\0');
  std::ifstream(file.path(), std::ios::binary).read(start.data(), std::ssize(start));
  return start == kStart;
}

}  // namespace

absl::StatusOr<bool> Cache(const CacheOptions& options) {
  CacheReport report{.directory = KernelCacheDirectory(), .cleared = options.clear};
  std::error_code error;
  for (fs::directory_iterator file(report.directory, error), end; !error && file != end;
       file.increment(error)) {
    const uintmax_t bytes = IsEntry(*file) ? file->file_size(error) : 0;
    if (bytes == 0 || error) continue;  // Another process may have removed it.
    if (options.clear && !fs::remove(*file, error) && error) break;
    ++report.kernels;
    report.bytes += static_cast<int64_t>(bytes);
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return Invalid("cannot ", options.clear ? "clear " : "read ", report.directory, ": ",
                   error.message());
  }
  if (report.directory.empty()) {
    absl::PrintF("no kernels are kept on disk; set CROSSFUSE_CACHE_DIR to keep them\n");
  } else {
    absl::PrintF("%s: %s%s, %s\n", report.directory, options.clear ? "removed " : "",
                 Plural(report.kernels, "kernel"), FormatBytes(report.bytes));
  }
  XF_RETURN_IF_ERROR(WriteFile(options.json, CacheJson(report)));
  return true;
}

}  // namespace crossfuse::cli
