// The CUDA plugin: the SIMT scheduler, NVRTC and the driver API.
#include "crossfuse/device_api/plugin.h"

#include <utility>

#include "compiler.h"
#include "crossfuse/codegen/simt/program.h"
#include "crossfuse/device_api/status.h"
#include "device.h"
#include "dialect.h"
#include "driver.h"
#include "target.h"

namespace crossfuse::cuda {
namespace {

constexpr size_t kMaxParameterBytes = 32764;

class CudaPlugin final : public plugin::Plugin {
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
    XF_ASSIGN_OR_RETURN(const Compiler* compiler, Compiler::Get());
    return compiler->version();
  }

  absl::StatusOr<std::string> Select(absl::string_view target, const Kernel& kernel,
                                     absl::Span<const int64_t> symbols,
                                     absl::Span<const int32_t> alignments) override {
    XF_ASSIGN_OR_RETURN(const Target parsed, ParseTarget(target));
    return ToString(simt::ChooseSchedule(kernel, symbols, alignments, parsed.properties));
  }

  absl::StatusOr<plugin::Compiled> Compile(absl::string_view target, const Kernel& kernel,
                                           absl::string_view variant, bool) override {
    XF_ASSIGN_OR_RETURN(const Target parsed, ParseTarget(target));
    XF_ASSIGN_OR_RETURN(const simt::Schedule schedule, simt::ParseSchedule(variant, kernel));
    XF_ASSIGN_OR_RETURN(simt::Program program,
                        simt::Generate(kernel, schedule, CudaDialect(parsed.architecture)));
    const size_t parameters =
        kernel.buffers.size() + kernel.scalars.size() + 2 + program.uniforms.size();
    if (8 * parameters > kMaxParameterBytes) {
      return absl::UnimplementedError(
          absl::StrCat("the kernel needs ", parameters, " parameters, more than CUDA allows"));
    }
    XF_ASSIGN_OR_RETURN(const Compiler* compiler, Compiler::Get());
    XF_ASSIGN_OR_RETURN(Cubin cubin,
                        compiler->Compile(program.source, parsed.architecture, kernel.numerics));
    return plugin::Compiled{.artifact = std::move(cubin.bytes),
                            .source = std::move(program.source),
                            .report = {{"registers", cubin.registers},
                                       {"spill_bytes", cubin.spill_bytes},
                                       {"shared_bytes", cubin.shared_bytes}}};
  }
};

}  // namespace
}  // namespace crossfuse::cuda

XF_DEFINE_PLUGIN(crossfuse::cuda::CudaPlugin)
