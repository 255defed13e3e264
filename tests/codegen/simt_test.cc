// What the SIMT scheduler promises whatever the dialect. The CUDA plugin's tests run its output.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "codegen/test_section.h"
#include "crossfuse/codegen/simt/program.h"
#include "simt/schedule/key.h"

namespace crossfuse::simt {
namespace {

using test::NewSymbol;
using test::TestSection;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr DeviceProperties kDevice = {.compute_units = 132, .shared_bytes = 227 * 1024};

std::string Key(const Kernel& kernel, const std::vector<int64_t>& symbols = {},
                std::vector<int32_t> alignments = {}, const DeviceProperties& device = kDevice) {
  EXPECT_EQ(Verify(kernel), absl::OkStatus());
  alignments.resize(kernel.buffers.size(), 64);
  return ChooseVariant(kernel, symbols, alignments, device);
}

// That of the first section.
Layout Choose(const Kernel& kernel, const std::vector<int64_t>& symbols = {},
              const std::vector<int32_t>& alignments = {}) {
  return std::visit([](const Layout& layout) { return layout; },
                    ParseSchedule(Key(kernel, symbols, alignments), kernel).value().sections[0]);
}

// x - max(x) over rows, with symbols for the rows, the columns and the input's row stride.
Kernel Centre() {
  Kernel kernel;
  const Expr rows = NewSymbol(kernel), columns = NewSymbol(kernel), stride = NewSymbol(kernel);
  TestSection b(kernel, {rows}, {columns});
  const int32_t x = b.Input(DType::kF32, b.axis(0) * stride + b.axis(1));
  b.Output(b.Dense({0, 1}), b.Apply(Op::kSub, x, b.Reduce(Combiner::kMax, {x})));
  return kernel;
}

// It has what is required, and clusters.
Dialect BareDialect() {
  using enum c::Intrinsic;
  Dialect dialect = {.i64 = "long",
                     .u32x2 = "uint2",
                     .u32x4 = "uint4",
                     .function = "inline",
                     .no_alias = "restrict",
                     .kernel = "void",
                     .cluster = "$blocks",
                     .shared_array = "u8 $name[$bytes];"};
  for (c::Intrinsic intrinsic :
       {kThread, kBlock, kBarrier, kShuffle, kShuffleXor, kBallot, kClusterBarrier, kClusterRead,
        kMulHigh32, kMulHigh64, kWidenF16, kNarrowF16, kCompareSwap32, kCompareSwap64}) {
    dialect.definitions.push_back({{intrinsic}});
  }
  for (c::Intrinsic intrinsic : {kToBits, kFromBits}) {
    for (DType dtype : {DType::kF32, DType::kF64})
      dialect.definitions.push_back({{intrinsic, dtype}});
  }
  return dialect;
}

TEST(Widths, FollowStridesAndAlignments) {
  const Kernel kernel = Centre();
  EXPECT_THAT(Choose(kernel, {9, 64, 64}).widths, ElementsAre(4, 4));
  EXPECT_THAT(Choose(kernel, {9, 64, 66}).widths, ElementsAre(2, 4));
  EXPECT_THAT(Choose(kernel, {9, 16, 17}).widths, ElementsAre(1, 4));
  EXPECT_THAT(Choose(kernel, {9, 16, 16}, {4, 8}).widths, ElementsAre(1, 2));
  // In longer rows a misaligned load stays wide.
  EXPECT_THAT(Choose(kernel, {9, 64, 65}).realigned, ElementsAre(0));
  EXPECT_THAT(Choose(kernel, {9, 64, 64}, {4, 8}).widths, ElementsAre(4, 2));
  EXPECT_EQ(Choose(kernel, {9, 63, 64}).lanes, 1);
}

TEST(Widths, StopAtAGuardThatCutsAVector) {
  for (const auto& [border, width] : {std::pair(8, 4), std::pair(6, 2), std::pair(5, 1)}) {
    Kernel kernel;
    TestSection b(kernel, {64}, {});
    b.Output(b.axis(0), b.Input(DType::kF32, b.axis(0), {border - 1 - b.axis(0)}));
    EXPECT_THAT(Choose(kernel).widths, ElementsAre(width, 4));
  }
}

TEST(Widths, SeeThroughDivisionAndModulo) {
  Kernel kernel;
  TestSection b(kernel, {960}, {});
  const Expr i = b.axis(0);
  const int32_t x = b.Input(DType::kF32, FloorDiv(i, 8) * 64 + Mod(i, 8));
  b.Output(i, b.Apply(Op::kMul, x, b.Input(DType::kF32, FloorDiv(i, 32))));
  EXPECT_THAT(Choose(kernel).widths, ElementsAre(4, 0, 4));
}

TEST(Indices, AreNarrowOnlyWhereProved) {
  const Kernel kernel = Centre();
  EXPECT_FALSE(Choose(kernel, {1 << 20, 1024, 1024}).wide_indices);
  EXPECT_TRUE(Choose(kernel, {1 << 21, 1024, 1024}).wide_indices);
  EXPECT_TRUE(Choose(kernel, {3, 1024, 1 << 30}).wide_indices);
}

TEST(Variants, AreFewAndReadBack) {
  const Kernel kernel = Centre();
  std::set<std::string> keys;
  for (int64_t rows : {1, 7, 300, 100000}) {
    for (int64_t columns = 1; columns < 20000; columns += 1 + columns / 16) {
      const std::string key = Key(kernel, {rows, columns, columns});
      keys.insert(key);
      ASSERT_EQ(ToString(ParseSchedule(key, kernel).value()), key);
    }
  }
  EXPECT_LE(keys.size(), 28);
}

TEST(Variants, ThatDoNotFitAreRefused) {
  for (const char* key :
       {"", "device", "device; map axis=1 widths=1,1", "device; streamed axis=2 widths=1,1",
        "device; streamed axis=1 widths=1", "device; streamed axis=1 team=3 widths=1,1"}) {
    EXPECT_THAT(ParseSchedule(key, Centre()).status().ToString(), HasSubstr("not a variant"))
        << key;
  }
}

TEST(Generate, ShufflesAcrossTheWholeSubgroup) {
  const Kernel kernel = Centre();
  const auto source = [&](int width) {
    DeviceProperties device = kDevice;
    device.subgroup_width = width;
    return Generate(kernel, Key(kernel, {999, 2048, 2048}, {}, device), device, BareDialect())
        ->source;
  };
  EXPECT_THAT(source(64), HasSubstr(", 32);"));
  EXPECT_THAT(source(64), Not(HasSubstr("xf_barrier")));
  EXPECT_THAT(source(16), Not(HasSubstr(", 16);")));
  EXPECT_THAT(source(16), HasSubstr("xf_barrier"));
}

Dialect Without(std::initializer_list<c::Intrinsic> intrinsics) {
  Dialect dialect = BareDialect();
  for (c::Intrinsic intrinsic : intrinsics) {
    const std::string name = c::Function{intrinsic}.name();
    std::erase_if(dialect.definitions,
                  [&](const auto& row) { return row.function.name() == name; });
  }
  return dialect;
}

int64_t Count(absl::string_view text, absl::string_view part) {
  return std::ssize(std::vector<absl::string_view>(absl::StrSplit(text, part))) - 1;
}

TEST(Generate, EmulatesShufflesWithOneBarrierForThoseThatAreIndependent) {
  using enum c::Intrinsic;
  const auto barriers = [](int sums) {
    Kernel kernel;
    TestSection b(kernel, {999}, {64});
    int32_t total = b.Input(DType::kI32, b.Dense({0, 1}));
    for (int i = 0; i < sums; ++i) {
      const int32_t sum = b.Reduce(Combiner::kSum, {b.Input(DType::kI32, b.Dense({0, 1}))});
      total = b.Apply(Op::kAdd, total, sum);
    }
    b.Output(b.Dense({0, 1}), total);
    const std::string key = Key(kernel);
    EXPECT_THAT(key, HasSubstr("team=8"));
    const std::string source =
        Generate(kernel, key, kDevice, Without({kShuffle, kShuffleXor, kBallot})).value().source;
    EXPECT_THAT(source, Not(HasSubstr("xf_shuffle")));
    return Count(source, "xf_barrier();");
  };
  EXPECT_EQ(barriers(1), 3);
  EXPECT_EQ(barriers(4), 3);
}

TEST(Generate, SeparatesOnlyTheSectionsThatHaveBarriers) {
  Kernel kernel;
  for (int i = 0; i < 4; ++i) {
    TestSection b(kernel, {999}, {64});
    const int32_t x = b.Input(DType::kF32, b.Dense({0, 1}));
    b.Output(b.Dense({0, 1}), i < 2 ? x : b.Apply(Op::kSub, x, b.Reduce(Combiner::kMax, {x})));
  }
  Dialect dialect = BareDialect();
  EXPECT_EQ(Generate(kernel, Key(kernel), kDevice, dialect)->geometry.kernels.size(), 1);
  dialect.separate_barriers = true;
  EXPECT_EQ(Generate(kernel, Key(kernel), kDevice, dialect)->geometry.kernels.size(), 3);
}

TEST(Generate, ChecksTheWholeDialect) {
  std::vector<Dialect> dialects(6, BareDialect());
  dialects.push_back(Without({c::Intrinsic::kBallot}));
  dialects[0].definitions.pop_back();  // Though the kernel has no f64.
  dialects[1].definitions.push_back({{c::Intrinsic::kBarrier}});
  dialects[2].definitions.push_back({{c::Intrinsic::kToBits, DType::kI8}});
  dialects[3].definitions[0].uses = {{c::Intrinsic::kAbort}};
  dialects[4].no_alias = "";
  dialects[5].shared_array = "u8 $name[];";
  std::vector<std::string> errors;
  for (const Dialect& dialect : dialects) {
    const std::string key = Key(Centre(), {9, 64, 64});
    errors.emplace_back(Generate(Centre(), key, kDevice, dialect).status().message());
  }
  EXPECT_THAT(errors,
              ElementsAre("the dialect has no xf_from_bits_f64",
                          "the dialect defines xf_barrier twice", "there is no function xf_bits_i8",
                          "the dialect has no xf_abort", "the dialect needs a `no_alias`",
                          "the dialect needs a `shared_array` that has $name[$bytes]",
                          "the dialect has no xf_ballot"));
}

// Sums of transposed inputs, and each kind of stage along and across rows of several lengths.
std::vector<Kernel> Demanding() {
  std::vector<Kernel> kernels;
  for (DType dtype : {DType::kF32, DType::kF64}) {
    for (int inputs : {1, 2, 4, 8}) {
      TestSection b(kernels.emplace_back(), {256, 512}, {});
      int32_t sum = b.Input(dtype, b.Dense({0, 1}));
      for (int i = 0; i < inputs; ++i)
        sum = b.Apply(Op::kAdd, sum, b.Input(dtype, b.Dense({1, 0})));
      b.Output(b.Dense({0, 1}), sum);
    }
  }
  for (int64_t columns : {100, 4000, 30000, 200000}) {
    for (const std::vector<int>& order : {std::vector{0, 1}, std::vector{1, 0}}) {
      for (const auto& [combiner, kind] : {std::pair(Combiner::kMoments, Stage::Kind::kRow),
                                           std::pair(Combiner::kSum, Stage::Kind::kScan),
                                           std::pair(Combiner::kSum, Stage::Kind::kColumn)}) {
        TestSection b(kernels.emplace_back(), {512}, {columns});
        const int32_t x = b.Input(DType::kF64, b.Dense(order));
        const int32_t result = b.Reduce(combiner, {x}, kind);
        if (kind == Stage::Kind::kColumn) {
          b.Output(b.axis(1), result, Store::Scope::kColumn);
        } else {
          b.Output(b.Dense(order), b.Apply(Op::kSub, x, result));
        }
      }
    }
  }
  return kernels;
}

TEST(Limits, HoldForEveryCandidate) {
  constexpr DeviceProperties kDevices[] = {
      {.subgroup_width = 8, .max_threads = 256, .shared_bytes = 16 * 1024},
      {.max_threads = 384, .max_cluster = 6, .shared_bytes = 32 * 1024},
      {.subgroup_width = 64, .shared_bytes = 16 * 1024}};
  for (const Kernel& kernel : Demanding()) {
    ASSERT_EQ(Verify(kernel), absl::OkStatus());
    const std::vector<int32_t> alignments(kernel.buffers.size(), 64);
    for (const DeviceProperties& device : kDevices) {
      for (const std::string& key : CandidateVariants(kernel, {}, alignments, device)) {
        EXPECT_EQ(Generate(kernel, key, device, BareDialect()).status(), absl::OkStatus()) << key;
      }
    }
  }
}

TEST(Limits, ThatAreExceededAreNamed) {
  const auto refusal = [](const char* key) {
    const DeviceProperties device = {.max_threads = 256, .shared_bytes = 16};
    const absl::Status status = Generate(Centre(), key, device, BareDialect()).status();
    EXPECT_TRUE(absl::IsUnimplemented(status)) << status;
    return std::string(status.message());
  };
  EXPECT_EQ(refusal("device; streamed axis=1 widths=1,1 team=256"),
            "the kernel needs 32 bytes of shared memory, and the device allows 16");
  EXPECT_THAT(refusal("device; streamed threads=512 axis=1 widths=1,1"), HasSubstr("512 threads"));
  EXPECT_THAT(refusal("device; shared threads=128 axis=1 widths=1,1 team=256"),
              HasSubstr("2 blocks"));
}

TEST(Variants, OfAnotherKindOrWithAFieldLessAreRefusedOrFollowed) {
  const Dialect dialect = BareDialect();
  for (const Kernel& kernel : Demanding()) {
    const std::vector<std::string> words = absl::StrSplit(Key(kernel), ' ');
    std::vector<std::vector<std::string>> keys;
    for (const char* kind : {"no_columns", "map", "peeled_map", "transpose", "columns", "registers",
                             "streamed", "shared", "split"}) {
      keys.emplace_back(words)[2] = kind;
    }
    for (size_t i = 3; i < words.size(); ++i) std::erase(keys.emplace_back(words), words[i]);
    for (const std::vector<std::string>& key : keys) {
      const absl::Status status =
          Generate(kernel, absl::StrJoin(key, " "), kDevice, dialect).status();
      EXPECT_FALSE(absl::IsInternal(status)) << status;
    }
  }
}

}  // namespace
}  // namespace crossfuse::simt
