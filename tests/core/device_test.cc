// What the runtime asks of a device, and how it bears the device's failures.
#include "absl/strings/match.h"
#include "core/graphs.h"
#include "core/staged_device.h"
#include "crossfuse/internal/products.h"

namespace crossfuse::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

class DeviceTest : public testing::Test {
 protected:
  std::unique_ptr<Program> Make(absl::string_view text, CompileOptions options) {
    return Program::Create(Parse(text), device.get(), options).value();
  }
  // The variants that one more call launches, whose results must be right.
  std::string Launches(const Program& program, const std::vector<int64_t>& symbols = {}) {
    script.launched.clear();
    ExpectSameAsReference(program, InputsOf(program.graph(), symbols));
    return script.launched;
  }

  static inline const CompileOptions kPlain = {.offload = true};
  static inline const CompileOptions kTuned = {.offload = true, .autotune = true};
  StagedDevice device;
  Script& script = StagedDevice::script;
};

TEST(Products, AreNotPlannedForALibraryThatThePluginLacks) {
  EXPECT_FALSE(FindDevice("cpu").value()->capabilities().library_matmul);
}

TEST(Products, AreGeneratedUpToTheRowsThatThePluginNames) {
  using enum DType;
  const StagedDevice device({.answers = {{"contraction_rows:bf16", "16"},
                                         {"contraction_rows:i8", "0"},
                                         {"contraction_rows:f32", "no number"}}});
  Capabilities can = device.get()->capabilities();
  const auto generates = [&](ProductRequest product) {
    return ChooseProduct(can, product).generate;
  };
  can.kernel_version = 2;
  EXPECT_TRUE(generates({kBF16, 16, 4096}));
  EXPECT_TRUE(generates({kBF16, 4096, 16}));
  EXPECT_FALSE(generates({kBF16, 17, 17}));
  EXPECT_THAT(ChooseProduct(can, {kBF16, 17, 17}).reason, HasSubstr("bf16 up to 16 rows"));
  EXPECT_TRUE(generates({kBF16, 17, 17, /*tuned_library=*/false}));
  EXPECT_FALSE(generates({kU8, 1, 1}));
  EXPECT_FALSE(generates({kI64, 1, 1}));
  EXPECT_TRUE(generates({kF32, 4096, 4096}));
  can.kernel_version = 1;
  EXPECT_FALSE(generates({kF32, 1, 1, /*tuned_library=*/false}));
}

using Tuning = DeviceTest;
constexpr absl::string_view kRowSums = "symbol n\nx = input f32[n, 40]\noutput reduce(sum, x, [1])";

TEST_F(Tuning, IsOffUnlessAskedFor) {
  EXPECT_EQ(Launches(*Make(kRowSums, kPlain), {9}), "0");
  setenv("CROSSFUSE_AUTOTUNE", "1", 1);
  const auto program = Make(kRowSums, kPlain);
  unsetenv("CROSSFUSE_AUTOTUNE");
  EXPECT_THAT(Launches(*program, {9}), EndsWith("21"));
}

TEST_F(Tuning, KeepsTheFastestForNearSizesAndOtherPrograms) {
  const auto program = Make(kRowSums, kTuned);
  EXPECT_THAT(Launches(*program, {9}), AllOf(HasSubstr("01"), HasSubstr("12"), EndsWith("1")));
  script.seconds = "321";
  EXPECT_EQ(Launches(*program, {9}), "1");
  EXPECT_EQ(Launches(*program, {10}), "1");
  EXPECT_EQ(Launches(*Make(kRowSums, kTuned), {11}), "1");
  EXPECT_THAT(Launches(*program, {40}), AllOf(HasSubstr("01"), EndsWith("2")));
}

TEST_F(Tuning, ClimbsThroughNeighboursWhileTheyAreFaster) {
  script.seconds = "9875461";
  EXPECT_THAT(Launches(*Make(kRowSums, kTuned), {9}),
              AllOf(HasSubstr("45"), testing::Not(HasSubstr("6")), EndsWith("4")));
  EXPECT_EQ(Launches(*Make(kRowSums, kTuned), {9}), "4");
  script.seconds = "987c1";
  EXPECT_THAT(Launches(*Make(kRowSums, kTuned), {40}), EndsWith("2"));
}

