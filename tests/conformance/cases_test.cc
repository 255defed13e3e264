// The case format, the built-in cases, expectations and the random generator. None needs a device.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "absl/strings/str_format.h"
#include "crossfuse/conformance/fuzz.h"
#include "crossfuse/conformance/suite.h"
#include "crossfuse/internal/reference_parts.h"
#include "judge/bounds.h"
#include "judge/range.h"

namespace crossfuse::conformance {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Case One(const std::string& body) { return ParseCases("crossfuse 1\n" + body, "one").value()[0]; }

std::string ErrorOf(const std::string& body) {
  const absl::StatusOr<std::vector<Case>> cases = ParseCases("crossfuse 1\n" + body, "");
  const absl::Status status = cases.ok()
                                  ? MakeArguments(cases->front(), cases->front().rounds[0]).status()
                                  : cases.status();
  return std::string(status.message());
}

TEST(CaseTest, ExpandsSectionsAndParameters) {
  const std::vector<Case> cases = ParseCases(R"(crossfuse 1
#! launches 1
#! case a
#! for T in i8 f32
#! for N/NN in 1/2 3/4
#! quick T=f32 N=3
x = input $T[$N, $NN]
#! case b
#! full
)",
                                             "file")
                                      .value();
  ASSERT_EQ(cases.size(), 5);
  EXPECT_EQ(cases[3].name, "file/a:T=f32:N=3:NN=4");
  EXPECT_EQ(cases[3].graph.Describe(Value{0}), "f32[3, 4]");
  EXPECT_EQ(cases[2].tier, Tier::kDefault);
  EXPECT_EQ(cases[3].tier, Tier::kQuick);
  EXPECT_EQ(cases[4].tier, Tier::kFull);
  EXPECT_EQ(cases[4].max_launches, 1);
}

TEST(CaseTest, ErrorsPointIntoTheFile) {
  EXPECT_THAT(ErrorOf("#! case a\n\n#! case b\nx = nope(1)"), HasSubstr("5:5: "));
  EXPECT_EQ(ErrorOf("#! lunches 1"), "2:1: there is no directive called 'lunches'");
  EXPECT_EQ(ErrorOf("#! let n=1"), "2:1: there is no symbol called 'n'");
  EXPECT_EQ(ErrorOf("#! input x offset=1"), "2:1: there is no input or scalar called 'x'");
  EXPECT_EQ(ErrorOf("symbol n >= 2\n#! let n=1"), "n is 1, but must be at least 2");
  const std::string x = "x = input f32[2, 2]\n#! input x ";
  EXPECT_THAT(ErrorOf(x + "steps=-1,1"), HasSubstr("not negative"));
  EXPECT_THAT(ErrorOf(x + "steps=1"), HasSubstr("needs 2 entries"));
  EXPECT_THAT(ErrorOf(x + "order=0,2"), HasSubstr("each dim once"));
  EXPECT_THAT(ErrorOf(x + "steps=9223372036854775807,2"), HasSubstr("64 bits"));
  EXPECT_THAT(ErrorOf(x + "fill=integers:3:1"), HasSubstr("is not one of"));
}

TEST(CaseTest, ADirectiveIsAnyCommentThatStartsAsOne) {
  const Case c = One(R"xf(symbol n  #! let n=3  # A remark.
x = input f32[  #! seed 5
  n] "a \" #! seed 6"  #! launches 2
y = neg(x)  # Not now: #! seed 7
output y  #! Mind this line.
)xf");
  EXPECT_EQ(c.rounds[0].at("n"), 3);
  EXPECT_EQ(c.seed, 5);
  EXPECT_EQ(c.max_launches, 2);
  EXPECT_EQ(ErrorOf("output f32(1)  #! let n=1"), "2:1: there is no symbol called 'n'");
  EXPECT_THAT(ErrorOf("#! deterministic #! seed 1"), HasSubstr("only one directive"));

  const std::vector<Case> cases =
      ParseCases("crossfuse 1  #! case a\noutput $T(1)  #! for T in i8 u8\n#! case b", "f").value();
  ASSERT_EQ(cases.size(), 3);
  EXPECT_EQ(cases[1].name, "f/a:T=u8");
  EXPECT_TRUE(cases[2].graph.outputs().empty());
}

