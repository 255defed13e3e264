// Which schedules attention and decoding get, and what the real compiler makes of them at the sizes
// of real models. The conformance runs on the simulator judge their results.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/suite.h"
#include "crossfuse/internal/planning.h"

namespace crossfuse {
namespace {

using conformance::Case;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

const Plugin& Cuda() {
  static const Plugin* const plugin = LoadPlugin(CUDA_PLUGIN).value();
  return *plugin;
}

// The variant of each launch, and then the compiler's report if `compiles`. With `replans`, the
// core plans around what the plugin refuses.
std::vector<std::string> Variants(const Case& c, const std::string& target, bool compiles,
                                  bool replans = false) {
  std::vector<std::string> variants;
  const auto arguments = conformance::LayOutArguments(c, c.rounds[0]).value();
  const auto launches = PlanLaunches(c.graph, arguments.View(), {}, &Cuda(), replans ? target : "");
  for (const PlannedLaunch& launch : launches.value()) {
    const std::string kernel = Serialize(launch.kernel);
    const auto variant = Cuda().Select(target, kernel, launch.symbols, launch.alignments);
    variants.push_back(variant.value_or("refused"));
    if (!compiles || !variant.ok()) continue;
    const auto compiled = Cuda().Compile(target, kernel, *variant, false);
    variants.back() += "\n" + (compiled.ok() ? compiled->report : compiled.status().ToString());
  }
  return variants;
}

Case Parse(absl::string_view body,
           std::initializer_list<std::pair<absl::string_view, absl::string_view>> fields) {
  return conformance::ParseCases("crossfuse 1\n" + absl::StrReplaceAll(body, fields), "test")
      .value()
      .front();
}

auto Is(const std::string& kind) {
  return AllOf(HasSubstr("; " + kind), HasSubstr("spill_bytes=0\n"));
}

constexpr absl::string_view kForward = R"(
q = input @T[8, 4, @Q, @D]
k = input @T[8, 4096, @D]
v = input @T[8, 4096, @D]
s = mul(contract(q, k, f32, [[3], [2]], [[0], [0]]), 0.125)
output cast(softmax_contract(s, v, diagonal=4096 - @Q), @T))";

constexpr absl::string_view kWrittenOut = R"(
q = input bf16[8, @Q, 64]
k = input bf16[8, 2048, 64]
v = input bf16[8, 2048, 64]
gap = sub(iota([8, @Q, 2048], 1), iota([8, @Q, 2048], 2))
t = tanh(contract(q, k, bf16, [[2], [2]], [[0], [0]]))
s = cast(select(and(le(0, gap), lt(gap, 256)), t, -inf), f32)
e = exp(sub(s, broadcast(reduce(max, s, [2]), [8, @Q, 2048], [0, 1])))
output matmul(cast(mul(e, broadcast(div(1, reduce(sum, e, [2])), [8, @Q, 2048], [0, 1])), bf16), v))";

constexpr absl::string_view kBackward = R"(
q = input bf16[16, 2048, @D]
k = input bf16[16, 2048, @D]
v = input bf16[16, 2048, @D]
g = input bf16[16, 2048, @D]
mean = input f32[16, 2048]
lse = input f32[16, 2048]
keep = le(iota([16, 2048, 2048], 2), iota([16, 2048, 2048], 1))
s = select(keep, mul(contract(q, k, f32, [[2], [2]], [[0], [0]]), 0.125), -inf)
p = exp(sub(s, broadcast(lse, [16, 2048, 2048], [0, 1])))
dp = sub(contract(g, v, f32, [[2], [2]], [[0], [0]]), broadcast(mean, [16, 2048, 2048], [0, 1]))
ds = cast(select(keep, mul(p, dp), 0), bf16)
output matmul(ds, k), contract(ds, q, bf16, [[1], [1]], [[0], [0]])
output contract(cast(p, bf16), g, bf16, [[1], [1]], [[0], [0]]))";

constexpr absl::string_view kGatedLayer = R"(
x = input bf16[@M, 4096]
gate = input @W[14336, 4096]
up = input @W[14336, 4096]
#! input gate,up order=@O
wide = cast(x, f32)
h = cast(mul(wide, broadcast(rsqrt(reduce(sum, mul(wide, wide), [1])), [@M, 4096], [0])), bf16)
output mul(tanh(contract(h, cast(gate, bf16), bf16, [[1], [1]])), contract(h, cast(up, bf16), bf16, [[1], [1]])))";

TEST(Attention, NoConformanceCaseIsRefused) {
  int chains = 0;
  const std::vector<Case> cases = conformance::BuiltInCases(conformance::Tier::kDefault).value();
  for (const Case& c : cases) {
    if (!absl::StrContains(c.name, "/attention/") &&
        !absl::StrContains(c.name, "/softmax_contract/") &&
        !absl::StrContains(c.name, "/decoding/")) {
      continue;
    }
    for (const std::string target : {"sm_75", "sm_80", "sm_90"}) {
      for (const std::string& variant : Variants(c, target, /*compiles=*/false)) {
        EXPECT_NE(variant, "refused") << c.name << " on " << target;
        chains += absl::StrContains(variant, "; attention");
      }
    }
  }
  EXPECT_GT(chains, 900);
}

