#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "backends/cpu/buffers.h"
#include "backends/cpu/check.h"
#include "crossfuse/internal/grid.h"

namespace crossfuse::cpu_test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using enum DType;

// The axes of the section, and its first buffers.
constexpr int kHead = 0, kGroup = 1, kQuery = 2, kKey = 3, kDepth = 4, kFeature = 5;
constexpr int kKeys = 1, kValues = 2;
constexpr double kTolerance = 1e-5;

enum class Mask : uint8_t { kNone, kGuard, kSelected, kAdded };

struct Form {
  Mask mask = Mask::kNone;  // A query sees the 40 keys that end 3 after its own position.
  bool written_out = false;
  bool symbolic = false;
  DType dtype = kF32;
  bool values_transposed = false;
};

Builder Attention(const std::vector<int64_t>& extents, const Form& form = {}) {
  Builder k(extents, 3, form.symbolic);
  k.section().local = 2;
  SectionBuilder b = k.builder();
  const int32_t queries = k.Load(form.dtype, k.Dense({kHead, kGroup, kQuery, kDepth}));
  const int32_t keys = k.Load(form.dtype, k.Dense({kHead, kKey, kDepth}));
  const int32_t values =
      k.Load(form.dtype, form.values_transposed ? k.Dense({kHead, kFeature, kKey})
                                                : k.Dense({kHead, kKey, kFeature}));
  int32_t score = b.Dot(queries, keys, AxisBit(kDepth));
  score = b.Apply(Op::kMul, {score, b.ConstantLike(score, 0.03125)});
  const Expr gap = k.axis(kQuery) + 3 - k.axis(kKey);
  const Guard window = {gap, 39 - gap};
  const int32_t none = b.ConstantLike(score, -INFINITY), zero = b.ConstantLike(score, 0);
  if (form.mask == Mask::kSelected) score = b.Apply(Op::kSelect, {b.Test(window), score, none});
  if (form.mask == Mask::kAdded) {
    score = b.Apply(Op::kAdd, {score, b.Apply(Op::kSelect, {b.Test(window), zero, none})});
  }
  int32_t output = 0;
  if (form.written_out) {
    const int32_t peak = b.Reduce(Combiner::kMax, {score});
    const int32_t power = b.Apply(Op::kExp, {b.Apply(Op::kSub, {score, peak})});
    const int32_t weight = b.Apply(Op::kDiv, {power, b.Reduce(Combiner::kSum, {power})});
    output = b.Dot(weight, values, AxisBit(kKey));
  } else {
    k.section().stages.push_back({Stage::Kind::kSoftmaxDot,
                                  Combiner::kSum,
                                  {score, values},
                                  AxisBit(kKey),
                                  form.mask == Mask::kGuard ? window : Guard()});
    output = b.Result(1, 0);
    k.Write(k.Second(output), k.Dense({kHead, kGroup, kQuery}), Store::Scope::kRow);
  }
  k.Write(output, k.Dense({kHead, kQuery, kGroup, kFeature}), Store::Scope::kAxes).axes =
      k.section().parallel_axes() | AxisBit(kFeature);
  return k;
}

// With caches this small, a hundred keys are several segments.
std::string Tiny(const std::string& target = TestTarget()) { return target + ":2K,64K,256K"; }

void CheckBest(const Builder& k, const std::string& pattern, const std::string& target = Tiny()) {
  const std::string variant = Select(k.kernel, k.symbols, target).value();
  EXPECT_THAT(variant, ContainsRegex(pattern));
  CheckVariants(k, {variant}, kTolerance, target);
}

TEST(AttentionTest, TheInterpreterGivesTheSoftmaxOfWhatTheGuardLeaves) {
  const Builder k = Attention({1, 1, 2, 6, 1, 1}, {.mask = Mask::kGuard});
  const auto all = Expected(k.kernel, {}, MakeBuffers(k.kernel, {}, true));
  for (int query : {0, 1}) {
    double sum = 0, total = 0;
    for (int key = 0; key <= query + 3; ++key) {
      const double weight = std::exp(all[0][query] * all[kKeys][key] / 32);
      sum += weight * all[kValues][key];
      total += weight;
    }
    EXPECT_NEAR(all[3][query], std::log(total), kTolerance);
    EXPECT_NEAR(all[4][query], sum / total, kTolerance);
  }
}

TEST(AttentionTest, EveryCandidateIsRightAtRaggedSizes) {
  Check(Attention({2, 2, 71, 77, 5, 7}, {.mask = Mask::kGuard}), "^attention queries", kTolerance,
        Tiny());
}

