#include "simulators/cuda/harness.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <map>
#include <tuple>

namespace crossfuse::cudasim {

int Architecture() {
  int major = 0, minor = 0;
  EXPECT_CU(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
  EXPECT_CU(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0));
  return major * 10 + minor;
}

const std::string& Compile(const std::string& source, int architecture, bool line_info) {
  static std::map<std::tuple<std::string, int, bool>, std::string> cubins;
  std::string& cubin = cubins[{source, architecture, line_info}];
  if (!cubin.empty()) return cubin;

  // NVRTC does not look beside itself for this library.
  EXPECT_NE(dlopen(NVRTC_BUILTINS, RTLD_NOW), nullptr) << dlerror();
  const std::string target = "-arch=sm_" + std::to_string(architecture);
  const char* const options[] = {target.c_str(), "-std=c++17", ("-I" CUDA_INCLUDE_DIR),
                                 ("-I" CUDA_INCLUDE_DIR "/cccl"), "-lineinfo"};
  const std::string text = "#define KERNEL extern \"C\" __global__ void\n" + source;
  nvrtcProgram program = nullptr;
  EXPECT_EQ(nvrtcCreateProgram(&program, text.c_str(), "test.cu", 0, nullptr, nullptr),
            NVRTC_SUCCESS);
  size_t size = 0;
  if (nvrtcCompileProgram(program, line_info ? 5 : 4, options) == NVRTC_SUCCESS) {
    nvrtcGetCUBINSize(program, &size);
    cubin.resize(size);
    nvrtcGetCUBIN(program, cubin.data());
  } else {
    nvrtcGetProgramLogSize(program, &size);
    std::string log(size, '\0');
    nvrtcGetProgramLog(program, log.data());
    ADD_FAILURE() << log;
  }
  nvrtcDestroyProgram(&program);
  return cubin;
}

void SimulatorTest::SetUp() {
  setenv("CROSSFUSE_SIMULATE_CUDA_DEVICES", "2", 1);
  ASSERT_CU(cuInit(0));
  ASSERT_CU(cuDevicePrimaryCtxRetain(&context_, 0));
  ASSERT_CU(cuCtxSetCurrent(context_));
}

void SimulatorTest::TearDown() {
  EXPECT_CU(cuCtxSetCurrent(nullptr));
  EXPECT_CU(cuDevicePrimaryCtxRelease(0));
}

CUfunction SimulatorTest::Load(const std::string& source, const char* name) {
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  EXPECT_CU(cuModuleLoadData(&module, Compile(source).data()));
  EXPECT_CU(cuModuleGetFunction(&function, module, name));
  return function;
}

void ExpectFault(CUresult result, const std::string& message, CUresult code, const char* pattern,
                 int line) {
  EXPECT_EQ(result, code) << "line " << line << ": " << message;
  EXPECT_THAT(message, testing::ContainsRegex(pattern)) << "line " << line;
}

}  // namespace crossfuse::cudasim
