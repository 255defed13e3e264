// Which of a model's targets a device takes its kernels from.
#include <climits>

#include "absl/strings/numbers.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/model_file.h"
#include "model/mapped_file.h"
#include "runtime/abi_call.h"

namespace crossfuse {
namespace {

// From here on, compiling for the device's own target would gain little.
constexpr int kSuitsWell = 100;

int Suitability(const SavedTarget& saved, const Device& device) {
  if (saved.plugin != device.plugin().name()) return 0;
  if (saved.target == device.target()) return INT_MAX;
  const std::string key = XF_QUERY_SUITS + saved.target;
  if (key.find('\0') != key.npos) return 0;
  int answer = 0;
  return absl::SimpleAtoi(device.Query(key.c_str()).value_or(""), &answer) ? answer : 0;
}

}  // namespace

absl::StatusOr<uint64_t> ChecksumOfFile(const std::string& path) {
  const absl::StatusOr<MappedFile> file = MapFile(path);
  XF_RETURN_IF_ERROR(WithContext(file.status(), path));
  return Checksum(file->bytes);
}

absl::StatusOr<std::string> IdentifyCompiler(const Plugin& plugin) {
  std::string build;
  const StringSink sink(build);
  if (CallAbi(plugin.name(), plugin.table().query, nullptr, XF_QUERY_BUILD, &sink).ok())
    return build;
  XF_ASSIGN_OR_RETURN(const uint64_t sum, ChecksumOfFile(plugin.path()));
  return absl::StrCat(absl::Hex(sum));
}

absl::StatusOr<SavedTarget*> ChooseTarget(std::vector<SavedTarget>& targets, const Device& device,
                                          const std::string& path) {
  const absl::StatusOr<std::string> build = IdentifyCompiler(device.plugin());
  SavedTarget* best = nullptr;
  int most = 0;
  bool has_stale = false;
  for (SavedTarget& target : targets) {
    const int suitability = Suitability(target, device);
    if (suitability <= most) continue;
    if (build.ok() && *build == target.compiler) {
      best = &target;
      most = suitability;
    } else {
      has_stale = true;
    }
  }
  if (most >= kSuitsWell) return best;  // The compiler is not even loaded.
  const absl::Status compiler = device.plugin().Fingerprint().status();
  if (compiler.ok()) return nullptr;
  if (best) return best;
  return absl::FailedPreconditionError(absl::StrCat(
      path, has_stale ? " has only another build's kernels for " : " has no kernels for ",
      device.id(), ", and they cannot be compiled here (", compiler.message(),
      ").\nWhere this release of Crossfuse is installed in full, run: crossfuse compile ", path,
      " --device ", device.plugin().name(), " --target ", device.target()));
}

}  // namespace crossfuse
