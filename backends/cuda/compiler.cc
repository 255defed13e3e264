#include "compiler.h"

#include <dlfcn.h>
#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "crossfuse/device_api/status.h"

namespace crossfuse::cuda {
namespace {

using absl::StrCat;

constexpr const char* kLibraryNames[] = {"libnvrtc.so.13", "libnvrtc.so.12"};

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string Parent(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == path.npos ? "" : path.substr(0, slash);
}

std::string RealPath(const char* path) {
  const std::unique_ptr<char, decltype(&std::free)> real(realpath(path, nullptr), std::free);
  return real ? real.get() : "";
}

std::string FileOf(const void* address) {
  Dl_info info;
  return dladdr(address, &info) != 0 ? RealPath(info.dli_fname) : "";
}

// The paths under a folder that match a pattern.
std::vector<std::string> Matches(const std::string& folder, absl::string_view pattern) {
  const std::string escaped =
      absl::StrReplaceAll(folder, {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
  glob_t found = {};
  std::vector<std::string> paths;
  if (glob(StrCat(escaped, "/", pattern).c_str(), 0, nullptr, &found) == 0) {
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  return paths;
}

// The folders that may hold NVRTC, the best first.
std::vector<std::string> SearchFolders() {
  std::vector<std::string> folders;
  const auto add_wheels = [&](const std::string& site_packages) {
    folders.push_back(site_packages + "/nvidia/cu13/lib");
    folders.push_back(site_packages + "/nvidia/cuda_nvrtc/lib");
  };
  const auto add_environment = [&](const std::string& prefix) {
    if (!absl::StartsWith(prefix, "/")) return;
    for (const std::string& packages : Matches(prefix, "lib/python3*/*-packages")) {
      add_wheels(packages);
    }
  };
  const std::string plugin = FileOf(reinterpret_cast<const void*>(&SearchFolders));
  for (std::string folder = Parent(plugin); !folder.empty(); folder = Parent(folder)) {
    if (absl::EndsWith(folder, "-packages")) add_wheels(folder);
  }
  add_environment(Parent(Parent(RealPath("/proc/self/exe"))));
  add_environment(Environment("VIRTUAL_ENV"));
  for (const std::string& root :
       {std::string(CROSSFUSE_CUDA_ROOT), Environment("CUDA_HOME"), Environment("CUDA_PATH"),
        std::string("/usr/local/cuda"), std::string("/opt/cuda")}) {
    if (!absl::StartsWith(root, "/")) continue;
    folders.push_back(root + "/lib64");
    folders.push_back(root + "/lib");
  }
  return folders;
}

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
  if (const std::string path = Environment("CROSSFUSE_NVRTC"); !path.empty()) {
    absl::StatusOr<const Compiler*> compiler = Open(path);
    return compiler.ok() ? compiler : WithContext(compiler.status(), "CROSSFUSE_NVRTC");
  }
  const std::vector<std::string> folders = SearchFolders();
  std::vector<std::string> paths;
  for (const std::string& folder : folders) {
    for (const char* name : kLibraryNames) paths.push_back(StrCat(folder, "/", name));
  }
  paths.insert(paths.end(), std::begin(kLibraryNames), std::end(kLibraryNames));
  for (const std::string& path : paths) {
    if (absl::StatusOr<const Compiler*> compiler = Open(path); compiler.ok()) return compiler;
  }
  return absl::UnavailableError(StrCat(
      "NVRTC 12 or 13 could not be loaded from the loader's path or from ",
      absl::StrJoin(folders, ", "),
      "; install the nvidia-cuda-nvrtc wheel, or set CROSSFUSE_NVRTC to the library's path"));
}

absl::StatusOr<const Compiler*> Compiler::Open(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return absl::UnavailableError(dlerror());
  auto compiler = std::make_unique<Compiler>();
  const char* missing = nullptr;
  const auto bind = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) missing = name;
  };
  bind(compiler->get_version_, "nvrtcVersion");
  bind(compiler->error_string_, "nvrtcGetErrorString");
  bind(compiler->architecture_count_, "nvrtcGetNumSupportedArchs");
  bind(compiler->architectures_, "nvrtcGetSupportedArchs");
  bind(compiler->create_, "nvrtcCreateProgram");
  bind(compiler->destroy_, "nvrtcDestroyProgram");
  bind(compiler->compile_, "nvrtcCompileProgram");
  bind(compiler->log_size_, "nvrtcGetProgramLogSize");
  bind(compiler->log_, "nvrtcGetProgramLog");
  bind(compiler->cubin_size_, "nvrtcGetCUBINSize");
  bind(compiler->cubin_, "nvrtcGetCUBIN");
  if (missing != nullptr) return absl::UnavailableError(StrCat(path, " has no ", missing));

  int major = 0, minor = 0;
  compiler->get_version_(&major, &minor);
  compiler->release_ = 100 * major + minor;
  // NVRTC opens its builtins by name alone and has no run path, so it only finds the file that lies
  // beside it if that is loaded already.
  const std::string file = FileOf(reinterpret_cast<const void*>(compiler->get_version_));
  dlopen(StrCat(Parent(file), "/libnvrtc-builtins.so.", major, ".", minor).c_str(),
         RTLD_NOW | RTLD_LOCAL);
  // The file's size stands in for the patch level, which no call reports.
  struct stat info = {};
  stat(file.c_str(), &info);
  compiler->version_ = StrCat("NVRTC ", major, ".", minor, " of ", info.st_size, " bytes");
  return compiler.release();
}

absl::Status Compiler::CheckArchitecture(int architecture) const {
  int count = 0;
  architecture_count_(&count);
  std::vector<int> known(count);
  architectures_(known.data());
  if (std::ranges::count(known, architecture) != 0) return absl::OkStatus();
  return Invalid("NVRTC ", release_ / 100, ".", release_ % 100, " cannot compile for sm_",
                 architecture, "; it knows sm_", absl::StrJoin(known, ", sm_"));
}

absl::StatusOr<Cubin> Compiler::Compile(const std::string& source, int architecture,
                                        const Numerics& numerics) const {
  XF_RETURN_IF_ERROR(CheckArchitecture(architecture));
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