TEST(Attention, LongSequencesTakeOneKernelThatDoesNotSpill) {
  EXPECT_THAT(
      Variants(Parse(kForward, {{"@T", "bf16"}, {"@Q", "4096"}, {"@D", "128"}}), "sm_90", true),
      ElementsAre(AllOf(Is("attention"), HasSubstr("stages=2"), Not(HasSubstr("parts")),
                        Not(HasSubstr("wide")))));
  EXPECT_THAT(
      Variants(Parse(kForward, {{"@T", "f16"}, {"@Q", "4096"}, {"@D", "64"}}), "sm_80", true),
      ElementsAre(Is("attention")));
  EXPECT_THAT(
      Variants(Parse(kForward, {{"@T", "f32"}, {"@Q", "4096"}, {"@D", "64"}}), "sm_75", true),
      ElementsAre(Is("attention")));
}

TEST(Attention, DecodingSplitsTheCacheAndStacksAGroupsHeads) {
  EXPECT_THAT(
      Variants(Parse(kForward, {{"@T", "bf16"}, {"@Q", "1"}, {"@D", "128"}}), "sm_90", true),
      ElementsAre(AllOf(Is("attention"), HasSubstr("key_warps=4"), HasSubstr("parts=32"))));
}

TEST(Attention, WrittenOutSkipsWhatItsMaskRemoves) {
  EXPECT_THAT(Variants(Parse(kWrittenOut, {{"@Q", "2048"}}), "sm_90", true),
              ElementsAre(AllOf(Is("attention"), HasSubstr(" skip"))));
}

TEST(Attention, AFewLongRowsThatCannotBeSplitGoToProductsThatFillTheDevice) {
  const Case c = Parse(kWrittenOut, {{"@Q", "2"}});
  EXPECT_THAT(Variants(c, "sm_90", false), ElementsAre("refused"));
  EXPECT_THAT(Variants(c, "sm_90", false, /*replans=*/true),
              ElementsAre(HasSubstr("; gemv"), HasSubstr("; registers"), HasSubstr("; gemv")));
}

TEST(Attention, GradientsTakeTwoKernelsThatSkipAndDoNotSpill) {
  for (const absl::string_view depth : {"64", "128"}) {
    const std::vector<std::string> variants =
        Variants(Parse(kBackward, {{"@D", depth}}), "sm_90", true);
    EXPECT_EQ(variants.size(), 2);
    EXPECT_THAT(variants, Each(AllOf(Is("attention"), HasSubstr(" skip"))));
  }
}

TEST(Attention, GradientsOfWideHeadsShareTheFeaturesAmongBlocks) {
  EXPECT_THAT(Variants(Parse(kBackward, {{"@D", "256"}}), "sm_90", true),
              testing::UnorderedElementsAre(AllOf(Is("attention"), HasSubstr("slices=2")),
                                            AllOf(Is("attention"), Not(HasSubstr("slices")))));
}

// Left to itself, the compiler read them word by word, and so with bank conflicts.
TEST(Attention, LongLoopsOfFmasReadTheirTilesInVectors) {
  const Case c = Parse(kWrittenOut, {{"@Q", "2048"}, {"bf16", "f32"}});
  const auto arguments = conformance::LayOutArguments(c, c.rounds[0]).value();
  const PlannedLaunch launch = PlanLaunches(c.graph, arguments.View(), {}, &Cuda(), "").value()[0];
  const std::string kernel = Serialize(launch.kernel);
  const auto variant = Cuda().Select("sm_90", kernel, launch.symbols, launch.alignments);
  const std::string cubin =
      Cuda().Compile("sm_90", kernel, variant.value(), false).value().artifact;
  const auto count = [&](absl::string_view instruction) {
    return std::vector<absl::string_view>(absl::StrSplit(cubin, instruction)).size() - 1;
  };
  EXPECT_GT(count("ld.shared.v4"), 10 * count("ld.shared.f32"));
}

TEST(Gemv, ANormTwoProductsAndAGateAreOneKernelThatDoesNotSpill) {
  const auto layer = [](absl::string_view tokens, absl::string_view weights,
                        absl::string_view order, const std::string& target) {
    return Variants(Parse(kGatedLayer, {{"@M", tokens}, {"@W", weights}, {"@O", order}}), target,
                    true);
  };
  EXPECT_THAT(layer("1", "bf16", "0,1", "sm_90"),
              ElementsAre(AllOf(Is("gemv"), HasSubstr("run=8"))));
  EXPECT_THAT(layer("1", "i8", "0,1", "sm_90"),
              ElementsAre(AllOf(Is("gemv"), HasSubstr("run=16"))));
  EXPECT_THAT(layer("8", "i8", "0,1", "sm_80"),
              ElementsAre(AllOf(Is("gemv"), HasSubstr(" unit "))));
  EXPECT_THAT(layer("8", "bf16", "0,1", "sm_75"), ElementsAre(Is("gemv")));
  EXPECT_THAT(layer("4", "bf16", "1,0", "sm_90"),
              ElementsAre(AllOf(Is("gemv"), HasSubstr(" across"))));
}

TEST(WideIndices, AreUsedOnlyForTensorsThatNeedThem) {
  const Case product = Parse(R"(
x = input bf16[2, 65536]
w = input bf16[65536, 65536]
output contract(x, w, bf16, [[1], [1]]))",
                             {});
  EXPECT_THAT(Variants(product, "sm_90", true), ElementsAre(Is("gemv wide")));
  for (const absl::string_view queries : {"1", "64"}) {
    const Case attention = Parse(R"(
q = input bf16[@Q, 64]
k = input bf16[40000000, 64]
s = select(lt(iota([@Q, 40000000], 1), 5000), contract(q, k, f32, [[1], [1]]), -inf)
output softmax_contract(s, k))",
                                 {{"@Q", queries}});
    EXPECT_THAT(Variants(attention, "sm_90", true), ElementsAre(Is("attention wide")));
  }
}

}  // namespace
}  // namespace crossfuse
