#include "crossfuse/device_api/artifact.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

namespace crossfuse::plugin {
namespace {

using ::testing::HasSubstr;
using enum Parameter::Kind;

Kernel Signature() {
  return {.symbols = {Expr::Symbol(0)}, .buffers = {{}}, .scalars = {DType::kF16}};
}

Artifact Example() {
  const Expr n = Expr::Symbol(0);
  return {{.kernels = {{"first", FloorDiv(n + 255, 256), 256},
                       {"second", Min(n, 4), 512, 2, 64, n * 4}},
           .parameters = {{kBuffer}, {kScalar, 2}, {kWorkspace}, {kMultiplier, 4, 0, n + 1}},
           .workspace_bytes = n * 8},
          std::string("a\0binary", 8)};
}

TEST(Artifact, ReadsBack) {
  const absl::StatusOr<Artifact> read = ReadArtifact(WriteArtifact(Example()), Signature());
  ASSERT_EQ(read.status(), absl::OkStatus());
  EXPECT_EQ(read->geometry, Example().geometry);
  EXPECT_EQ(read->binary, Example().binary);
}

TEST(Artifact, MustFitItsKernel) {
  std::vector<Artifact> bad(7, Example());
  bad[0].geometry.parameters[0].index = 1;
  bad[1].geometry.parameters[1].bytes = 4;
  bad[2].geometry.parameters[2].kind = Parameter::Kind{99};
  bad[3].geometry.parameters[3].value = Expr::Symbol(1);
  bad[4].geometry.kernels[0].blocks = Expr::Axis(0, 9);
  bad[5].geometry.kernels[1].threads = 0;
  bad[6].geometry.parameters[0].index = -1;
  for (const Artifact& artifact : bad) {
    EXPECT_THAT(ReadArtifact(WriteArtifact(artifact), Signature()).status().ToString(),
                HasSubstr("does not fit the kernel"));
  }
}

TEST(Artifact, ThatIsDamagedIsRefusedOrStillSafe) {
  const std::string bytes = WriteArtifact(Example());
  int newer = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    EXPECT_FALSE(ReadArtifact(bytes.substr(0, i), Signature()).ok()) << i;
    std::string changed = bytes;
    ++changed[i];
    const absl::StatusOr<Artifact> read = ReadArtifact(changed, Signature());
    newer += read.status() ==
             absl::UnimplementedError("the artifact has version 2, and this reader knows 1");
    if (!read.ok()) continue;
    for (const Parameter& parameter : read->geometry.parameters) Evaluate(parameter, {5});
  }
  EXPECT_EQ(newer, 1);
}

TEST(Parameters, DivideExactly) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    const int bits = trial % 2 == 0 ? 64 : 32;
    const uint64_t largest = (uint64_t{1} << (bits - 1)) - 1;
    const uint64_t d = std::max<uint64_t>((random() & largest) >> random() % (bits - 1), 1);
    const Expr divisor = static_cast<int64_t>(d);
    const unsigned __int128 multiplier = Evaluate({kMultiplier, bits / 8, 0, divisor}, {});
    const uint64_t shift = Evaluate({kShift, 4, 0, divisor}, {});
    for (uint64_t n : {random() & largest, largest, largest / d * d, largest / d * d - 1}) {
      ASSERT_EQ(static_cast<uint64_t>((multiplier * n >> bits) + n) >> shift, n / d);
    }
  }
}

}  // namespace
}  // namespace crossfuse::plugin
