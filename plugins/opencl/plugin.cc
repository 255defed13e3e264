// The OpenCL plugin: the SIMT scheduler, and whichever drivers the ICD loader finds. OpenCL has no
// compiler without a device, so an artifact holds source code, which the driver builds in Load.
#include "crossfuse/codegen/simt/plugin.h"

#include <algorithm>

#include "crossfuse/codegen/simt/opencl_c.h"
#include "device.h"
#include "target.h"

namespace crossfuse::opencl {
namespace {

class OpenClPlugin final : public simt::Plugin<Target> {
 public:
  explicit OpenClPlugin(const xf_host&) {}

  const char* name() const override { return "opencl"; }
  bool has_library() const override { return false; }

  absl::StatusOr<int> DeviceCount() override {
    XF_ASSIGN_OR_RETURN(const Driver* driver, Driver::Get());
    return static_cast<int>(driver->devices.size());
  }

  absl::StatusOr<std::unique_ptr<plugin::Device>> Open(int index) override {
    XF_ASSIGN_OR_RETURN(const Driver* driver, Driver::Get());
    return OpenDevice(*driver, index);
  }

  absl::StatusOr<std::string> Fingerprint() override { return "OpenCL C source"; }

 private:
  absl::StatusOr<Target> Parse(absl::string_view text) const override {
    return Target::Parse(text);
  }

  simt::Dialect MakeDialect(const Target& target) const override {
    using enum simt::OpenClFeatures::Shuffles;
    const auto shuffles = target.intel_shuffles ? kIntel : target.khr_shuffles ? kKhronos : kNone;
    simt::Dialect dialect = simt::OpenClC({.f16 = target.f16,
                                           .f64 = target.f64,
                                           .atomics64 = target.atomics64,
                                           .rounded_division = target.rounded_division,
                                           .shuffles = shuffles},
                                          target.properties.subgroup_width);
    dialect.handles = !target.svm;
    dialect.separate_barriers = target.separate_barriers;
    return dialect;
  }

  absl::StatusOr<plugin::Compiled> Build(const Target& target, const Kernel&,
                                         const simt::Program& program) const override {
    // Rows in local memory come as one more pointer.
    const bool rows = std::ranges::any_of(
        program.geometry.kernels, [](const auto& k) { return k.dynamic_shared_bytes != 0; });
    XF_RETURN_IF_ERROR(simt::CheckParameters(program, target.parameter_bytes - (rows ? 8 : 0)));
    return plugin::Compiled{.artifact = program.source};
  }
};

}  // namespace
}  // namespace crossfuse::opencl

XF_DEFINE_PLUGIN(crossfuse::opencl::OpenClPlugin)
