#include "compiler.h"

#include <amd_comgr.h>

#include <algorithm>
#include <iterator>
#include <memory>

#include "absl/strings/str_join.h"
#include "crossfuse/device_api/status.h"
#include "driver.h"

namespace crossfuse::hip {
namespace {

using absl::StrCat;

// Early releases of ROCm 5 have hiprtc in the runtime's own library.
constexpr const char* kLibraryNames[] = {"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5",
                                         "libhiprtc.so", "libamdhip64.so.5"};
constexpr const char* kComgrNames[] = {"libamd_comgr.so.3", "libamd_comgr.so.2", "libamd_comgr.so"};

// The greatest value of a key in the code object's metadata. That is MessagePack, in which a short
// string follows a byte that holds its length, and a number below 128 is its own tag.
int64_t Greatest(absl::string_view code, absl::string_view key) {
  const std::string tagged = static_cast<char>(0xa0 + key.size()) + std::string(key);
  int64_t greatest = 0;
  for (size_t at = code.find(tagged); at != code.npos; at = code.find(tagged, at + 1)) {
    const absl::string_view number = code.substr(at + tagged.size());
    const uint8_t tag = number.empty() ? 0 : number[0];
    int64_t value = tag < 0x80 ? tag : 0;
    if (tag >= 0xcc && tag <= 0xce) {
      for (const uint8_t byte : number.substr(1, 1 << (tag - 0xcc))) value = value << 8 | byte;
    }
    greatest = std::max(greatest, value);
  }
  return greatest;
}

}  // namespace

absl::StatusOr<const Compiler*> Compiler::Get() {
  static const auto* const compiler = new absl::StatusOr<const Compiler*>(Open());
  return *compiler;
}

absl::StatusOr<const Compiler*> Compiler::Open() {
  absl::StatusOr<VendorLibrary> library = VendorLibrary::Find(RocmFolders(), kLibraryNames);
  XF_RETURN_IF_ERROR(WithContext(library.status(), "hiprtc was not loaded"));
  auto compiler = std::make_unique<Compiler>();
#define XF_BIND(name) library->Bind(compiler->name, #name);
  XF_HIPRTC_FUNCTIONS(XF_BIND)
#undef XF_BIND
  XF_RETURN_IF_ERROR(library->status());
  XF_RETURN_IF_ERROR(WithContext(compiler->ListArchitectures(*library), "hiprtc needs comgr"));
  return compiler.release();
}

// hiprtc kills the process when it is given an architecture that it does not know, and has no call
// that lists those that it does. Its back end, comgr, has.
absl::Status Compiler::ListArchitectures(const VendorLibrary& hiprtc) {
  XF_ASSIGN_OR_RETURN(VendorLibrary comgr, VendorLibrary::Find({hiprtc.folder()}, kComgrNames));
  decltype(&amd_comgr_get_isa_count) get_count = nullptr;
  decltype(&amd_comgr_get_isa_name) get_name = nullptr;
  comgr.Bind(get_count, "amd_comgr_get_isa_count");
  comgr.Bind(get_name, "amd_comgr_get_isa_name");
  XF_RETURN_IF_ERROR(comgr.status());
  size_t count = 0;
  if (get_count(&count) != AMD_COMGR_STATUS_SUCCESS) {
    return absl::InternalError(comgr.path() + " lists no architectures");
  }
  for (size_t i = 0; i < count; ++i) {
    const char* name = nullptr;  // Such as "amdgcn-amd-amdhsa--gfx90a".
    if (get_name(i, &name) != AMD_COMGR_STATUS_SUCCESS) continue;
    const std::string isa = name;
    if (const size_t at = isa.find("gfx"); at != isa.npos) architectures_.push_back(isa.substr(at));
  }
  version_ = StrCat(hiprtc.Stamp(), " with ", comgr.Stamp());
  return absl::OkStatus();
}

absl::StatusOr<plugin::Compiled> Compiler::Compile(const std::string& source,
                                                   const std::string& architecture,
                                                   const Numerics& numerics) const {
  if (std::ranges::count(architectures_, architecture) == 0) {
    return Invalid("hiprtc (", version_, ") cannot compile for ", architecture, "; it knows ",
                   absl::StrJoin(architectures_, ", "));
  }
  const std::string target = "--offload-arch=" + architecture;
  const char* options[] = {target.c_str(),
                           "-O3",
                           "-std=c++17",
                           "-w",
                           "-fuse-cuid=none",  // Or each code object would hold a random name.

                           "-fno-gpu-flush-denormals-to-zero",
                           "-fhip-fp32-correctly-rounded-divide-sqrt",
                           numerics.fast ? "-ffp-contract=fast" : "-ffp-contract=off"};

  const auto failure = [&](hiprtcResult result, absl::string_view log) {
    return absl::InternalError(
        StrCat("hiprtc failed with ", hiprtcGetErrorString(result), "\n", log));
  };
  hiprtcProgram program = nullptr;
  hiprtcResult result =
      hiprtcCreateProgram(&program, source.c_str(), "crossfuse.hip", 0, nullptr, nullptr);
  if (result != HIPRTC_SUCCESS) return failure(result, "");
  const std::unique_ptr<hiprtcProgram, decltype(hiprtcDestroyProgram)> owner(&program,
                                                                             hiprtcDestroyProgram);
  result = hiprtcCompileProgram(program, std::size(options), options);
  size_t size = 0;
  std::string code;
  if (result == HIPRTC_SUCCESS) result = hiprtcGetCodeSize(program, &size);
  if (result == HIPRTC_SUCCESS) {
    code.resize(size);
    result = hiprtcGetCode(program, code.data());
  }
  if (result != HIPRTC_SUCCESS) {
    std::string log;
    if (hiprtcGetProgramLogSize(program, &size) == HIPRTC_SUCCESS) {
      log.resize(size + 1);
      hiprtcGetProgramLog(program, log.data());
    }
    return failure(result, log.c_str());
  }
  // Scalar registers spill into lanes of vector registers, and only those spill into memory.
  return plugin::Compiled{.artifact = code,
                          .report = {{"registers", Greatest(code, ".vgpr_count")},
                                     {"spill_bytes", 4 * Greatest(code, ".vgpr_spill_count")},
                                     {"scalar_spills", Greatest(code, ".sgpr_spill_count")},
                                     {"shared_bytes", Greatest(code, ".group_segment_fixed_size")},
                                     {"wave_width", Greatest(code, ".wavefront_size")}}};
}

}  // namespace crossfuse::hip