TEST(CaseTest, MeasuresAnExpansionBeforeMakingIt) {
  const auto repeat = [](const std::string& text, int times) {
    std::string all;
    while (times-- > 0) all += text;
    return all;
  };
  const auto error = [](const std::string& text) { return CountCases(text).status().ToString(); };
  const std::string many =
      "#! for A in" + repeat(" 1", 100) + "\n#! for B in" + repeat(" 1", 200) + "\n";
  EXPECT_EQ(CountCases(many).value(), 20000);
  EXPECT_THAT(error(many + "#! for C in 1 2"), HasSubstr("20000 combinations"));
  EXPECT_THAT(error("#! for A in" + repeat(" 1", 100000)), HasSubstr("65536 words"));
  EXPECT_THAT(error(many + repeat("#! for C in 1\n", 300)), HasSubstr("256 parameters"));
  EXPECT_THAT(error(many + repeat("#! case a\n", 6)), HasSubstr("100000 cases"));
  EXPECT_THAT(error(many + repeat("output f32(1)\n", 300)), HasSubstr("written out"));
  EXPECT_THAT(error("#! for A in " + repeat("1", 20000) + "\n# " + repeat("$A", 20000)),
              HasSubstr("written out"));
  EXPECT_THAT(error("#! input x" + repeat(",x", 20000) + " data=" + repeat("A", 20000)),
              HasSubstr("written out"));
}

TEST(CaseTest, LaysInputsOut) {
  const Case c =
      One("x = input i16[2, 3, 4]\n#! input x order=2,0,1 steps=1,2,1 gaps=0,1,0 "
          "offset=3 fill=values:7:8");
  const Tensor x = MakeArguments(c, {})->inputs[0];
  EXPECT_THAT(x.strides, ElementsAre(7, 2, 14));
  EXPECT_EQ(x.offset, 6);
  EXPECT_EQ(reference::LoadBits(x.data(), 2, 14), 8);
}

TEST(SuiteTest, EveryCaseHasItsOwnName) {
  const std::vector<Case> cases = BuiltInCases(Tier::kFull).value();
  std::set<std::string> names;
  for (const Case& c : cases) EXPECT_TRUE(names.insert(c.name).second) << c.name;
}

TEST(SuiteTest, CoversEveryOpOnEveryTypeThatItTakes) {
  std::set<std::pair<Op, DType>> covered;
  const std::vector<Case> cases = BuiltInCases(Tier::kDefault).value();
  for (const Case& c : cases) {
    for (int id = 0; MatchesPattern(c.name, "ops/pointwise") && id < c.graph.size(); ++id) {
      const Node& node = c.graph.node(id);
      if (node.kind != NodeKind::kPointwise) continue;
      covered.emplace(node.op, c.graph.dtype(node.operands.back()));
    }
  }
  for (const OpInfo& info : AllOps()) {
    for (const DType dtype : kAllDTypes) {
      std::vector<DType> operands(info.arity, dtype);
      if (info.op == Op::kSelect) operands[0] = DType::kBool;
      EXPECT_EQ(covered.contains({info.op, dtype}),
                ResultType(info.op, operands, dtype).has_value())
          << info.name << " " << Name(dtype);
    }
  }
}

TEST(ExpectationsTest, SkipOnlyOptionalFeatures) {
  const Expectations expectations = *Expectations::Parse("# why\nunsupported f64 no such unit\n");
  EXPECT_EQ(expectations.Skip(One("output f64(1)"))->message, "f64: no such unit");
  EXPECT_FALSE(expectations.Skip(One("output f32(1)")));
  EXPECT_FALSE(Expectations::Parse("unsupported f32 too hard").ok());
  EXPECT_FALSE(Expectations::Parse("fail everything").ok());
}

TEST(ExpectationsTest, AListedPassIsAFailure) {
  const Expectations expectations = *Expectations::Parse("fail o*e a compiler bug");
  Case c = One("");
  EXPECT_EQ(expectations.Apply(c, {Outcome::kCrash}).outcome, Outcome::kExpectedFailure);
  EXPECT_EQ(expectations.Apply(c, {Outcome::kPass}).outcome, Outcome::kUnexpectedPass);
  EXPECT_TRUE(IsFailure(Outcome::kUnexpectedPass));
  c.name = "two";
  EXPECT_EQ(expectations.Apply(c, {Outcome::kFail}).outcome, Outcome::kFail);
}

// The least and the greatest value allowed for the first element of the first output.
std::pair<double, double> Allowed(const std::string& body) {
  const Case c = One(body);
  const Bounds bounds = ComputeBounds(c.graph, *MakeArguments(c, {}))->outputs[0];
  const auto first = [](const Tensor& x) {
    return Literal{x.dtype, reference::LoadBits(x.data(), ByteSize(x.dtype), 0)}.AsDouble();
  };
  return {first(bounds.low), first(bounds.high)};
}