TEST_F(Tuning, DoesWithoutNeighboursForAnEarlierPlugin) {
  script.seconds = "9871";
  script.has_neighbours = false;
  EXPECT_THAT(Launches(*Make(kRowSums, kTuned), {9}), EndsWith("2"));
}

TEST_F(Tuning, TimesInputsAsColdAsTheWholeRunLeavesThem) {
  // The kernel that reads the first input has a tenth of the run's bytes.
  const auto addresses = [&](const char* cache_bytes, absl::string_view op) {
    script.answers["cache_bytes"] = cache_bytes;
    script.refuses = [](const Kernel& kernel) { return kernel.sections.size() > 1; };
    const auto program = Make(
        absl::StrCat("x = input f32[256]\ny = input f32[2304]\noutput ", op, "(x), ", op, "(y)"),
        {.autotune = true});
    std::vector<Tensor> inputs = InputsOf(program->graph());
    const std::vector<Tensor> want = RunReference(program->graph(), {inputs}).value();
    for (Tensor& input : inputs) input = input.CopyTo(device.get()).value();
    script.first_buffers.clear();
    EXPECT_EQ(Values(*program->Run({inputs}).value()[0].CopyTo(nullptr)), Values(want[0]));
    return script.first_buffers.size();
  };
  EXPECT_EQ(addresses("16384", "neg"), 1 + 1);
  EXPECT_EQ(addresses("4096", "abs"), 8 + 1);
}

TEST_F(Tuning, LeavesTheDefaultOnATie) {
  script.seconds = "222";
  EXPECT_THAT(Launches(*Make(kRowSums, kTuned), {9}), EndsWith("20"));
}

TEST_F(Tuning, PassesOverCandidatesThatFail) {
  script.seconds = "3x2";
  EXPECT_THAT(Launches(*Make(kRowSums, kTuned), {9}), EndsWith("2"));
  script.seconds = "32c";
  EXPECT_THAT(Launches(*Make("x = input f32[9]\noutput neg(x)", kTuned)), EndsWith("1"));
}

TEST_F(Tuning, AppliesUpdatesAndAccumulationsOnce) {
  for (const char* text : {"x = input f32[50]\nupdate x = add(x, 1)",
                           R"(x = input f32[6]
                              u = input f32[30]
                              i = input i64[30]
                              output scatter(x, u, [i], [0], sum))",
                           R"(x = input f32[6]
                              u = input f32[30]
                              i = input i64[30]
                              update x = scatter(x, u, [i], [0], sum))"}) {
    EXPECT_THAT(Launches(*Make(text, kTuned)), EndsWith("21")) << text;
  }
}

TEST_F(Tuning, SkipsKernelsThatRepeatingWouldHarm) {
  // Each run would bring the divisor nearer to zero.
  EXPECT_EQ(Launches(*Make("x = input i32[50]\nupdate x = sub(div(x, x), 1)", kTuned)), "0");
  CompileOptions deterministic = kTuned;
  deterministic.numerics.deterministic = true;
  EXPECT_EQ(Launches(*Make(kRowSums, deterministic), {9}), "0");
}

TEST_F(Tuning, WaitsUntilACaptureHasEnded) {
  struct Borrowing : Host {
    std::optional<xf_stream> Stream() override { return this; }
  } host;
  const auto program = Make(kRowSums, {.autotune = true});
  const std::vector<Tensor> inputs = {Filled(DType::kF32, {9, 40}).CopyTo(device.get()).value()};
  script.capturing = true;
  script.waits = 0;
  ASSERT_TRUE(program->Run({inputs}, &host).ok());
  EXPECT_EQ(script.launched, "0");
  EXPECT_EQ(script.waits, 0);
  script.capturing = false;
  ASSERT_TRUE(program->Run({inputs}, &host).ok());
  EXPECT_THAT(script.launched, EndsWith("21"));
}

class Refusal : public DeviceTest {
 protected:
  // Two sections that share a launch, and then one that fuses a sine with a sum.
  std::vector<std::string> Names() {
    struct Recorder : Host {
      void OnLaunch(const LaunchInfo& info) override { names.push_back(info.name); }
      std::vector<std::string> names;
    } host;
    const auto program = Make(R"(
        x = input f32[30, 40]
        y = input f32[70]
        rows = reduce(max, exp(x), [1])
        output log(tanh(y)), reduce(sum, sin(rows), [0]))",
                              kPlain);
    ExpectSameAsReference(*program, InputsOf(program->graph()), &host);
    return host.names;
  }
  static bool Has(const Kernel& kernel, absl::string_view text) {
    return absl::StrContains(ToString(kernel), text);
  }
};

