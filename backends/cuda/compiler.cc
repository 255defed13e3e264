#include "compiler.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "target.h"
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

const absl::StatusOr<std::vector<Compiler>>& Compiler::All() {
  static const auto* const all = new absl::StatusOr<std::vector<Compiler>>(Find());
  return *all;
}

absl::StatusOr<const Compiler*> Compiler::For(int architecture) {
  XF_RETURN_IF_ERROR(All().status());
  std::string reasons;
  for (const Compiler& compiler : *All()) {
    if (compiler.NearestArchitecture(architecture)) return &compiler;
    absl::StrAppend(&reasons, "NVRTC ", compiler.release_ / 100, ".", compiler.release_ % 100,
                    " cannot compile for sm_", architecture, "; it knows sm_",
                    absl::StrJoin(compiler.architectures_, ", sm_"), "\n");
  }
  return Invalid(reasons, "Install a release that can, or set CROSSFUSE_NVRTC to its path");
}

absl::StatusOr<std::vector<Compiler>> Compiler::Find() {
  if (const std::string path = Environment("CROSSFUSE_NVRTC"); !path.empty()) {
    const absl::StatusOr<Compiler> chosen = Open(VendorLibrary::Open(path));
    XF_RETURN_IF_ERROR(WithContext(chosen.status(), "CROSSFUSE_NVRTC"));
    return std::vector{*chosen};
  }
  const std::vector<std::string> folders = ToolkitFolders("nvidia/cuda_nvrtc/lib");
  std::vector<Compiler> found;
  std::string reasons;
  for (const char* name : kLibraryNames) {
    absl::StatusOr<Compiler> compiler = Open(VendorLibrary::Find(folders, {name}));
    if (compiler.ok()) {
      found.push_back(*std::move(compiler));
    } else {
      absl::StrAppend(&reasons, compiler.status().message(), "; ");
    }
  }
  std::ranges::sort(found, std::greater(), [](const Compiler& c) {
    return std::pair(DriverRuns(c.release_ / 100), c.release_);
  });
  if (!found.empty()) return found;
  return absl::UnavailableError(
      StrCat("NVRTC 12 or 13 could not be loaded: ", reasons,
             "install the nvidia-cuda-nvrtc wheel, or set CROSSFUSE_NVRTC to the library's path"));
}

absl::StatusOr<Compiler> Compiler::Open(absl::StatusOr<VendorLibrary> library) {
  XF_RETURN_IF_ERROR(library.status());
  Compiler compiler;
  decltype(&nvrtcVersion) get_version = nullptr;
  decltype(&nvrtcGetNumSupportedArchs) count_architectures = nullptr;
  decltype(&nvrtcGetSupportedArchs) list_architectures = nullptr;
  library->Bind(get_version, "nvrtcVersion");
  library->Bind(count_architectures, "nvrtcGetNumSupportedArchs");
  library->Bind(list_architectures, "nvrtcGetSupportedArchs");
  library->Bind(compiler.error_string_, "nvrtcGetErrorString");
  library->Bind(compiler.create_, "nvrtcCreateProgram");
  library->Bind(compiler.destroy_, "nvrtcDestroyProgram");
  library->Bind(compiler.compile_, "nvrtcCompileProgram");
  library->Bind(compiler.log_size_, "nvrtcGetProgramLogSize");
  library->Bind(compiler.log_, "nvrtcGetProgramLog");
  library->Bind(compiler.cubin_size_, "nvrtcGetCUBINSize");
  library->Bind(compiler.cubin_, "nvrtcGetCUBIN");
  XF_RETURN_IF_ERROR(library->status());

  int major = 0, minor = 0, count = 0;
  get_version(&major, &minor);
  compiler.release_ = 100 * major + minor;
  compiler.version_ = StrCat("NVRTC ", major, ".", minor, ", ", library->Stamp());
  count_architectures(&count);
  compiler.architectures_.resize(count);
  list_architectures(compiler.architectures_.data());
  // NVRTC opens its builtins by name alone and has no run path, so it only finds the file that lies
  // beside it if that is loaded already.
  VendorLibrary::Open(StrCat(library->folder(), "/libnvrtc-builtins.so.", major, ".", minor))
      .IgnoreError();
  return compiler;
}

// A GPU also runs the cubins of earlier GPUs of its generation, which an older NVRTC may know.
std::optional<int> Compiler::NearestArchitecture(int architecture) const {
  for (int nearest = architecture; nearest / 10 == architecture / 10 && nearest > 0; --nearest) {
    if (!RunsCubinsOf(architecture, nearest)) continue;
    if (std::ranges::count(architectures_, nearest) != 0) return nearest;
  }
  return std::nullopt;
}

// The larger limit came with CUDA 12.1, for Volta and later.
int64_t Compiler::MaxParameterBytes(int architecture) const {
  return architecture >= 70 && release_ >= 1201 && DriverVersion() >= 12010 ? 32764 : 4096;
}

absl::StatusOr<Cubin> Compiler::Compile(const std::string& source, int architecture,
                                        const Numerics& numerics, bool all_registers) const {
  architecture = NearestArchitecture(architecture).value_or(architecture);
  const std::string target = StrCat("--gpu-architecture=sm_", architecture);
  // With -lineinfo the cubin keeps its PTX, for profilers and simulators; the code is the same.
  std::vector<const char*> options = {
      target.c_str(),       "--std=c++17",        "-lineinfo",
      "--disable-warnings", "--ptxas-options=-v", numerics.fast ? "--fmad=true" : "--fmad=false"};
  if (all_registers) options.push_back("--ptxas-options=--minnctapersm=1");
  // The source calls nothing of CUDA's runtime, whose declarations take 7 ms to read.
  if (release_ >= 1204) options.push_back("--minimal");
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