TEST(BoundsTest, AreAsTightAsTheContract) {
  using Pair = std::pair<double, double>;
  EXPECT_EQ(Allowed("output exp2(f32(1))"), Pair(2 - 0x1p-22, 2 + 0x1p-21));
  EXPECT_EQ(Allowed("output exp(f32(0))"), Pair(1, 1));
  EXPECT_EQ(Allowed("output cast(exp2(f32(1)), bf16)"), Pair(2, 2));
  EXPECT_EQ(Allowed("output floor(exp2(f32(1)))"), Pair(1, 2));
  EXPECT_EQ(Allowed("output reduce(sum, broadcast(f32(3), [5000]), [0])"), Pair(15000, 15000));
  EXPECT_EQ(Allowed("output div(1, max(f32(0), -0))"), Pair(-INFINITY, INFINITY));
  // Either of two very different values, alone in a sum.
  EXPECT_EQ(
      Allowed(
          "output scan(sum, select(eq(exp2(f32(1)), 2), broadcast(f32(1), [1]), 0x71800000), 0)"),
      Pair(1, 0x1p100));
  const auto [low, high] = Allowed("output reduce(sum, broadcast(f32(0.1), [10]), [0])");
  EXPECT_NEAR(low, 1 - 5e-7, 1e-7);
  EXPECT_NEAR(high, 1 + 5e-7, 1e-7);
}

TEST(BoundsTest, AContractionIsExactIfEveryOrderIs) {
  using Pair = std::pair<double, double>;
  const auto dot = [](const std::string& a, const std::string& b, int k, const char* type = "f32") {
    return Allowed(absl::StrFormat(
        "output contract(broadcast(%s, [%d]), broadcast(%s, [%d]), %s, summed=[[0], [0]])", a, k, b,
        k, type));
  };
  // Short sums and long ones are bounded by different code.
  for (const int k : {8, 4096}) {
    EXPECT_EQ(dot("f32(3)", "f32(-0.25)", k), Pair(-0.75 * k, -0.75 * k));
    EXPECT_EQ(dot("bf16(17)", "bf16(17)", k), Pair(289 * k, 289 * k));
    EXPECT_EQ(dot("bf16(17)", "bf16(17)", k, "bf16"), Pair(288 * k, 288 * k));
    EXPECT_EQ(dot("u8(255)", "i8(-128)", k, "i32"), Pair(-32640 * k, -32640 * k));
    EXPECT_EQ(dot("f32(inf)", "f32(2)", k), Pair(INFINITY, INFINITY));
    EXPECT_TRUE(std::isnan(dot("f32(inf)", "f32(0)", k).first));

    const double sum = k * double{0.1F} * double{0.3F}, allowed = sum * 2 * k * 0x1p-24;
    const auto [low, high] = dot("f32(0.1)", "f32(0.3)", k);
    EXPECT_NEAR(sum - low, allowed, allowed / 8);
    EXPECT_NEAR(high - sum, allowed, allowed / 8);
    // Each of these products may vanish.
    EXPECT_LE(dot("f32(0x1a000000)", "f32(0x1a000000)", k).first, 0);
    // Only in bf16 may a subnormal factor, or an exact subnormal product, be taken for zero.
    EXPECT_EQ(dot("f32(0x00010000)", "f32(0x71800000)", k), Pair(k * 0x1p-33, k * 0x1p-33));
    EXPECT_EQ(dot("f16(0x0001)", "f16(1)", k), Pair(k * 0x1p-24, k * 0x1p-24));
    EXPECT_LE(dot("bf16(0x0001)", "bf16(0x7180)", k).first, 0);
    EXPECT_LE(dot("bf16(0x0080)", "bf16(0.5)", k).first, 0);
    EXPECT_EQ(dot("bf16(0x0080)", "bf16(1)", k), Pair(k * 0x1p-126, k * 0x1p-126));
    // The first factor is 1 or 2.
    const auto [least, most] = dot("floor(exp2(f32(1)))", "f32(-3)", k);
    EXPECT_NEAR(least, -6 * k, k / 100.0);
    EXPECT_NEAR(most, -3 * k, k / 100.0);
  }
}

