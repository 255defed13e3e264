// The Level Zero plugin, for Intel's GPUs: the SIMT scheduler, ocloc and the Level Zero loader.
#include "crossfuse/codegen/simt/plugin.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "compiler.h"
#include "device.h"
#include "dialect.h"
#include "matrix_units.h"

namespace crossfuse::level_zero {
namespace {

// What a target has unless it says otherwise: a stack of Ponte Vecchio for that GPU and for SPIR-V,
// and an Arc A770 for the rest.
Target Typical(absl::string_view architecture) {
  const bool large = architecture == "pvc" || architecture == kPortable;
  Target target = {.architecture = std::string(architecture), .float_bits = large ? 64 : 32};
  target.properties.subgroup_width = large ? 16 : 8;
  target.properties.compute_units = large ? 64 : 32;
  target.properties.max_threads = large ? 1024 : 512;
  target.properties.shared_bytes = large ? 128 * 1024 : 64 * 1024;
  target.properties.thread_words = 128;
  return target;
}

class LevelZeroPlugin final : public simt::Plugin<Target> {
 public:
  explicit LevelZeroPlugin(const xf_host&) {}

  const char* name() const override { return "level_zero"; }
  bool has_library() const override { return false; }

  absl::StatusOr<int> DeviceCount() override {
    XF_ASSIGN_OR_RETURN(const Driver* driver, Driver::Get());
    return static_cast<int>(driver->gpus.size());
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
    Target target = Typical(architecture);
    simt::DeviceProperties& p = target.properties;
    int xmx = architecture == "pvc" || absl::StartsWith(architecture, "acm-");
    // ocloc would take a name with a colon as a range of GPUs.
    if (architecture.empty() || absl::StrContains(architecture, ":") ||
        !simt::ReadTargetFields(text, p,
                                {{"subgroup", &p.subgroup_width},
                                 {"threads", &p.max_threads},
                                 {"floats", &target.float_bits},
                                 {"xmx", &xmx},
                                 {"parameters", &target.parameter_bytes}}) ||
        (p.subgroup_width != 8 && p.subgroup_width != 16 && p.subgroup_width != 32) ||
        p.max_threads < simt::kBlockThreads) {
      return Invalid("\"", text,
                     "\" is not a Level Zero target, such as pvc, acm-g10 or "
                     "spirv,units=64,shared=131072,subgroup=16,threads=1024,floats=64,xmx=1");
    }
    if (xmx != 0) p.matrix_units = MatrixUnits(p.subgroup_width);
    return target;
  }

  simt::Dialect MakeDialect(const Target& target) const override { return OpenClDialect(target); }

  absl::StatusOr<plugin::Compiled> Build(const Target& target, const Kernel& kernel,
                                         const simt::Program& program) const override {
    // Rows in local memory come as one more pointer.
    const bool rows = std::ranges::any_of(
        program.geometry.kernels, [](const auto& k) { return k.dynamic_shared_bytes != 0; });
    XF_RETURN_IF_ERROR(simt::CheckParameters(program, target.parameter_bytes - (rows ? 8 : 0)));
    XF_ASSIGN_OR_RETURN(const Compiler* compiler, Compiler::Get());
    return compiler->Compile(program.source, target, kernel.numerics);
  }
};

}  // namespace
}  // namespace crossfuse::level_zero

XF_DEFINE_PLUGIN(crossfuse::level_zero::LevelZeroPlugin)