TEST(AttentionTest, FewQueriesRunAlongTheKeys) {
  CheckBest(Attention({2, 3, 1, 1100, 19, 11}), "^attention few queries=3");
  CheckBest(
      Attention({1, 1, 3, 90, 9, 37}, {Mask::kAdded, /*written_out=*/true, /*symbolic=*/true}),
      "^attention few queries=4");
  CheckBest(Attention({1, 2, 1, 70, 9, 150}, {.dtype = kBF16}), "^attention few");
  CheckBest(Attention({2, 2, 1, 600, 9, 21}, {.values_transposed = true}), "^attention few");
}

TEST(AttentionTest, EveryTypeOnEveryInstructionSet) {
  std::vector<std::string> targets = {TestTarget()};
  if (absl::StartsWith(TestTarget(), "x86_64")) targets.emplace_back("x86_64:x86-64:");
  for (const std::string& target : targets) {
    CheckBest(Attention({1, 1, 21, 50, 7, 9}, {.dtype = kBF16}), "^attention q", Tiny(target));
    CheckBest(Attention({1, 1, 21, 50, 7, 9}, {.dtype = kF64}), "^attention q", Tiny(target));
    CheckBest(Attention({1, 2, 1, 50, 7, 9}, {.dtype = kF16}), "^attention few", Tiny(target));
  }
}

TEST(AttentionTest, AnySizeMayBeZero) {
  for (bool written_out : {false, true}) {
    Builder k = Attention({2, 2, 9, 20, 3, 4}, {Mask::kNone, written_out, /*symbolic=*/true});
    const std::string variant = Select(k.kernel, k.symbols).value();
    for (int64_t& size : k.symbols) {
      const int64_t before = std::exchange(size, 0);
      CheckVariants(k, {variant}, kTolerance);
      size = before;
    }
  }
}

// The last queries see no key at all, and most blocks of queries do not see the spoiled one.
TEST(AttentionTest, SkippingMaskedKeysLosesNoNan) {
  for (const Form& form : {Form{Mask::kAdded}, Form{Mask::kSelected, /*written_out=*/true}}) {
    for (int64_t queries : {2, 150}) {
      const Builder k = Attention({2, 1, queries, 100, 2, 2}, form);
      ASSERT_THAT(Select(k.kernel, {}, Tiny()).value(), HasSubstr("skip"));
      const Runner runner = Runner::Create(k.kernel, {}, Tiny()).value();
      for (const auto& [buffer, value] :
           {std::pair{kKeys, 1.0}, {kKeys, NAN}, {kValues, INFINITY}}) {
        std::vector<Memory> buffers = MakeBuffers(k.kernel, {}, true);
        buffers[buffer].Set(buffers[buffer].size() - 1, value);
        const auto want = Expected(k.kernel, {}, buffers);
        ASSERT_EQ(runner.Run(buffers), absl::OkStatus());
        EXPECT_EQ(FirstDifference(buffers.back(), want.back(), kTolerance), -1) << value;
      }
    }
  }
}

TEST(AttentionTest, TheNumberOfThreadsChangesNoBit) {
  for (const std::vector<int64_t>& extents :
       {std::vector<int64_t>{3, 2, 150, 150, 8, 8}, {1, 2, 1, 9000, 16, 16}}) {
    const Builder k = Attention(extents);
    const Runner runner = Runner::Create(k.kernel, {}, Tiny()).value();
    const std::vector<Memory> buffers = MakeBuffers(k.kernel, {}, true);
    const Memory& y = buffers.back();
    std::vector<float> first;
    for (int threads : {1, 2, 7}) {
      ASSERT_EQ(runner.Run(buffers, threads), absl::OkStatus());
      EXPECT_EQ(Runner::parallel_calls() > 0, threads > 1);
      if (first.empty()) first.assign(y.data<float>(), y.data<float>() + y.size());
      EXPECT_TRUE(std::ranges::equal(first, absl::MakeSpan(y.data<float>(), y.size()))) << threads;
      std::fill_n(y.data<float>(), y.size(), NAN);
    }
  }
}

TEST(AttentionTest, BadKeysAndOtherChainsAreRefused) {
  Builder k = Attention({1, 1, 40, 40, 4, 4});
  const std::string key = Select(k.kernel, {}).value(), pieces = key.substr(key.find(';'));
  for (const char* bad : {"attention queries=24 keys=64", "attention few queries=9 keys=64",
                          "attention queries=64", "product rows=4 columns=16 depth=64 width=16"}) {
    EXPECT_THAT(Source(k.kernel, bad + pieces).status().message(), HasSubstr("is not a variant"));
  }
  k.Write(k.Reduce(Stage::Kind::kRow, Combiner::kSum, {k.Load(kF32, k.axis(kKey))}), k.axis(kQuery),
          Store::Scope::kRow);
  EXPECT_TRUE(absl::IsUnimplemented(Select(k.kernel, {}).status()));
}

}  // namespace
}  // namespace crossfuse::cpu_test
