// The plugin's entry point. Its one device is the host: memory is the heap, and a launch has ended
// when it returns.
#include "crossfuse/device_api/plugin.h"

#include <cstdlib>
#include <cstring>

#include "absl/strings/strip.h"
#include "compiler.h"
#include "crossfuse/device_api/status.h"
#include "host.h"
#include "runtime/linker.h"
#include "runtime/recording.h"
#include "schedule/variant.h"

extern "C" const char* PluginBuild();  // From cmake/BuildId.cmake.

namespace crossfuse::cpu {
namespace {

class CpuDevice final : public plugin::Device {
 public:
  explicit CpuDevice(const xf_host& host) : host_(host), recorder_(MakeRecorder(host)) {}

  absl::StatusOr<std::string> Query(absl::string_view key) override {
    if (key == XF_QUERY_NAME) return HostName();
    if (key == XF_QUERY_TARGET) {
      const char* chosen = std::getenv("CROSSFUSE_CPU_TARGET");
      const std::string target = chosen && *chosen ? chosen : HostTarget();
      XF_RETURN_IF_ERROR(WithContext(CheckRunsHere(target), "CROSSFUSE_CPU_TARGET"));
      return target;
    }
    if (absl::ConsumePrefix(&key, XF_QUERY_CONTRACTION_ROWS)) return ContractionRows(key);
    if (absl::ConsumePrefix(&key, XF_QUERY_SUITS)) return Suits(key);
    return absl::NotFoundError(absl::StrCat("the cpu plugin has no key '", key, "'"));
  }

  absl::StatusOr<void*> Alloc(int64_t size) override {
    void* base = nullptr;
    if (size < 0 || posix_memalign(&base, 64, std::max<int64_t>(size, 1)) != 0) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", size, " bytes"));
    }
    return base;
  }

  void Free(void* base) override { std::free(base); }

  absl::Status Copy(xf_copy_kind, xf_pointer to, xf_pointer from, int64_t size,
                    xf_stream) override {
    if (size > 0) {
      std::memmove(static_cast<char*>(to.base) + to.offset,
                   static_cast<const char*>(from.base) + from.offset, size);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<plugin::Executable>> Load(Kernel kernel, absl::string_view,
                                                           absl::string_view artifact) override {
    XF_ASSIGN_OR_RETURN(std::unique_ptr<Library> library, Link(artifact));
    XF_ASSIGN_OR_RETURN(const void* bytes, library->Find(kLaunchTableSymbol));
    XF_ASSIGN_OR_RETURN(LaunchTable table, ReadLaunchTable(bytes, kernel));
    XF_RETURN_IF_ERROR(WithContext(CheckRunsHere(table.target), "the artifact's target"));
    return Executable::Load(host_, kernel, std::move(library), std::move(table));
  }

  absl::Status Synchronize(xf_stream) override { return absl::OkStatus(); }
  plugin::Recorder* recorder() override { return recorder_.get(); }

 private:
  // A library that has a matrix unit to multiply with wins once memory no longer bounds the
  // product.
  absl::StatusOr<std::string> ContractionRows(absl::string_view type) {
    XF_ASSIGN_OR_RETURN(const std::string text, Query(XF_QUERY_TARGET));
    XF_ASSIGN_OR_RETURN(const Target target, ParseTarget(text));
    if (target.has_amx && (type == "bf16" || type == "f16" || type == "i8"))
      return absl::StrCat(kRowsWithoutMatrixUnit);
    return absl::NotFoundError("its kernels suit any number of rows");
  }

  absl::StatusOr<std::string> Suits(absl::string_view other) {
    XF_ASSIGN_OR_RETURN(const std::string text, Query(XF_QUERY_TARGET));
    XF_ASSIGN_OR_RETURN(const Target own, ParseTarget(text));
    XF_ASSIGN_OR_RETURN(const Target target, ParseTarget(other));
    return absl::StrCat(Suitability(target, own));
  }

  const xf_host& host_;
  const std::unique_ptr<plugin::Recorder> recorder_;
};

class CpuPlugin final : public plugin::Plugin {
 public:
  explicit CpuPlugin(const xf_host& host) : host_(host) {}

  const char* name() const override { return "cpu"; }
  bool has_library() const override { return false; }
  uint32_t kernel_version() const override { return 3; }
  absl::StatusOr<int> DeviceCount() override { return 1; }
  absl::StatusOr<std::string> Fingerprint() override { return CompilerVersion(); }

  absl::StatusOr<std::string> Query(absl::string_view key) const override {
    if (key == XF_QUERY_BUILD) return PluginBuild();
    if (key == XF_QUERY_HOST_MEMORY) return "1";
    if (key == XF_QUERY_MAX_ARGUMENTS) return "256";
    if (key == XF_QUERY_CONTRACTION_PANEL) return absl::StrCat(kPanelColumns);
    if (absl::ConsumePrefix(&key, XF_QUERY_CONTRACTION_PAIRS)) {
      XF_ASSIGN_OR_RETURN(const Target target, ParseTarget(key));
      return target.has_bf16_dot ? "1" : "0";
    }
    return absl::NotFoundError(key);
  }

  absl::StatusOr<std::unique_ptr<plugin::Device>> Open(int index) override {
    if (index != 0) return absl::NotFoundError(absl::StrCat("there is no device cpu:", index));
    return std::make_unique<CpuDevice>(host_);
  }

  absl::StatusOr<std::string> Select(absl::string_view text, const Kernel& kernel,
                                     absl::Span<const int64_t> symbols,
                                     absl::Span<const int32_t>) override {
    XF_ASSIGN_OR_RETURN(const Target target, ParseTarget(text));
    XF_ASSIGN_OR_RETURN(const auto keys,
                        RankVariants({target}, kernel, symbols, /*alternatives=*/false));
    return keys.front();
  }

  bool has_general_variants() const override { return true; }
  absl::StatusOr<std::string> SelectGeneral(absl::string_view text, const Kernel& kernel,
                                            absl::Span<const int64_t> typical,
                                            absl::Span<const int32_t>) override {
    XF_ASSIGN_OR_RETURN(const Target target, ParseTarget(text));
    return GeneralVariant({target}, kernel, typical);
  }

  absl::StatusOr<std::vector<std::string>> Candidates(absl::string_view text, const Kernel& kernel,
                                                      absl::Span<const int64_t> symbols,
                                                      absl::Span<const int32_t>) override {
    XF_ASSIGN_OR_RETURN(const Target target, ParseTarget(text));
    return RankVariants({target}, kernel, symbols, /*alternatives=*/true);
  }

  absl::StatusOr<plugin::Compiled> Compile(absl::string_view text, const Kernel& kernel,
                                           absl::string_view variant, bool want_source) override {
    XF_ASSIGN_OR_RETURN(const Target target, ParseTarget(text));
    return CompileKernel(target, kernel, variant, want_source);
  }

 private:
  const xf_host& host_;
};

}  // namespace
}  // namespace crossfuse::cpu

XF_DEFINE_PLUGIN(crossfuse::cpu::CpuPlugin)
