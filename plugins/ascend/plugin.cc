// The Ascend plugin: the tile scheduler, aclrtc and AscendCL.
#include "crossfuse/device_api/plugin.h"

#include <mutex>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ascend/acl.h"
#include "crossfuse/codegen/tile/program.h"
#include "crossfuse/device_api/status.h"
#include "cube.h"
#include "device.h"

namespace crossfuse::ascend {
namespace {

constexpr int kReservedBytes = 8 * 1024;  // Select works in the end of the unified buffer.

// Such as "dav-2201,cores=48,buffer=196608", where the numbers may be left out.
absl::StatusOr<tile::DeviceProperties> ParseTarget(absl::string_view text) {
  const std::vector<absl::string_view> fields = absl::StrSplit(text, ',');
  int cores = 48, buffer = kBufferBytes;
  bool ok = fields[0] == kArchitecture;
  for (absl::string_view field : absl::MakeSpan(fields).subspan(1)) {
    int* number = absl::ConsumePrefix(&field, "cores=")    ? &cores
                  : absl::ConsumePrefix(&field, "buffer=") ? &buffer
                                                           : nullptr;
    ok = ok && number != nullptr && absl::SimpleAtoi(field, number);
  }
  if (!ok || cores < 1 || buffer <= kReservedBytes) {
    return Invalid("\"", text, "\" is not an Ascend target, such as ", kArchitecture, " or ",
                   TargetText(48));
  }
  return tile::DeviceProperties{
      .cores = cores, .scratch_bytes = buffer - kReservedBytes, .matrix = CubeCores(cores)};
}

const tile::Dialect& Dialect() {
  static const auto* const dialect = new tile::Dialect(
#include "dialect.inc"
// The cube's functions use some of the above.
#include "cube.inc"
  );
  return *dialect;
}

struct Compiler : acl::Compiler {
  std::string stamp;
};

// The library, in CANN/ARCHITECTURE/lib64, only wraps the compiler. The last file is rewritten with
// the headers that kernels include.
std::string StampOf(const VendorLibrary& aclrtc) {
  const std::string cann = aclrtc.folder() + "/../../";
  return absl::StrCat(FileStamp(aclrtc.path()), ", ",
                      FileStamp(cann + "tools/bisheng_compiler/lib/libasrtc.so"), ", ",
                      FileStamp(cann + "share/info/asc-devkit/version.info"));
}

const absl::StatusOr<Compiler>& GetCompiler() {
  static const auto* const compiler =
      new absl::StatusOr<Compiler>([]() -> absl::StatusOr<Compiler> {
        XF_ASSIGN_OR_RETURN(VendorLibrary library, OpenCannLibrary("libacl_rtc.so"));
        Compiler rtc{.stamp = StampOf(library)};
#define XF_BIND(name, ...) library.Bind(rtc.name, #name);
        XF_ACLRTC_FUNCTIONS(XF_BIND)
#undef XF_BIND
        XF_RETURN_IF_ERROR(library.status());
        return rtc;
      }());
  return *compiler;
}

absl::StatusOr<std::string> CompileSource(const std::string& source) {
  XF_RETURN_IF_ERROR(GetCompiler().status());
  const Compiler& rtc = *GetCompiler();
  // aclrtc opens the compiler with no lock, and nothing promises that it can run on several
  // threads.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  acl::Handle program = nullptr;
  if (const acl::Error error =
          rtc.aclrtcCreateProg(&program, source.c_str(), "crossfuse", 0, nullptr, nullptr)) {
    return absl::InternalError(absl::StrCat("aclrtcCreateProg failed with error ", error));
  }
  const absl::Cleanup destroy = [&] { rtc.aclrtcDestroyProg(&program); };
  const std::string architecture = absl::StrCat("--npu-arch=", kArchitecture);
  const char* options[] = {architecture.c_str()};
  size_t size = 0;
  std::string bytes;
  acl::Error error = rtc.aclrtcCompileProg(program, 1, options);
  if (error == 0) error = rtc.aclrtcGetBinDataSize(program, &size);
  bytes.resize(size);
  if (error == 0) error = rtc.aclrtcGetBinData(program, bytes.data());
  if (error == 0) return bytes;
  bytes.assign(rtc.aclrtcGetCompileLogSize(program, &size) == 0 ? size + 1 : 0, '\0');
  if (!bytes.empty()) rtc.aclrtcGetCompileLog(program, bytes.data());
  return absl::InternalError(
      absl::StrCat("aclrtc failed with error ", error, ":\n", bytes.c_str()));
}

class AscendPlugin final : public plugin::Plugin {
 public:
  explicit AscendPlugin(const xf_host&) {}

  const char* name() const override { return "ascend"; }
  uint32_t kernel_version() const override { return 2; }
  bool has_general_variants() const override { return true; }
  bool has_library() const override { return false; }
  absl::StatusOr<int> DeviceCount() override { return CountDevices(); }
  absl::StatusOr<std::unique_ptr<plugin::Device>> Open(int index) override {
    return OpenDevice(index);
  }

  absl::StatusOr<std::string> Fingerprint() override {
    XF_RETURN_IF_ERROR(GetCompiler().status());
    return GetCompiler()->stamp;
  }

  absl::StatusOr<std::string> Select(absl::string_view target, const Kernel& kernel,
                                     absl::Span<const int64_t> symbols,
                                     absl::Span<const int32_t>) override {
    XF_ASSIGN_OR_RETURN(const tile::DeviceProperties device, ParseTarget(target));
    return tile::ChooseVariant(kernel, symbols, device, Dialect());
  }

  absl::StatusOr<std::string> SelectGeneral(absl::string_view target, const Kernel& kernel,
                                            absl::Span<const int64_t> typical,
                                            absl::Span<const int32_t>) override {
    XF_ASSIGN_OR_RETURN(const tile::DeviceProperties device, ParseTarget(target));
    return tile::GeneralVariant(kernel, typical, device, Dialect());
  }

  absl::StatusOr<std::string> Query(absl::string_view key) const override {
    if (key == XF_QUERY_HOST_MEMORY) return "0";
    if (key == XF_QUERY_MAX_ARGUMENTS) return absl::StrCat(kMaxArguments);
    return tile::QueryContractions(key);
  }

  absl::StatusOr<plugin::Compiled> Compile(absl::string_view target, const Kernel& kernel,
                                           absl::string_view variant, bool) override {
    XF_ASSIGN_OR_RETURN(const tile::DeviceProperties device, ParseTarget(target));
    XF_ASSIGN_OR_RETURN(tile::Program program, tile::Generate(kernel, variant, device, Dialect()));
    plugin::Compiled compiled{.report = {{"buffer_bytes", program.scratch_bytes},
                                         {"scalar_loops", program.scalar_loops},
                                         {"cube_products", program.matrix_products}}};
    plugin::Artifact artifact{program};
    if (!program.kernels.empty()) {
      XF_ASSIGN_OR_RETURN(artifact.binary, CompileSource(program.source));
    }
    compiled.artifact = WriteArtifact(artifact);
    compiled.source = std::move(program.source);
    return compiled;
  }
};

}  // namespace

}  // namespace crossfuse::ascend

XF_DEFINE_PLUGIN(crossfuse::ascend::AscendPlugin)
