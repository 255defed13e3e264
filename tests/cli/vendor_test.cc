// What the command tells a vendor of whole models: which kernel is wrong, and which are slow.
#include <nlohmann/json.hpp>

#include "cli/command.h"

namespace {

using absl::StrCat;
using nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

// Only the second product has an exp, and the third widens the ranges enough to hide its error.
constexpr char kLayers[] = R"(crossfuse 1
x = input f32[40, 48]
w = input f32[48, 48]
#! input x,w fill=integers:-1:1
h = matmul(exp(div(matmul(max(matmul(x, w), 0), w), 256)), w)
output h
)";

TEST_F(CommandTest, FindsAndSavesTheFirstWrongKernelOfAModel) {
  Write("g.xf", kLayers);
  Run(StrCat("conformance g.xf", kFaulty), 0, "rough_exp");
  EXPECT_THAT(Run(StrCat("conformance g.xf --models --save wrong", kFaulty), 1, "rough_exp"),
              AllOf(ContainsRegex("kernel 1_.*elements are wrong"), HasSubstr("wrong/g.xf")));
  EXPECT_THAT(Read("wrong/g.xf"),
              AllOf(HasSubstr("exp("), HasSubstr("data="), Not(HasSubstr("max("))));
  Run(StrCat("conformance wrong/g.xf", kFaulty), 1, "rough_exp");
  Run("conformance wrong/g.xf", 0);
}

TEST_F(CommandTest, SavesAKernelThatCrashesInATemporaryFolder) {
  Write("g.xf", kLayers);
  before_ = "TMPDIR=$PWD";
  EXPECT_THAT(Run(StrCat("conformance g.xf --models", kFaulty), 1, "crash"),
              AllOf(HasSubstr("CRASH"), HasSubstr("kernel 0_")));
  EXPECT_TRUE(Shell("grep -q 'From g on faulty:0' crossfuse_*/g.xf"));
}

TEST_F(CommandTest, TheBuiltInModelsCatchASkippedRounding) {
  const std::string decoder = "conformance --models --filter decoder_token:T=bf16 --save wrong";
  EXPECT_THAT(Run(StrCat(decoder, kFaulty), 1, "skipped_bf16_rounding"),
              HasSubstr("wrong/models_decoder_token_T_bf16.xf"));
}

TEST_F(CommandTest, TheSpeedReportCountsEachKernelAndSaysWhichWereExpanded) {
  Write("g.xf", R"(crossfuse 1
x = input f32[64, 32]
w = input f32[32, 32]
y = input f32[1000]
output matmul(matmul(x, w), w), reduce(max, mul(y, y), [0]))");
  for (const auto& [fault, form] : {std::pair("none", "native"), {"first_version", "expanded"}}) {
    EXPECT_THAT(Run(StrCat("bench g.xf --html speed.html --json speed.json", kFaulty), 0, fault),
                AllOf(HasSubstr("copy rate"), HasSubstr(form)));
    EXPECT_THAT(Read("speed.html"), AllOf(HasSubstr("Crossfuse speed"), HasSubstr("lost_seconds")));
    const json report = json::parse(Read("speed.json"));
    double operations = 0, lost = 1e9;
    for (const json& kernel : report["kernels"]) {
      EXPECT_THAT(kernel["contraction"].get<std::string>(), testing::AnyOf(form, ""));
      operations += kernel["launches"].get<double>() * kernel["operations"].get<double>();
      const double memory =
          kernel["bytes"].get<double>() / report["bytes_per_second"].get<double>();
      const double peak = report["operations_per_second"]["f32"];
      EXPECT_DOUBLE_EQ(kernel["least_seconds"],
                       std::max(memory, kernel["operations"].get<double>() / peak));
      EXPECT_LE(kernel["lost_seconds"].get<double>(), lost);
      lost = kernel["lost_seconds"];
    }
    EXPECT_EQ(operations, 2 * (2 * 64 * 32 * 32) + 2 * 1000);
  }
  EXPECT_THAT(Run("bench --width 100", 2), HasSubstr("a multiple of 64"));
}

}  // namespace