TEST(BoundsTest, ASoftmaxContractionAllowsRoundedWeightsAndLittleElse) {
  using Pair = std::pair<double, double>;
  const auto allowed = [](const std::string& scores, const std::string& values,
                          const char* result = "softmax_contract(s, v)") {
    return Allowed(absl::StrCat("j = cast(iota([1, 4], 1), f32)\nw = reshape(j, [4, 1])\ns = ",
                                scores, "\nv = ", values, "\noutput ", result));
  };
  const auto radius = [](Pair range, double center) {
    EXPECT_TRUE(range.first < center && center < range.second) << center;
    return (range.second - range.first) / 2;
  };
  EXPECT_LT(radius(allowed("mul(j, 0)", "w"), 1.5), 4e-6);
  EXPECT_NEAR(radius(allowed("mul(j, 0)", "cast(w, bf16)"), 1.5), 1.5 * 0x1p-7, 1e-5);
  EXPECT_LT(radius(allowed("mul(j, 0)", "cast(w, bf16)", "softmax_log_sum_exp(s, v)"), std::log(4)),
            4e-6);
  EXPECT_EQ(allowed("add(j, -inf)", "div(w, 0)"), Pair(0, 0));
  EXPECT_EQ(allowed("add(j, -inf)", "w", "softmax_log_sum_exp(s, v)"), Pair(-INFINITY, -INFINITY));
  EXPECT_TRUE(std::isnan(allowed("div(1, j)", "w").first));

  // The last value is infinite. It has a weight, a weight of zero, or no term.
  const std::string values = "div(1, sub(3, w))";
  EXPECT_EQ(allowed("j", values), Pair(INFINITY, INFINITY));
  EXPECT_TRUE(std::isnan(allowed("select(eq(j, 3), -inf, j)", values).first));
  EXPECT_EQ(allowed("j", values, "softmax_contract(s, v, diagonal=2)"), Pair(-INFINITY, INFINITY));
}

bool HasContraction(const Case& c) {
  for (int id = 0; id < c.graph.size(); ++id) {
    if (c.graph.node(id).kind == NodeKind::kContract) return true;
  }
  return false;
}

TEST(FuzzTest, TheShareOfContractionsChangesNoOtherGraph) {
  int with = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Case all = RandomCase(seed, {.contractions = 100});
    const Case none = RandomCase(seed, {.contractions = 0});
    const Case half = RandomCase(seed, {.contractions = 50});
    ASSERT_TRUE(all.graph.status().ok()) << seed << ": " << all.graph.status();
    EXPECT_TRUE(HasContraction(all) && !HasContraction(none)) << seed;
    EXPECT_EQ(PrintCase(half), PrintCase(HasContraction(half) ? all : none));
    with += HasContraction(half);
  }
  EXPECT_NEAR(with, 100, 25);
}

TEST(ShrinkTest, LeavesAContractionWithSmallInputs) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const Case small = Shrink(RandomCase(seed, {.contractions = 100}), HasContraction);
    EXPECT_LE(small.graph.size(), 3) << PrintCase(small);
    for (const Value input : small.graph.inputs()) {
      EXPECT_LE(Product(small.graph.shape(input)).max(), 1) << PrintCase(small);
    }
  }
}

TEST(FuzzTest, CasesAreValidAndMostlyPinnedDown) {
  uint32_t kinds = 0;
  int64_t elements = 0, unconstrained = 0;
  for (uint64_t seed = 0; seed < 1500; ++seed) {
    const Case generated = RandomCase(seed, {.max_elements = 500, .sorts = 5});
    ASSERT_TRUE(generated.graph.status().ok()) << seed << ": " << generated.graph.status();
    const std::string text = PrintCase(generated);
    const Case c = ParseCases(text, "").value()[0];
    ASSERT_EQ(PrintCase(c), text);
    for (int id = 0; id < c.graph.size(); ++id)
      kinds |= 1 << static_cast<int>(c.graph.node(id).kind);
    for (const Round& round : c.rounds) {
      const absl::StatusOr<CaseArguments> arguments = MakeArguments(c, round);
      ASSERT_TRUE(arguments.ok()) << arguments.status() << "\n" << text;
      const absl::StatusOr<GraphBounds> bounds = ComputeBounds(c.graph, *arguments);
      ASSERT_TRUE(bounds.ok()) << bounds.status() << "\n" << text;
      for (const Bounds& output : bounds->outputs) {
        const Order order(output.value.dtype);
        const Tensor parts[] = {*reference::RowMajor(output.low), *reference::RowMajor(output.high),
                                *reference::RowMajor(output.value)};
        for (int64_t i = 0; i < output.value.numel(); ++i, ++elements) {
          const auto at = [&](int k) {
            return reference::LoadBits(parts[k].data(), ByteSize(order.dtype()), i);
          };
          ASSERT_TRUE(order.Contains({at(0), at(1)}, at(2))) << "element " << i << "\n" << text;
          unconstrained += Range{at(0), at(1)} == order.Anything();
        }
      }
    }
  }
  EXPECT_EQ(kinds, (2U << static_cast<int>(NodeKind::kArgSort)) - 1);
  EXPECT_LT(unconstrained, elements / 20);
}

}  // namespace
}  // namespace crossfuse::conformance
