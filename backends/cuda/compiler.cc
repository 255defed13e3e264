#include "compiler.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "toolkit.h"

namespace crossfuse::cuda {
namespace {

using absl::StrCat;

constexpr const char* kLibraryNames[] = {"libnvrtc.so.13", "libnvrtc.so.12"};

// The greatest number in the log that `unit` follows.
int64_t Greatest(absl::string_view log, absl::string_view unit) {
  int64_t greatest = 0;
  for (size_t end = log.find(unit); end != log.npos; end = log.find(unit, end + 1)) {
    size_t begin = end;
    while (begin > 0 && absl::ascii_isdigit(log[begin - 1])) --begin;
    int64_t value = 0;
    if (absl::SimpleAtoi(log.substr(begin, end - begin), &value)) {
      greatest = std::max(greatest, value);
    }
  }
  return greatest;
}

}  // namespace

absl::StatusOr<const Compiler*> Compiler::Get() {
  static const auto* const compiler = new absl::StatusOr<const Compiler*>(Find());
  return *compiler;
}

absl::StatusOr<const Compiler*> Compiler::Find() {
  const std::string path = Environment("CROSSFUSE_NVRTC");
  absl::StatusOr<VendorLibrary> library =
      path.empty() ? VendorLibrary::Find(ToolkitFolders("nvidia/cuda_nvrtc/lib"), kLibraryNames)
                   : VendorLibrary::Open(path);
  if (library.ok()) return Open(*std::move(library));
  if (!path.empty()) return WithContext(library.status(), "CROSSFUSE_NVRTC");
  return absl::UnavailableError(StrCat(
      "NVRTC 12 or 13 could not be loaded: ", library.status().message(),
      "; install the nvidia-cuda-nvrtc wheel, or set CROSSFUSE_NVRTC to the library's path"));
}

absl::StatusOr<const Compiler*> Compiler::Open(VendorLibrary library) {
  auto compiler = std::make_unique<Compiler>();
  library.Bind(compiler->get_version_, "nvrtcVersion");
  library.Bind(compiler->error_string_, "nvrtcGetErrorString");
  library.Bind(compiler->architecture_count_, "nvrtcGetNumSupportedArchs");
  library.Bind(compiler->architectures_, "nvrtcGetSupportedArchs");
  library.Bind(compiler->create_, "nvrtcCreateProgram");
  library.Bind(compiler->destroy_, "nvrtcDestroyProgram");
  library.Bind(compiler->compile_, "nvrtcCompileProgram");
  library.Bind(compiler->log_size_, "nvrtcGetProgramLogSize");
  library.Bind(compiler->log_, "nvrtcGetProgramLog");
  library.Bind(compiler->cubin_size_, "nvrtcGetCUBINSize");
  library.Bind(compiler->cubin_, "nvrtcGetCUBIN");
  XF_RETURN_IF_ERROR(library.status());

  int major = 0, minor = 0;
  compiler->get_version_(&major, &minor);
  compiler->release_ = 100 * major + minor;
  // NVRTC opens its builtins by name alone and has no run path, so it only finds the file that lies
  // beside it if that is loaded already.
  VendorLibrary::Open(StrCat(library.folder(), "/libnvrtc-builtins.so.", major, ".", minor))
      .IgnoreError();
  compiler->version_ = StrCat("NVRTC ", major, ".", minor, ", ", library.Stamp());
  return compiler.release();
}

// A GPU also runs the cubins of earlier GPUs of its generation, which an older NVRTC may know.
absl::StatusOr<int> Compiler::NearestArchitecture(int architecture) const {
  int count = 0;
  architecture_count_(&count);
  std::vector<int> known(count);
  architectures_(known.data());
  for (int nearest = architecture; nearest / 10 == architecture / 10 && nearest > 0; --nearest) {
    if (std::ranges::count(known, nearest) != 0) return nearest;
  }
  return Invalid("NVRTC ", release_ / 100, ".", release_ % 100, " cannot compile for sm_",
                 architecture, "; it knows sm_", absl::StrJoin(known, ", sm_"));
}

absl::StatusOr<Cubin> Compiler::Compile(const std::string& source, int architecture,
                                        const Numerics& numerics) const {
  XF_ASSIGN_OR_RETURN(architecture, NearestArchitecture(architecture));
  const std::string target = StrCat("--gpu-architecture=sm_", architecture);
  // With -lineinfo the cubin keeps its PTX, for profilers and simulators; the code is the same.
  std::vector<const char*> options = {
      target.c_str(),       "--std=c++17",        "-lineinfo",
      "--disable-warnings", "--ptxas-options=-v", numerics.fast ? "--fmad=true" : "--fmad=false"};
  // NVRTC's own cache would open the driver, and would hide the report of ptxas.
  if (release_ >= 1209) options.push_back("--no-cache");

  const auto failure = [&](nvrtcResult result, absl::string_view log) {
    return absl::InternalError(StrCat("NVRTC failed with ", error_string_(result), "\n", log));
  };
  nvrtcProgram program = nullptr;
  nvrtcResult result = create_(&program, source.c_str(), "crossfuse.cu", 0, nullptr, nullptr);
  if (result != NVRTC_SUCCESS) return failure(result, "");
  const std::unique_ptr<nvrtcProgram, decltype(destroy_)> owner(&program, destroy_);

  result = compile_(program, static_cast<int>(options.size()), options.data());
  size_t size = 0;
  std::string log;
  if (log_size_(program, &size) == NVRTC_SUCCESS && size > 0) {
    log.resize(size);
    log_(program, log.data());
    log.pop_back();
  }
  Cubin cubin = {.registers = Greatest(log, " registers"),
                 .spill_bytes = Greatest(log, " bytes spill stores"),
                 .shared_bytes = Greatest(log, " bytes smem")};
  if (result == NVRTC_SUCCESS) result = cubin_size_(program, &size);
  if (result == NVRTC_SUCCESS) {
    cubin.bytes.resize(size);
    result = cubin_(program, cubin.bytes.data());
  }
  if (result != NVRTC_SUCCESS) return failure(result, log);
  return cubin;
}

}  // namespace crossfuse::cuda