TEST_F(Refusal, OfAFusionSplitsOnlyThatGroup) {
  EXPECT_THAT(Names(), ElementsAre("exp_max_tanh_log", "sin_sum"));
  script.refuses = [](const Kernel& k) { return Has(k, "sin") && Has(k, "sum"); };
  EXPECT_THAT(Names(), ElementsAre("exp_max_tanh_log", "sin", "sum", "copy"));
}

TEST_F(Refusal, OfASharedLaunchKeepsItsSectionsFused) {
  script.refuses = [](const Kernel& k) { return k.sections.size() > 1; };
  EXPECT_THAT(Names(), UnorderedElementsAre("exp_max", "tanh_log", "sin_sum"));
}

TEST_F(Refusal, OfOneOpIsTheCallsError) {
  script.refuses = [](const Kernel& k) { return Has(k, "sin"); };
  const auto program = Make("x = input f32[9]\noutput exp(sin(x))", kPlain);
  const absl::Status status = program->Run({InputsOf(program->graph())}).status();
  EXPECT_TRUE(absl::IsUnimplemented(status));
  EXPECT_THAT(status.message(), HasSubstr("(in kernel sin)"));
}

using Failure = DeviceTest;

// Fails the first call of a function, then the second, and so on until the run gets by.
TEST_F(Failure, AnywhereIsAnErrorThatLeavesTheInputsAndTheProgramIntact) {
  for (const std::string function :
       {"select", "compile", "load", "prepare", "alloc", "launch", "synchronize"}) {
    int failures = 0;
    for (int nth = 1; failures == nth - 1; ++nth) {
      device = StagedDevice();
      const auto program = Make(R"(
          x = input f32[30, 40]
          total = reduce(sum, reduce(max, x, [1]), [0])
          update x = sub(x, total))",
                                kPlain);
      const std::vector<Tensor> inputs = InputsOf(program->graph());
      const std::vector<double> before = Values(inputs[0]);
      script.countdowns[function] = nth;
      const absl::Status status = program->Run({inputs}).status();
      if (status.ok()) continue;
      ++failures;
      EXPECT_THAT(status.message(), HasSubstr("injected into " + function));
      const bool is_of_a_kernel = function != "alloc" && function != "synchronize";
      if (is_of_a_kernel) EXPECT_THAT(status.message(), HasSubstr("(in kernel "));
      // The last wait is for the results' way back, which has then begun.
      if (function != "synchronize") EXPECT_EQ(Values(inputs[0]), before) << status;
      ExpectSameAsReference(*program, inputs);
    }
    EXPECT_GE(failures, 2) << function;
  }
}

TEST_F(Failure, ToAllocateComesBeforeAnyInputIsUpdated) {
  struct Stingy : Host {
    absl::StatusOr<Tensor> Allocate(DType dtype, const Sizes& sizes, const Sizes& strides,
                                    Device* device) override {
      if (--countdown == 0) return absl::ResourceExhaustedError("no memory");
      return Host::Allocate(dtype, sizes, strides, device);
    }
    int countdown = 0;
  } host;
  const auto program = OnCpu(Parse(R"(
      x = input f32[300, 500]
      y = input f32[700, 400]
      cache = input f32[6]
      i = input i64[2]
      update cache = scatter(cache, broadcast(f32(9), [2]), [i], [0])
      update x = neg(x)
      rows = reduce(sum, y, [1])
      output reduce(max, rows, [0]), exp(sub(rows, reduce(sum, rows, [0]))))"));
  const std::vector<Tensor> inputs = InputsOf(program->graph());
  const std::vector<double> x = Values(inputs[0]), cache = Values(inputs[2]);
  int failures = 0;
  for (host.countdown = 1; !program->Run({inputs}, &host).ok(); host.countdown = failures + 1) {
    ++failures;
    ASSERT_EQ(Values(inputs[0]), x) << "at allocation " << failures;
    ASSERT_EQ(Values(inputs[2]), cache) << "at allocation " << failures;
  }
  EXPECT_GE(failures, 2);
}

}  // namespace
}  // namespace crossfuse::test
