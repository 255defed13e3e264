#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "absl/strings/match.h"
#include "backends/cpu/buffers.h"
#include "backends/cpu/check.h"
#include "crossfuse/internal/grid.h"

namespace crossfuse::cpu_test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using enum DType;

// The axes of a product's section.
constexpr int kBatch = 0, kM = 1, kN = 2, kK = 3;

struct Form {
  DType a = kF32, b = kF32;
  bool a_across = false, b_across = false;  // Then k is not the operand's contiguous axis.
  bool symbolic = false;
  bool bias = false;
};

Builder Grid(const std::vector<int64_t>& extents, int parallel, bool symbolic = false) {
  Builder k(extents, parallel, symbolic);
  k.section().local = 1;
  return k;
}

int32_t Dot(Builder& k, const Form& form = {}) {
  const auto load = [&](DType dtype, int lines, bool across) {
    return k.Load(dtype, across ? k.Dense({kBatch, kK, lines}) : k.Dense({kBatch, lines, kK}));
  };
  const int32_t a = load(form.a, kM, form.a_across), b = load(form.b, kN, form.b_across);
  return k.builder().Dot(a, b, AxisBit(kK));
}

Builder Product(const std::vector<int64_t>& extents, const Form& form = {}) {
  Builder k = Grid(extents, 3, form.symbolic);
  int32_t y = Dot(k, form);
  if (form.bias) y = k.Apply(Op::kAdd, {y, k.Load(k.builder().TypeOf(y), k.axis(kN))});
  k.Write(y, k.Dense({kBatch, kM, kN}));
  return k;
}

// With caches this small, a few thousand elements already take several blocks.
std::string Tiny(const std::string& target = TestTarget()) { return target + ":2K,64K,256K"; }

std::vector<std::string> RunnableTargets() {
  std::vector<std::string> targets = {TestTarget()};
  if (absl::StartsWith(TestTarget(), "x86_64")) targets.emplace_back("x86_64:x86-64:");
  if (absl::StrContains(TestTarget(), "+avx2")) {
    targets.emplace_back("x86_64:znver3:+avx2,+f16c,+fma");
  }
  return targets;
}

void CheckBest(const Builder& k, const std::string& pattern, const std::string& target = Tiny()) {
  const std::string variant = Select(k.kernel, k.symbols, target).value();
  EXPECT_THAT(variant, ContainsRegex(pattern));
  CheckVariants(k, {variant}, 0, target);
}

TEST(ContractionTest, EveryCandidateIsRightAtRaggedSizes) {
  Check(Product({2, 13, 101, 203}), "^product", 0, Tiny());
  Check(Product({1, 103, 21, 70}, {.a_across = true, .symbolic = true, .bias = true}), "^product",
        0, Tiny());
  Check(Product({1, 3, 75, 131}, {.b_across = true, .bias = true}), "^product", 0, Tiny());
}

TEST(ContractionTest, TheMethodFollowsTheRows) {
  const auto variant = [](int64_t rows, bool across = false) {
    const Builder k = Product({1, rows, 3072, 768}, {.b_across = across, .bias = true});
    return Select(k.kernel, {}, "x86_64:znver4:+avx512f,+avx512bw,+avx512dq,+avx512vl").value();
  };
  EXPECT_THAT(variant(1), HasSubstr("product dots swap"));
  EXPECT_THAT(variant(16), ContainsRegex("^product swap .* fold=4"));
  EXPECT_THAT(variant(256), ContainsRegex("^product swap rows=6 columns=64 depth"));
  EXPECT_THAT(variant(8192), ContainsRegex("^product rows=6 columns=64 depth"));
  EXPECT_THAT(variant(4, /*across=*/true), HasSubstr("product dots across swap rows=64 columns=4"));
  EXPECT_THAT(variant(24, /*across=*/true), ContainsRegex("^product rows=6 columns=64 depth=32 "));
}

TEST(ContractionTest, EveryPairOfTypesOnEveryInstructionSet) {
  const std::pair<DType, DType> pairs[] = {{kF16, kF16}, {kBF16, kBF16}, {kF64, kF64}, {kI8, kI8},
                                           {kU8, kI8},   {kI8, kU8},     {kU8, kU8}};
  for (const std::string& target : RunnableTargets()) {
    for (int turn = 0; const auto& [a, b] : pairs) {
      const bool across = turn++ % 2 == 0;
      CheckBest(Product({1, 35, 37, 67}, {a, b, across, across}), "^product", Tiny(target));
      CheckBest(Product({1, 1, 11, 267}, {a, b}), "^product dots", Tiny(target));
    }
  }
}

