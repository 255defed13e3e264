#include "compiler.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "absl/strings/match.h"
#include "crossfuse/codegen/vendor_library.h"
#include "crossfuse/device_api/status.h"
#include "matrix_units.h"

namespace crossfuse::level_zero {
namespace {

// The front end wants a device only to know which extensions exist, and each of these has them all.
// An ocloc knows only the devices that it was built for.
constexpr const char* kFullDevices[] = {"pvc", "bmg", "lnl", "ptl"};
constexpr int kUnknownDevice = -33;

// The greatest number that follows `key` in the text that a binary holds about its kernels.
int64_t Greatest(const std::string& binary, absl::string_view key) {
  int64_t greatest = 0;
  for (size_t at = 0; (at = binary.find(key.data(), at, key.size())) != binary.npos;) {
    at += key.size();
    greatest = std::max<int64_t>(greatest, std::atoll(binary.c_str() + at));
  }
  return greatest;
}

// Each kernel that spills lists a buffer "- type: scratch, usage: ..., size: N" for each thread.
int64_t ScratchBytes(const std::string& binary) {
  int64_t bytes = 0;
  for (size_t at = 0; (at = binary.find("per_thread_memory_buffers:", at)) != binary.npos; ++at) {
    const size_t size = binary.find("size:", at);
    bytes = std::max(bytes, Greatest(binary.substr(std::min(size, binary.size()), 40), "size:"));
  }
  return bytes;
}

}  // namespace

// Tiles for XMX need the mode in which half as many threads have twice the registers.
std::string BuildFlags(const Numerics& numerics, absl::string_view spirv) {
  return absl::StrCat("-ze-opt-greater-than-4GB-buffer-required",
                      numerics.fast ? "" : " -ze-fp32-correctly-rounded-divide-sqrt",
                      UsesMatrixUnits(spirv) ? " -ze-opt-large-register-file" : "");
}

absl::StatusOr<const Compiler*> Compiler::Get() {
  static const auto* const compiler = new absl::StatusOr<const Compiler*>(Open());
  return *compiler;
}

absl::StatusOr<const Compiler*> Compiler::Open() {
  const std::string path = Environment("CROSSFUSE_OCLOC");
  absl::StatusOr<VendorLibrary> library =
      path.empty() ? VendorLibrary::Find({}, {"libocloc.so"}) : VendorLibrary::Open(path);
  if (!library.ok()) {
    return absl::UnavailableError(absl::StrCat(
        "ocloc was not loaded: ", library.status().message(),
        "; install Intel's package intel-ocloc, or set CROSSFUSE_OCLOC to the library's path"));
  }
  auto compiler = std::make_unique<Compiler>();
  library->Bind(compiler->invoke_, "oclocInvoke");
  library->Bind(compiler->free_output_, "oclocFreeOutput");
  XF_RETURN_IF_ERROR(library->status());
  compiler->version_ = library->Stamp();
  return compiler.release();
}

absl::StatusOr<Compiler::Output> Compiler::Invoke(const char* name, absl::string_view input,
                                                  std::vector<const char*> options) const {
  options.insert(options.begin(), {"ocloc", "compile", "-file", name});
  const auto* data = reinterpret_cast<const uint8_t*>(input.data());
  const uint64_t size = input.size();
  uint32_t count = 0;
  uint8_t** contents = nullptr;
  uint64_t* sizes = nullptr;
  char** names = nullptr;

  const std::lock_guard lock(mutex_);
  const int result = invoke_(options.size(), options.data(), 1, &data, &size, &name, 0, nullptr,
                             nullptr, nullptr, &count, &contents, &sizes, &names);
  Output output;
  for (uint32_t i = 0; i < count; ++i) {
    const absl::string_view bytes(reinterpret_cast<const char*>(contents[i]), sizes[i]);
    if (absl::EndsWith(names[i], ".log")) {
      absl::StrAppend(&output.log, bytes);
    } else if (output.binary.empty() || absl::StartsWith(bytes, "\177ELF")) {
      output.binary = std::string(bytes);
    }
  }
  free_output_(&count, &contents, &sizes, &names);
  if (result == 0 && !output.binary.empty()) return output;
  return absl::Status(
      result == kUnknownDevice ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kInternal,
      absl::StrCat("ocloc failed with error ", result, "\n", output.log));
}

absl::StatusOr<Compiler::Output> Compiler::ToSpirv(const std::string& source,
                                                   const Numerics& numerics) const {
  absl::StatusOr<Output> spirv;
  for (const char* device : kFullDevices) {
    // The source's length includes its final zero.
    spirv = Invoke("crossfuse.cl", {source.c_str(), source.size() + 1},
                   {"-spv_only", "-device", device, "-options",
                    numerics.fast ? "-cl-std=CL1.2 -w -DXF_CONTRACT" : "-cl-std=CL1.2 -w"});
    if (!absl::IsInvalidArgument(spirv.status())) break;
  }
  return spirv;
}

absl::StatusOr<plugin::Compiled> Compiler::Compile(const std::string& source, const Target& target,
                                                   const Numerics& numerics) const {
  XF_ASSIGN_OR_RETURN(const Output spirv, ToSpirv(source, numerics));
  plugin::Compiled compiled = {.artifact = spirv.binary};
  if (target.architecture == kPortable) return compiled;

  const std::string flags = BuildFlags(numerics, spirv.binary);
  XF_ASSIGN_OR_RETURN(const Output native,
                      Invoke("crossfuse.spv", spirv.binary,
                             {"-spirv_input", "-device", target.architecture.c_str(), "--format",
                              "zebin", "-exclude_ir", "-options", flags.c_str()}));
  compiled.report = {{"registers", Greatest(native.binary, "grf_count:")},
                     {"spill_bytes", ScratchBytes(native.binary)},
                     {"shared_bytes", Greatest(native.binary, "slm_size:")}};
  return compiled;
}

}  // namespace crossfuse::level_zero
