#include "kit.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "crossfuse/device_api/status.h"
#include "files.h"

namespace crossfuse::cli {
namespace {

namespace fs = std::filesystem;

// Where the example spells its plugin's name.
std::string Rename(absl::string_view text, const std::string& name) {
  return absl::StrReplaceAll(text, {{"crossfuse_example", "crossfuse_" + name},
                                    {"crossfuse-example", "crossfuse-" + name},
                                    {"\"example\"", "\"" + name + "\""},
                                    {"add_plugin(example", "add_plugin(" + name},
                                    {"\nexample = ", "\n" + name + " = "}});
}

absl::Status CheckName(const std::string& name, const fs::path& prefix) {
  const auto is_allowed = [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '_';
  };
  if (!absl::ascii_islower(name[0]) || name.back() == '_' ||
      !std::ranges::all_of(name, is_allowed)) {
    return Invalid("'", name, "' cannot name a plugin; use lower-case letters, then also digits, ",
                   "and underscores between them");
  }
  if (fs::exists(prefix / "lib/crossfuse/plugins" / ("crossfuse_" + name + ".so"))) {
    return Invalid("Crossfuse already has a plugin called ", name);
  }
  return absl::OkStatus();
}

absl::Status NewProject(const fs::path& example, const std::string& name) {
  if (fs::exists(fs::symlink_status(name))) return Invalid(name, " already exists here");
  fs::create_directory(name);
  absl::Cleanup undo = [&] {
    std::error_code ignored;
    fs::remove_all(name, ignored);
  };
  for (fs::recursive_directory_iterator it(example), end; it != end; ++it) {
    const fs::path copy =
        name / fs::path(Rename(it->path().lexically_relative(example).string(), name));
    if (copy.filename() == "__pycache__") {  // pip compiles every module that it installs.
      it.disable_recursion_pending();
    } else if (it->is_directory()) {
      fs::create_directory(copy);
    } else {
      XF_ASSIGN_OR_RETURN(const FileContents file, ReadFile(it->path()));
      if (!(std::ofstream(copy) << Rename(file.bytes, name) << std::flush)) {
        return Invalid("cannot write ", copy.string());
      }
    }
  }
  std::move(undo).Cancel();
  absl::PrintF(
      "Made the folder %1$s, with a plugin that works. To build and test it:\n\n"
      "  cd %1$s\n  cmake -B build && cmake --build build\n"
      "  crossfuse conformance --plugin build/crossfuse_%1$s.so --quick\n",
      name);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> Kit(const KitOptions& options) try {
  const fs::path prefix = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  const fs::path example = prefix / "share/crossfuse/example";
  if (!fs::exists(example)) {
    return Invalid(prefix.string(), " has no kit; install Crossfuse with pip or `cmake --install`");
  }
  if (options.name.empty()) {
    absl::PrintF("%s\n", prefix.string());
    return true;
  }
  XF_RETURN_IF_ERROR(CheckName(options.name, prefix));
  XF_RETURN_IF_ERROR(NewProject(example, options.name));
  return true;
} catch (const fs::filesystem_error& error) {
  return Invalid(error.path1().string(), ": ", error.code().message());
}

}  // namespace crossfuse::cli
