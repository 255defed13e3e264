#include "results.h"

#include "absl/strings/match.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cli {

absl::StatusOr<std::vector<std::string>> ReserveResults(const std::string& path,
                                                        const std::vector<std::string>& names,
                                                        Outputs& outputs) {
  std::vector<std::string> paths;
  if (path.empty()) return paths;
  if (absl::EndsWith(path, ".npy") && names.size() != 1) {
    return Invalid(path, " can hold one tensor, and there are ", names.size(),
                   "; name a folder or a .safetensors file");
  }
  if (absl::EndsWith(path, ".npy") || absl::EndsWith(path, ".safetensors")) {
    paths = {path};
  } else {
    XF_RETURN_IF_ERROR(outputs.ReserveFolder(path));
    for (const std::string& name : names) paths.push_back(absl::StrCat(path, "/", name, ".npy"));
  }
  for (const std::string& file : paths)
    XF_RETURN_IF_ERROR(outputs.Reserve(file, FileKind::kTensors));
  return paths;
}

Outputs::Files EncodeResults(const std::vector<std::string>& paths, const NamedTensors& results) {
  Outputs::Files files;
  for (size_t i = 0; i < paths.size(); ++i) {
    files.emplace_back(paths[i], absl::EndsWith(paths[i], ".npy") ? EncodeNpy(results[i].second)
                                                                  : EncodeSafetensors(results));
  }
  return files;
}

}  // namespace crossfuse::cli
