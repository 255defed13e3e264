// Which NVRTC compiles, and for what, where $CUDA_HOME has 12.8 and a wheel has 13. The plugin
// looks only once, so CTest runs each suite in a process of its own, with a driver of that version.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/match.h"
#include "codegen/test_section.h"
#include "crossfuse/device.h"
#include "crossfuse/device_api/artifact.h"

namespace crossfuse {
namespace {

using ::testing::HasSubstr;

// "13", "12 for ARCHITECTURE" or the error.
std::string Compile(const std::string& target, int inputs = 1) {
  Kernel kernel;
  test::TestSection b(kernel, {1}, {});
  int32_t sum = b.Input(DType::kF32, 0);
  for (int i = 1; i < inputs; ++i) sum = b.Apply(Op::kAdd, sum, b.Input(DType::kF32, 0));
  b.Output(0, sum);
  const Plugin& cuda = *FindPlugin("cuda").value();
  const std::string bytes = Serialize(kernel);
  const std::string key =
      cuda.Select(target, bytes, {}, std::vector<int32_t>(kernel.buffers.size(), 64)).value();
  const absl::StatusOr<CompiledKernel> compiled = cuda.Compile(target, bytes, key, false);
  if (!compiled.ok()) return compiled.status().ToString();
  const std::string cubin = plugin::ReadArtifact(compiled->artifact, kernel).value().binary;
  if (absl::StartsWith(cubin, "\177ELF")) return "13";
  return "12 for " + cubin.substr(cubin.find("sm_"));
}

TEST(Driver13, GetsTheNewestNvrtcThatKnowsTheGpu) {
  EXPECT_EQ(Compile("sm_90"), "13");
  EXPECT_EQ(Compile("sm_70"), "12 for sm_70");
  EXPECT_EQ(Compile("sm_101"), "12 for sm_101");
  EXPECT_THAT(Compile("sm_35"), HasSubstr("CROSSFUSE_NVRTC"));
}

TEST(Driver13, AllowsLongParameterListsFromVolta) {
  EXPECT_EQ(Compile("sm_70", 600), "12 for sm_70");
  EXPECT_THAT(Compile("sm_61", 600), testing::ContainsRegex("UNIMPLEMENTED.*allows 4096"));
}

TEST(Driver12, GetsNvrtc12) { EXPECT_EQ(Compile("sm_90"), "12 for sm_90"); }

TEST(Driver12, NeverGetsTheCubinOfATegra) { EXPECT_EQ(Compile("sm_103"), "12 for sm_100"); }

TEST(Driver12, StillCompilesForAGpuThatOnlyNvrtc13Knows) { EXPECT_EQ(Compile("sm_110"), "13"); }

TEST(Driver12, AllowsLongParameterListsOnlyFromItsSecondRelease) {
  EXPECT_THAT(Compile("sm_90", 600), testing::ContainsRegex("UNIMPLEMENTED.*allows 4096"));
}

}  // namespace
}  // namespace crossfuse