TEST(ContractionTest, PairsOfBf16AndQuadsOfBytesUseTheirInstructions) {
  const std::string target =
      "x86_64:znver4:+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16,+avx512vnni";
  for (const auto& [dtype, name] :
       {std::pair{kBF16, "dpbf16ps.512"}, std::pair{kI8, "vpdpbusd.512"}}) {
    const Builder k = Product({1, 64, 64, 64}, {dtype, dtype});
    EXPECT_THAT(Source(k.kernel, Select(k.kernel, {}, target).value(), target).value(),
                HasSubstr(name));
  }
}

TEST(ContractionTest, NeonUsesTheDotProductsThatItsTargetHas) {
  const struct {
    const char* target;
    DType a, b;
    int64_t rows;
    std::string instruction;
  } rows[] = {{"neon", kI8, kI8, 64, ""},
              {"neon-dot", kI8, kI8, 64, "sdot"},
              {"neon-dot", kU8, kU8, 1, "udot"},
              {"neon-dot", kU8, kI8, 64, "[su]dot"},
              {"neon-dot", kBF16, kBF16, 64, ""},
              {"neon-bf16", kI8, kU8, 1, "usdot"},
              {"neon-bf16", kBF16, kBF16, 64, "bfdot"}};
  for (const auto& [target, a, b, m, instruction] : rows) {
    const Builder k = Product({1, m, 48, 256}, {a, b});
    const std::string source =
        Source(k.kernel, Select(k.kernel, {}, target).value(), target).value();
    EXPECT_EQ(testing::Value(source, ContainsRegex("aarch64.neon." + instruction)),
              !instruction.empty())
        << target << " " << instruction;
  }
}

TEST(ContractionTest, AnySizeMayBeZero) {
  Builder k = Grid({2, 9, 20, 30}, 2, /*symbolic=*/true);
  const int32_t y = k.Apply(Op::kAdd, {Dot(k), k.Constant(kF32, 1)});
  k.Write(y, k.Dense({kBatch, kM, kN}));
  k.Write(k.Reduce(Stage::Kind::kRow, Combiner::kSum, {y}), k.Dense({kBatch, kM}),
          Store::Scope::kRow);
  const std::vector<std::string> variants = Candidates(k.kernel, k.symbols).value();
  for (int64_t& size : k.symbols) {
    const int64_t before = std::exchange(size, 0);
    CheckVariants(k, {variants.begin(), variants.begin() + 3}, 0);
    size = before;
  }
}

TEST(ContractionTest, RowsAreReducedOnTheTileAndColumnsAfterwards) {
  for (bool columns : {false, true}) {
    Builder k = Grid({1, 900, 70, 9}, 2);
    const int32_t y = Dot(k);
    if (columns) {
      k.Write(k.Reduce(Stage::Kind::kColumn, Combiner::kSum, {y}), k.axis(kN),
              Store::Scope::kColumn);
    } else {
      const int32_t least =
          k.Reduce(Stage::Kind::kRow, Combiner::kArgMin, {y, k.builder().Index(k.axis(kN))});
      k.Write(k.Second(least), k.axis(kM), Store::Scope::kRow);
    }
    CheckBest(k, columns ? "width=[0-9]+;" : "fused");
  }
}

TEST(ContractionTest, SiblingsShareAnOperandAndRolesSpanSeveralAxes) {
  for (int64_t tokens : {1, 7}) {
    // Batch and token, head and channel, and then two summed axes that do not merge.
    Builder k({3, tokens, 5, 22, 3, 26}, 4);
    k.section().local = 2;
    const int32_t x = k.Load(kF32, k.Dense({4, 0, 1, 5}));
    const auto linear = [&] {
      const int32_t weight = k.Cast(k.Load(kI8, k.Dense({2, 3, 4, 5})), kF32);
      return k.builder().Dot(x, weight, k.section().local_axes());
    };
    const int32_t gate = linear(), up = linear();
    k.Write(k.Apply(Op::kSub, {gate, up}), k.Dense({0, 2, 1, 3}));
    Check(k, "fused", 0, Tiny());
  }
}

TEST(ContractionTest, ABadIndexInAnOperandIsReported) {
  for (int64_t limit : {5, 3}) {
    Builder k = Grid({1, 20, 30, 40}, 3);
    const int32_t a = k.Load(kF32, k.Indirect(k.axis(kM), limit) * 40 + k.axis(kK));
    k.Write(k.builder().Dot(a, k.Load(kF32, k.Dense({kN, kK})), AxisBit(kK)), k.Dense({kM, kN}));
    const std::vector<std::string> variants = Candidates(k.kernel, {}).value();
    for (const std::string& variant : variants) {
      const absl::Status status =
          Runner::Create(k.kernel, {}, "", variant)->Run(MakeBuffers(k.kernel, {}, true));
      EXPECT_EQ(absl::IsOutOfRange(status), limit == 3) << variant;
    }
  }
}

