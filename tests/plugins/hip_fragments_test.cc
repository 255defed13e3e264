// CMake runs this for each architecture that is simulated.
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include <cstdlib>

#include "dialect.h"
#include "plugins/fragments.h"

namespace crossfuse::test {
namespace {

#define ASSERT_OK(call) ASSERT_EQ(static_cast<int>(call), 0)

TEST(MatrixUnits, AreThoseOfAmdsCalculator) {
  const char* const architecture = std::getenv("CROSSFUSE_SIMULATE_HIP_ARCH");
  ASSERT_NE(architecture, nullptr);
  const absl::Span<const simt::MatrixUnit> own = hip::MatrixUnits(architecture);
  ASSERT_FALSE(own.empty());
  std::vector<simt::MatrixUnit> units(own.begin(), own.end());
  if (absl::string_view(architecture) == "gfx942") {
#include "plugins/guide_unit.inc"
    units.push_back(unit);
  }
  std::string source =
      "typedef unsigned u32; typedef short i16; typedef int i32; typedef float f32; "
      "typedef double f64;\n#define GLOBAL\n#define LANE threadIdx.x\n";
  for (const simt::MatrixUnit& unit : units) {
    absl::StrAppend(&source, "extern \"C\" __global__ void ", unit.name, KernelOf(unit));
  }
  const std::string target = absl::StrCat("--offload-arch=", architecture);
  const char* options[] = {target.c_str(), "-w"};
  hiprtcProgram program = nullptr;
  size_t size = 0;
  ASSERT_OK(hiprtcCreateProgram(&program, source.c_str(), "units", 0, nullptr, nullptr));
  ASSERT_OK(hiprtcCompileProgram(program, 2, options));
  ASSERT_OK(hiprtcGetCodeSize(program, &size));
  std::string code(size, '\0');
  ASSERT_OK(hiprtcGetCode(program, code.data()));
  ASSERT_OK(hiprtcDestroyProgram(&program));
  hipModule_t module = nullptr;
  ASSERT_OK(hipModuleLoadData(&module, code.data()));

  for (const simt::MatrixUnit& unit : units) {
    hipFunction_t function = nullptr;
    ASSERT_OK(hipModuleGetFunction(&function, module, unit.name.c_str()));
    CheckTables(unit, [&](std::string& a, std::string& b, std::string& sums) {
      void* buffers[3] = {};
      for (void** buffer = buffers; const std::string* bytes : {&a, &b, &sums}) {
        ASSERT_OK(hipHostMalloc(buffer, bytes->size(), 0));
        std::memcpy(*buffer++, bytes->data(), bytes->size());
      }
      size = sizeof(buffers);
      void* extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, static_cast<void*>(buffers),
                       HIP_LAUNCH_PARAM_BUFFER_SIZE, &size, HIP_LAUNCH_PARAM_END};
      ASSERT_OK(hipModuleLaunchKernel(function, 1, 1, 1, 1 << unit.sums.threads.size(), 1, 1, 0,
                                      nullptr, nullptr, extra));
      ASSERT_OK(hipStreamSynchronize(nullptr));
      std::memcpy(sums.data(), buffers[2], sums.size());
      for (void* buffer : buffers) ASSERT_OK(hipHostFree(buffer));
    });
  }
}

}  // namespace
}  // namespace crossfuse::test
