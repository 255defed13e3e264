// The suite is itself tested, by plugins that are wrong on purpose.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/case_host.h"
#include "crossfuse/conformance/check.h"
#include "crossfuse/conformance/fuzz.h"
#include "crossfuse/conformance/runner.h"
#include "crossfuse/conformance/suite.h"
#include "crossfuse/text.h"

namespace crossfuse::conformance {
namespace {

using ::testing::HasSubstr;

std::unique_ptr<Runner> RunnerWith(const std::string& fault) {
  setenv("FAULT", fault.c_str(), /*overwrite=*/1);
  return Runner::Create({.plugin = FAULTY_PLUGIN, .timeout_seconds = fault == "hang" ? 0.2 : 120})
      .value();
}

const Case& QuickCase(absl::string_view name) {
  static const auto& cases = *new std::vector<Case>(BuiltInCases(Tier::kQuick).value());
  return cases.at(std::ranges::find(cases, name, &Case::name) - cases.begin());
}

struct Fault {
  std::string name, caught_by, message;
  Outcome outcome = Outcome::kFail;
};

class FaultyPluginTest : public testing::TestWithParam<Fault> {};

TEST_P(FaultyPluginTest, IsCaughtByTheQuickTier) {
  const Fault& fault = GetParam();
  const Case& c = QuickCase(fault.caught_by);
  const Verdict sound = RunnerWith("none")->Run(c);
  ASSERT_EQ(sound.outcome, Outcome::kPass) << sound.message;
  const Verdict verdict = RunnerWith(fault.name)->Run(c);
  EXPECT_EQ(verdict.outcome, fault.outcome);
  EXPECT_THAT(verdict.message, HasSubstr(fault.message));
}

constexpr char kSimple[] = "ops/pointwise/not:T=bool";
constexpr char kWrong[] = "elements are wrong";

INSTANTIATE_TEST_SUITE_P(
    Faults, FaultyPluginTest,
    testing::Values(
        Fault{"skipped_bf16_rounding", "repros/founding/bf16_norm_feeds_a_power", kWrong},
        Fault{"int8_does_not_wrap", "repros/founding/int8_product_wraps_before_abs", kWrong},
        Fault{"dropped_tail", kSimple, "1 of 2053 elements are wrong, from [2052]"},
        Fault{"write_past_the_end", kSimple, "wrote outside a buffer of 2053 bytes, at byte 2053"},
        Fault{"read_past_the_end", kSimple, "Segmentation fault", Outcome::kCrash},
        Fault{"ignored_strides", "ops/movement/layouts:LAYOUT=steps=1,2:T=f32", kWrong},
        Fault{"changes_an_input", kSimple, "input 0: it was changed"},
        Fault{"neg_subtracts_from_zero", "repros/numerics/negation_flips_the_sign_of_zero", kWrong},
        Fault{"contraction", "repros/numerics/products_round_before_adding", kWrong},
        Fault{"rough_exp", "ops/pointwise/float_unary:OP=exp:T=f32", kWrong},
        Fault{"max_loses_nan", "ops/pointwise/order:OP=max:T=f32", "expected nan"},
        Fault{"sum_skips_an_element", "ops/reduce/exact_sum:T=f32:SHAPE=1,70001:DIMS=1", kWrong},
        Fault{"products_in_tf32", "ops/matmul/accuracy:T=f32", kWrong},
        Fault{
            "bytes_are_all_signed",
            "ops/contract/saturating_bytes:A=u8:X=255:255:128:B=i8:Y=-128:-128:127:M=20:ORDER=0,1",
            kWrong},
        Fault{"hides_faults", "ops/faults/gather:BAD=50", "unreported"},
        Fault{"answers_every_query", "abi:CHECK=queries", "XF_NOT_FOUND"},
        Fault{"declines_everything", kSimple, ""},
        Fault{"crash", kSimple, "Segmentation fault", Outcome::kCrash},
        Fault{"hang", kSimple, "no result after", Outcome::kTimeout}),
    [](const auto& info) { return info.param.name; });

TEST(RunnerTest, APluginOfTheFirstVersionGetsContractionsExpanded) {
  const std::unique_ptr<Runner> runner = RunnerWith("first_version");
  int count = 0;
  const std::vector<Case> cases = BuiltInCases(Tier::kQuick).value();
  for (const Case& c : cases) {
    if (!MatchesPattern(c.name, "/contract")) continue;
    const Verdict verdict = runner->Run(c);
    EXPECT_EQ(verdict.outcome, Outcome::kPass) << c.name << ": " << verdict.message;
    ++count;
  }
  EXPECT_GT(count, 10);
}

TEST(RunnerTest, ACrashCostsOneCase) {
  // With no elements there is no launch, and so no crash.
  const Case harmless = ParseCases("crossfuse 1\nx = input f32[0]\noutput neg(x)", "").value()[0];
  std::vector<Outcome> outcomes(3);
  RunnerWith("crash")->Run(
      3, [&](int64_t i) { return i == 1 ? QuickCase(kSimple) : harmless; },
      [&](int64_t i, const Verdict& verdict) {
        outcomes[i] = verdict.outcome;
        return true;
      });
  EXPECT_THAT(outcomes, testing::ElementsAre(Outcome::kPass, Outcome::kCrash, Outcome::kPass));
}

// Loading a plugin here would rule out forking, so this runs in a process of its own.
void CheckARealRun() {
  setenv("FAULT", "max_loses_nan", /*overwrite=*/1);
  Device& device = *OpenDevice({.plugin = FAULTY_PLUGIN}).value();
  Case c = ParseCases(R"xf(crossfuse 1
symbol n
x = input f32[n, 3]
y = input f32[n, 3]
limit = scalar f32
#! input x steps=0,2 offset=1
z = result(call("copy", [neg(x)]), 0, f32[n, 3], strides=[1, n])
update y = add(y, z)
output result(call("copy", [max(z, limit)]), 0, f32[n, 3]), y
)xf",
                      "")
               .value()[0];
  const std::unique_ptr<Program> program = Program::Create(c.graph, &device).value();
  CaseHost host(device);
  const auto run = [&] {
    return RunChecked(*program, MakeArguments(c, {})->View(), &host).value();
  };
  EXPECT_FALSE(run().mismatch);
  EXPECT_EQ(run().coverage.exact, 3 * 64 * 3);
  c.inputs["limit"].fill = "values:nan";
  const Mismatch mismatch = run().mismatch.value();
  EXPECT_THAT(mismatch.message, HasSubstr("operand 0 of copy: 192 of 192 elements are wrong"));
  const Verdict again = Judge(ParseCases(mismatch.case_text, "").value()[0], device);
  EXPECT_EQ(again.outcome, Outcome::kFail);
  EXPECT_THAT(mismatch.message, testing::EndsWith(again.message.substr(again.message.find(':'))));
  std::exit(testing::Test::HasFailure() ? 1 : 0);
}

TEST(CheckTest, AMismatchBetweenCallsBecomesACaseWithTheSameValues) {
  EXPECT_EXIT(CheckARealRun(), testing::ExitedWithCode(0), "");
}

TEST(ShrinkTest, TakesAHundredNodesDownToTheFaultyOp) {
  std::string text = "crossfuse 1\nsymbol n\n#! let n=200\n%0 = input f32[n, 6]\n";
  for (int i = 1; i < 100; ++i) {
    absl::StrAppend(&text, "%", i, " = ",
                    i == 20      ? "exp"
                    : i % 2 == 0 ? "abs"
                                 : "neg",
                    "(%", i - 1, ")\n");
  }
  const Case large = ParseCases(text + "output %99", "").value()[0];
  ASSERT_EQ(large.graph.size(), 100);
  const std::unique_ptr<Runner> runner = RunnerWith("rough_exp");
  const auto fails = [&](const Case& c) { return runner->Run(c).outcome == Outcome::kFail; };
  ASSERT_TRUE(fails(large));
  const Case small = Shrink(large, fails);
  EXPECT_EQ(small.graph.size(), 2);
  EXPECT_THAT(PrintCase(small), HasSubstr("exp("));
  EXPECT_TRUE(fails(small));
}

}  // namespace
}  // namespace crossfuse::conformance
