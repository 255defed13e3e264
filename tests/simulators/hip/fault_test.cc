// The HIP simulator on kernels that Crossfuse did not generate. A kernel's fault outlasts it, so
// each of those runs in a process of its own.
#include <gtest/gtest.h>
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include <cstdlib>
#include <string>
#include <vector>

namespace {

constexpr int kWords = 100;
constexpr char kArchitecture[] = "CROSSFUSE_SIMULATE_HIP_ARCH";

struct Outcome {
  hipError_t result;
  std::vector<int> words;
};

// Runs one block, in which `t` is the thread's number and `out` has kWords elements.
Outcome RunKernel(const std::string& body, unsigned threads, unsigned shared_bytes = 0) {
  const std::string source =
      "extern \"C\" __global__ void __launch_bounds__(128) k(int* out) {\n"
      "const int t = threadIdx.x;\n" +
      body + "\n}";
  const char* const chosen = std::getenv(kArchitecture);
  const std::string target = std::string("--offload-arch=") + (chosen ? chosen : "gfx942");
  const char* options[] = {target.c_str(), "-w"};
  hiprtcProgram program = nullptr;
  size_t size = 0;
  hiprtcCreateProgram(&program, source.c_str(), "k", 0, nullptr, nullptr);
  EXPECT_EQ(hiprtcCompileProgram(program, 2, options), HIPRTC_SUCCESS);
  hiprtcGetCodeSize(program, &size);
  std::string code(size, '\0');
  hiprtcGetCode(program, code.data());
  hiprtcDestroyProgram(&program);

  hipModule_t module = nullptr;
  hipFunction_t function = nullptr;
  void* out = nullptr;
  size = sizeof(out);
  void* extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, &out, HIP_LAUNCH_PARAM_BUFFER_SIZE, &size,
                   HIP_LAUNCH_PARAM_END};
  EXPECT_EQ(hipModuleLoadData(&module, code.data()), hipSuccess);
  EXPECT_EQ(hipModuleGetFunction(&function, module, "k"), hipSuccess);
  EXPECT_EQ(hipMalloc(&out, 4 * kWords), hipSuccess);
  Outcome outcome = {hipModuleLaunchKernel(function, 1, 1, 1, threads, 1, 1, shared_bytes, nullptr,
                                           nullptr, extra),
                     std::vector<int>(kWords)};
  if (outcome.result != hipSuccess) return outcome;
  EXPECT_EQ(hipMemcpyAsync(outcome.words.data(), out, 4 * kWords, hipMemcpyDeviceToHost),
            hipSuccess);
  EXPECT_EQ(outcome.words[0], 0) << "work ran before anything waited for it";
  outcome.result = hipStreamSynchronize(nullptr);
  return outcome;
}

void ExpectFault(const std::string& body, hipError_t code, const char* message) {
  EXPECT_EXIT(std::_Exit(RunKernel(body, 128, 16).result == code), testing::ExitedWithCode(1),
              message);
}

TEST(Waves, ShuffleAndVoteAcross64Lanes) {
  const Outcome outcome = RunKernel(
      "const int x = __shfl_xor(t, 32) + 1000 * __shfl(t, 5), votes = __ballot(t == 35) >> 32;\n"
      "if (t < 99) out[t] = x + 1000000 * votes;",
      128);
  ASSERT_EQ(outcome.result, hipSuccess);
  EXPECT_EQ(outcome.words[1], 8'005'033);
  EXPECT_EQ(outcome.words[65], 69'097);
  EXPECT_EQ(outcome.words[99], -1);  // Poison.
}

TEST(Barriers, ThatAreMissingShow) {
  const auto first = [](const std::string& wait) {
    return RunKernel("__shared__ int s[128];\ns[t] = t;" + wait + "if (t == 0) *out = s[127];", 128)
        .words[0];
  };
  EXPECT_EQ(first("__syncthreads();"), 127);
  EXPECT_EQ(first(""), -1);
}

TEST(Launches, KeepToTheirBounds) { EXPECT_EQ(RunKernel("", 256).result, hipErrorLaunchFailure); }

TEST(FaultsDeathTest, OfMemory) {
  ExpectFault("out[t] = 1;", hipErrorIllegalAddress,
              R"(write of 4 bytes .*offset 400 of an allocation of 400 bytes.*thread \(100,0,0\))");
  ExpectFault("*out = *(int*)((char*)out + 2);", hipErrorIllegalAddress, "misaligned read");
  ExpectFault("extern __shared__ int s[];\ns[t] = 1;", hipErrorIllegalAddress,
              R"(in shared memory.*thread \(4,0,0\))");
}

TEST(FaultsDeathTest, OfATrapAfterAMessage) {
  ExpectFault(R"(static char text[3];
      text[0] = 'n', text[1] = 'o';
      const auto line = __ockl_fprintf_append_string_n(__ockl_fprintf_stderr_begin(), "<%s>", 5, 0);
      __ockl_fprintf_append_string_n(line, text, 3, 1);
      __builtin_trap();)",
              hipErrorLaunchFailure, "<no>.*trap in kernel k");
}

TEST(FaultsDeathTest, OfDivergence) {
  ExpectFault("if (t < 64) __syncthreads(); else __syncthreads();", hipErrorLaunchFailure,
              "whole block");
  ExpectFault("if (t != 3) __shfl(t, 0);", hipErrorLaunchFailure, "whole wave");
}

constexpr char kOperands[] = R"(
  typedef float Sums __attribute__((ext_vector_type(4)));
  const Sums d = {};)";

TEST(FaultsDeathTest, OfAMatrixInstruction) {
  const std::string call = "__builtin_amdgcn_mfma_f32_16x16x4f32(1, 1, d, ";
  ExpectFault(kOperands + ("if (t != 3)" + call) + "0, 0, 0);", hipErrorLaunchFailure,
              "whole wave");
  ExpectFault(kOperands + call + "0, 0, 1);", hipErrorNotSupported, "modifiers");
}

TEST(FaultsDeathTest, OfWmmaWhoseHalvesOfAWaveDiffer) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A process simulates one architecture.
  setenv(kArchitecture, "gfx1100", 1);
  ExpectFault(R"(typedef int Bytes __attribute__((ext_vector_type(4)));
      __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, Bytes(t == 21), true, Bytes(0), {}, false);)",
              hipErrorLaunchFailure, "lanes 5 and 21 differ");
  unsetenv(kArchitecture);
}

}  // namespace