TEST(ContractionTest, TheNumberOfThreadsChangesNoBit) {
  const std::pair<std::vector<int64_t>, const char*> cases[] = {{{1, 301, 203, 500}, "fused"},
                                                                {{1, 333, 601, 40}, "fused"},
                                                                {{1, 2, 1500, 900}, "dots"},
                                                                {{1, 12, 20, 9000}, "split"}};
  for (const auto& [extents, pattern] : cases) {
    const Builder k = Product(extents, {.bias = true});
    const std::vector<std::string> variants = Candidates(k.kernel, {}, Tiny()).value();
    const auto variant = std::ranges::find_if(
        variants, [&](const std::string& key) { return key.find(pattern) != std::string::npos; });
    ASSERT_NE(variant, variants.end()) << pattern;
    const Runner runner = Runner::Create(k.kernel, {}, Tiny(), *variant).value();
    std::vector<Memory> buffers = MakeBuffers(k.kernel, {}, true);
    for (Memory& memory : buffers) {
      for (int64_t i = 0; i < memory.size(); ++i) memory.Set(i, std::sin(static_cast<double>(i)));
    }
    const Memory& y = buffers.back();
    std::vector<float> first;
    for (int threads : {1, 2, 7, 64}) {
      ASSERT_EQ(runner.Run(buffers, threads), absl::OkStatus());
      EXPECT_EQ(Runner::parallel_calls() > 0, threads > 1);
      if (first.empty()) first.assign(y.data<float>(), y.data<float>() + y.size());
      EXPECT_TRUE(std::ranges::equal(first, absl::MakeSpan(y.data<float>(), y.size()))) << threads;
      std::fill_n(y.data<float>(), y.size(), NAN);
    }
  }
  CheckBest(Product({1, 12, 20, 2300}, {.bias = true}), "split");
}

TEST(ContractionTest, ABatchWithShortLinesIsPrefetchedAndEndsInPartOfAVector) {
  for (int64_t columns : {9, 19, 47}) {
    CheckBest(Product({150, 7, columns, 23}, {.b_across = true}), "^product");
  }
}

TEST(ContractionTest, FewColumnsSpreadATilesRowsAndCutLongSums) {
  CheckBest(Product({1, 12, 203, 2500}, {.bias = true}), "^product swap .* spread", TestTarget());
  CheckBest(Product({2, 24, 77, 1100}, {.symbolic = true}), "^product swap .* spread",
            TestTarget() + ":32K,1024K,1024K");
}

TEST(ContractionTest, StreamsOfRowsGoOnPastTheEndOfABlock) {
  if (!absl::StrContains(TestTarget(), "+avx2")) GTEST_SKIP();
  for (const std::string processor : {"znver3", "znver5"}) {
    const std::string target = "x86_64:" + processor + ":+avx2,+f16c,+fma:32K,512K,1024K";
    // One block, and then blocks that are longer and shorter than the distance of a prefetch.
    CheckBest(Product({1, 1, 37, 1003}, {kBF16, kBF16}), "^product dots swap", target);
    CheckBest(Product({1, 1, 75, 9001}, {.symbolic = true}), "^product dots swap", target);
    CheckBest(Product({1, 4, 67, 1301}, {kF16, kF16}), "^product dots swap", target);
  }
}

TEST(ContractionTest, FewRowsRunAcrossAWeightThatLiesByColumns) {
  for (const std::string& target : RunnableTargets()) {
    // Short lines are one stream, and long ones several. Both end in part of a vector.
    CheckBest(Product({2, 1, 83, 45}, {kBF16, kBF16, false, true}), "dots across", Tiny(target));
    CheckBest(Product({1, 3, 1531, 37}, {kF16, kF16, false, true, /*symbolic=*/true, true}),
              "dots across", Tiny(target));
  }
  CheckBest(Product({1, 2, 150, 4100}, {kF16, kF16, false, true}), "dots across .* split");
  CheckBest(Product({1, 11, 300, 20}, {kF16, kF16, false, true}), "dots across");
}

// Two weights share a byte, and a group of steps has a scale that rounds them. The extents are the
// rows, three axes of columns, the groups, and two axes within a group.
Builder Int4Product(const std::vector<int64_t>& extents, int half, const std::vector<int>& bytes,
                    const std::vector<int>& scales) {
  Builder k(extents, 4);
  k.section().local = 3;
  SectionBuilder b = k.builder();
  const int32_t shift = k.Cast(b.Index(k.axis(half) * 4), kU8);
  const int32_t moved = k.Apply(Op::kShr, {k.Load(kU8, k.Dense(bytes)), shift});
  const int32_t code = k.Cast(k.Apply(Op::kAnd, {moved, k.Constant(kU8, 15)}), kF32);
  const int32_t scale = k.Apply(Op::kMul, {k.Load(kF32, k.Dense(scales)), k.Constant(kF32, 37)});
  const int32_t weight = k.Apply(Op::kMul, {k.Apply(Op::kSub, {code, k.Constant(kF32, 8)}), scale});
  const int32_t x = k.Load(kBF16, k.Dense({0, 4, 5, 6}));
  k.Write(b.Dot(x, k.Cast(weight, kBF16), k.section().local_axes()), k.Dense({0, 1, 2, 3}));
  return k;
}

