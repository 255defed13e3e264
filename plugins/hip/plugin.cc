// The HIP plugin, for AMD's GPUs: the SIMT scheduler, hiprtc and the HIP runtime.
#include "crossfuse/codegen/simt/plugin.h"

#include "absl/strings/match.h"
#include "compiler.h"
#include "device.h"
#include "dialect.h"
#include "target.h"

namespace crossfuse::hip {
namespace {

// The compute units of a typical GPU, as the runtime counts them. From gfx10xx on it counts pairs.
int TypicalUnits(absl::string_view architecture) {
  if (absl::StartsWith(architecture, "gfx94") || absl::StartsWith(architecture, "gfx95"))
    return 304;
  return WaveWidth(architecture) == 64 ? 104 : 48;
}

class HipPlugin final : public simt::Plugin<Target> {
 public:
  explicit HipPlugin(const xf_host&) {}

  const char* name() const override { return "hip"; }

  absl::StatusOr<int> DeviceCount() override {
    XF_ASSIGN_OR_RETURN(const Driver* driver, Driver::Get());
    int count = 0;
    XF_RETURN_IF_ERROR(driver->Check(driver->hipGetDeviceCount(&count), "counting devices"));
    return count;
  }

  absl::StatusOr<std::unique_ptr<plugin::Device>> Open(int index) override {
    XF_ASSIGN_OR_RETURN(const Driver* driver, Driver::Get());
    return OpenDevice(*driver, index);
  }

  absl::StatusOr<std::string> Fingerprint() override {
    XF_ASSIGN_OR_RETURN(const Compiler* compiler, Compiler::Get());
    return compiler->version();
  }

 private:
  absl::StatusOr<Target> Parse(absl::string_view text) const override {
    const absl::string_view architecture = simt::TargetArchitecture(text);
    Target target = {.architecture = std::string(architecture)};
    target.properties.subgroup_width = WaveWidth(architecture);
    target.properties.compute_units = TypicalUnits(architecture);
    target.properties.shared_bytes = 64 * 1024;
    // RDNA has twice as many, but its compiler reads WMMA's wide operands far ahead, and spills.
    if (WaveWidth(architecture) == 32) target.properties.thread_words = 128;
    target.properties.matrix_units = MatrixUnits(architecture);
    // A name such as gfx9-generic does not tell the width of a wave by its length.
    if (!absl::StartsWith(architecture, "gfx") || absl::StrContains(architecture, "-") ||
        !simt::ReadTargetFields(text, target.properties)) {
      return Invalid("\"", text,
                     "\" is not a HIP target, such as gfx942 or gfx942,units=304,shared=65536");
    }
    return target;
  }

  simt::Dialect MakeDialect(const Target&) const override { return HipDialect(); }

  absl::StatusOr<plugin::Compiled> Build(const Target& target, const Kernel& kernel,
                                         const simt::Program& program) const override {
    XF_RETURN_IF_ERROR(simt::CheckParameters(program, kMaxParameterBytes));
    XF_ASSIGN_OR_RETURN(const Compiler* compiler, Compiler::Get());
    return compiler->Compile(program.source, target.architecture, kernel.numerics);
  }
};

}  // namespace
}  // namespace crossfuse::hip

XF_DEFINE_PLUGIN(crossfuse::hip::HipPlugin)
