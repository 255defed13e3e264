// The CUDA plugin: the SIMT scheduler, NVRTC and the driver API.
#include "crossfuse/codegen/simt/plugin.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "compiler.h"
#include "crossfuse/device_api/analysis.h"
#include "device.h"
#include "dialect.h"
#include "driver.h"
#include "target.h"

extern "C" const char* PluginBuild();  // From cmake/BuildId.cmake.

namespace crossfuse::cuda {
namespace {

class CudaPlugin final : public simt::Plugin<Target> {
 public:
  explicit CudaPlugin(const xf_host&) {}

  const char* name() const override { return "cuda"; }

  absl::StatusOr<int> DeviceCount() override {
    XF_ASSIGN_OR_RETURN(const Driver* driver, Driver::Get());
    int count = 0;
    XF_RETURN_IF_ERROR(driver->Check(driver->device_count(&count), "counting devices"));
    if (count == 0) return absl::UnavailableError("the NVIDIA driver sees no device");
    return count;
  }

  absl::StatusOr<std::unique_ptr<plugin::Device>> Open(int index) override {
    XF_ASSIGN_OR_RETURN(const Driver* driver, Driver::Get());
    return CudaDevice::Open(*driver, index);
  }

  absl::StatusOr<std::string> Fingerprint() override {
    XF_RETURN_IF_ERROR(Compiler::All().status());
    return absl::StrJoin(*Compiler::All(), "; ",
                         [](std::string* text, const Compiler& c) { *text += c.version(); });
  }

  absl::StatusOr<std::string> Query(absl::string_view key) const override {
    return key == XF_QUERY_BUILD ? PluginBuild() : Plugin::Query(key);
  }

 private:
  absl::StatusOr<Target> Parse(absl::string_view target) const override {
    return ParseTarget(target);
  }

  simt::Dialect MakeDialect(const Target& target) const override {
    return CudaDialect(target.architecture);
  }

  absl::StatusOr<plugin::Compiled> Build(const Target& target, const Kernel& kernel,
                                         const simt::Program& program) const override {
    XF_ASSIGN_OR_RETURN(const Compiler* compiler, Compiler::For(target.architecture));
    XF_RETURN_IF_ERROR(
        simt::CheckParameters(program, compiler->MaxParameterBytes(target.architecture)));
    XF_ASSIGN_OR_RETURN(Cubin cubin,
                        compiler->Compile(program.source, target.architecture, kernel.numerics));
    // A product's loop loses more to a spill than it gains from another block.
    if (cubin.spill_bytes > 0 && std::ranges::any_of(kernel.sections, HasDot)) {
      XF_ASSIGN_OR_RETURN(cubin, compiler->Compile(program.source, target.architecture,
                                                   kernel.numerics, /*all_registers=*/true));
    }
    return plugin::Compiled{.artifact = std::move(cubin.bytes),
                            .report = {{"registers", cubin.registers},
                                       {"spill_bytes", cubin.spill_bytes},
                                       {"shared_bytes", cubin.shared_bytes}}};
  }
};

}  // namespace
}  // namespace crossfuse::cuda

XF_DEFINE_PLUGIN(crossfuse::cuda::CudaPlugin)