TEST(ContractionTest, Int4WeightsAreUnpackedInRegistersInEachLayout) {
  const std::pair<Builder, const char*> layouts[] = {
      // A byte holds two columns that are half a block apart, or neighbours, or else two steps.
      {Int4Product({2, 31, 2, 32, 3, 2, 16}, 2, {1, 4, 5, 6, 3}, {4, 1, 2, 3}), "dots across"},
      {Int4Product({1, 9, 2, 24, 3, 2, 16}, 2, {1, 4, 5, 6, 3}, {4, 1, 2, 3}), "dots across"},
      {Int4Product({3, 9, 16, 2, 3, 2, 16}, 3, {1, 4, 5, 6, 2}, {4, 1, 2, 3}), "dots across"},
      {Int4Product({1, 3, 2, 7, 3, 40, 2}, 6, {1, 2, 3, 4, 5}, {1, 2, 3, 4}), "dots swap"},
      {Int4Product({1, 3, 2, 7, 3, 70, 2}, 6, {1, 2, 3, 4, 5}, {1, 2, 3, 4}), "dots swap"}};
  for (const auto& [k, pattern] : layouts) {
    for (const std::string& target : RunnableTargets()) CheckBest(k, pattern, Tiny(target));
    const std::string source =
        Source(k.kernel, Select(k.kernel, {}, "avx512").value(), "avx512").value();
    EXPECT_THAT(source, HasSubstr("permvar.sf.512"));
  }
}

TEST(ContractionTest, WholeNumbersAreRoundedOnlyIfTheyCanBeTooLong) {
  for (const auto& [dtype, exact] : {std::pair{kBF16, 256}, {kF16, 2048}}) {
    for (int largest : {exact, exact + 8}) {
      Builder k = Grid({1, 1, 9, 40}, 3);
      // Bytes near 255 are among the data.
      const int32_t byte = k.Cast(k.Cast(k.Load(kI8, k.Dense({kN, kK})), kU8), kF32);
      const int32_t weight = k.Apply(Op::kAdd, {byte, k.Constant(kF32, largest - 255)});
      k.Write(k.builder().Dot(k.Load(dtype, k.axis(kK)), k.Cast(weight, dtype), AxisBit(kK)),
              k.axis(kN));
      CheckBest(k, "dots");
    }
  }
}

TEST(ContractionTest, APackedWeightIsReadInPlaceByTilesOfAnyWidth) {
  for (int64_t rows : {1, 23, 430}) {
    Builder k = Grid({rows, 7, 16, 150}, 3, /*symbolic=*/false);
    const int32_t x = k.Load(kF32, k.Dense({0, 3})), weight = k.Load(kF32, k.Dense({1, 3, 2}));
    k.Write(k.builder().Dot(x, weight, AxisBit(3)), k.Dense({0, 1, 2}));
    const std::string key = Select(k.kernel, {}, Tiny()).value();
    ASSERT_THAT(
        key, ContainsRegex("^product (rows=. )?columns=[0-9]+ depth=[0-9]+ width=[0-9]+ fused;"));
    const std::string pieces = key.substr(key.find(';'));
    CheckVariants(k,
                  {key, "product rows=2 columns=48 depth=64 width=96 fused" + pieces,
                   "product rows=3 columns=64 depth=128 width=64 fused" + pieces},
                  0, Tiny());
    EXPECT_FALSE(Source(k.kernel, "product columns=24 depth=64 width=24 fused" + pieces).ok());
  }
}

TEST(ContractionTest, KeysAreChecked) {
  const Builder k = Product({1, 40, 40, 40});
  const std::string key = Select(k.kernel, {}).value(), pieces = key.substr(key.find(';'));
  for (const char* bad :
       {"product rows=4 columns=7 depth=64 width=7 fused", "product columns=16 width=16 fused",
        "product dots across rows=3 depth=64 width=1",
        "product across rows=16 columns=16 depth=64 width=16",
        "product dots fold=2 depth=64 width=1",
        "product columns=16 depth=64 width=16 fused split"}) {
    EXPECT_THAT(Source(k.kernel, bad + pieces).status().message(), HasSubstr("is not a variant"));
  }
}

}  // namespace
}  // namespace crossfuse::cpu_test
