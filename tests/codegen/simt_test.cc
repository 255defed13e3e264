// What the SIMT scheduler promises whatever the dialect. The CUDA plugin's tests run its output.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "codegen/test_section.h"
#include "crossfuse/codegen/simt/program.h"
#include "simt/schedule.h"

namespace crossfuse::simt {
namespace {

using test::NewSymbol;
using test::TestSection;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr DeviceProperties kDevice = {.compute_units = 132, .shared_bytes = 227 * 1024};

Schedule Choose(const Kernel& kernel, const std::vector<int64_t>& symbols = {},
                std::vector<int32_t> alignments = {}, const DeviceProperties& device = kDevice) {
  EXPECT_EQ(Verify(kernel), absl::OkStatus());
  alignments.resize(kernel.buffers.size(), 64);
  return ChooseSchedule(kernel, symbols, alignments, device);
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

class BareDialect : public Dialect {
 public:
  std::string Preamble() const override { return ""; }
  std::string KernelPrefix(absl::string_view name, int, int) const override {
    return std::string(name);
  }
  std::string DeclareShared(absl::string_view, int64_t) const override { return "shared;"; }
  std::string DeclareDynamicShared(absl::string_view) const override { return "dynamic;"; }
  std::string MathFunction(absl::string_view name, DType) const override {
    return std::string(name);
  }
  std::optional<std::string> Function(absl::string_view name) const override {
    if (absl::StartsWith(name, "xf_atomic") || name == lacks) return std::nullopt;
    return "";
  }
  std::string lacks;
};

TEST(Widths, FollowStridesAndAlignments) {
  const Kernel kernel = Centre();
  EXPECT_THAT(Choose(kernel, {9, 64, 64}).sections[0].widths, ElementsAre(4, 4));
  EXPECT_THAT(Choose(kernel, {9, 64, 66}).sections[0].widths, ElementsAre(2, 4));
  EXPECT_THAT(Choose(kernel, {9, 16, 17}).sections[0].widths, ElementsAre(1, 4));
  EXPECT_THAT(Choose(kernel, {9, 16, 16}, {4, 8}).sections[0].widths, ElementsAre(1, 2));
  // In longer rows a misaligned load stays wide.
  EXPECT_THAT(Choose(kernel, {9, 64, 65}).sections[0].realigned_sites, ElementsAre(0));
  EXPECT_THAT(Choose(kernel, {9, 64, 64}, {4, 8}).sections[0].widths, ElementsAre(4, 2));
  EXPECT_EQ(Choose(kernel, {9, 63, 64}).sections[0].lanes, 1);
}

TEST(Widths, StopAtAGuardThatCutsAVector) {
  for (const auto& [border, width] : {std::pair(8, 4), std::pair(6, 2), std::pair(5, 1)}) {
    Kernel kernel;
    TestSection b(kernel, {64}, {});
    b.Output(b.axis(0), b.Input(DType::kF32, b.axis(0), {border - 1 - b.axis(0)}));
    EXPECT_THAT(Choose(kernel).sections[0].widths, ElementsAre(width, 4));
  }
}

TEST(Widths, SeeThroughDivisionAndModulo) {
  Kernel kernel;
  TestSection b(kernel, {960}, {});
  const Expr i = b.axis(0);
  const int32_t x = b.Input(DType::kF32, FloorDiv(i, 8) * 64 + Mod(i, 8));
  b.Output(i, b.Apply(Op::kMul, x, b.Input(DType::kF32, FloorDiv(i, 32))));
  EXPECT_THAT(Choose(kernel).sections[0].widths, ElementsAre(4, 0, 4));
}

TEST(Indices, AreNarrowOnlyWhereProved) {
  const Kernel kernel = Centre();
  EXPECT_FALSE(Choose(kernel, {1 << 20, 1024, 1024}).sections[0].wide_indices);
  EXPECT_TRUE(Choose(kernel, {1 << 21, 1024, 1024}).sections[0].wide_indices);
  EXPECT_TRUE(Choose(kernel, {3, 1024, 1 << 30}).sections[0].wide_indices);
}

TEST(Variants, AreFewAndReadBack) {
  const Kernel kernel = Centre();
  std::set<std::string> keys;
  for (int64_t rows : {1, 7, 300, 100000}) {
    for (int64_t columns = 1; columns < 20000; columns += 1 + columns / 16) {
      const Schedule schedule = Choose(kernel, {rows, columns, columns});
      keys.insert(ToString(schedule));
      ASSERT_EQ(ParseSchedule(ToString(schedule), kernel).value(), schedule);
    }
  }
  EXPECT_LE(keys.size(), 28);
}

TEST(Variants, ThatDoNotFitAreRefused) {
  for (const char* key : {"", "subgroup=32 units=1", "subgroup=32 units=1; map axis=1 widths=1,1",
                          "subgroup=32 units=1; streamed axis=2 widths=1,1",
                          "subgroup=32 units=1; streamed axis=1 widths=1",
                          "subgroup=32 units=1; streamed axis=1 team=3 widths=1,1"}) {
    EXPECT_THAT(ParseSchedule(key, Centre()).status().ToString(), HasSubstr("not a variant"))
        << key;
  }
}

TEST(Generate, ShufflesAcrossTheWholeSubgroup) {
  const Kernel kernel = Centre();
  const auto source = [&](int width) {
    DeviceProperties device = kDevice;
    device.subgroup_width = width;
    return Generate(kernel, Choose(kernel, {999, 2048, 2048}, {}, device), BareDialect())->source;
  };
  EXPECT_THAT(source(64), HasSubstr(", 32);"));
  EXPECT_THAT(source(64), Not(HasSubstr("xf_barrier")));
  EXPECT_THAT(source(16), Not(HasSubstr(", 16);")));
  EXPECT_THAT(source(16), HasSubstr("xf_barrier"));
}

TEST(Generate, NamesWhatTheDialectLacks) {
  BareDialect dialect;
  dialect.lacks = "xf_shuffle_xor";
  const Kernel kernel = Centre();
  EXPECT_THAT(Generate(kernel, Choose(kernel, {9, 64, 64}), dialect).status().ToString(),
              HasSubstr("the dialect has no xf_shuffle_xor"));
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
        const absl::StatusOr<Program> program = Generate(kernel, key, BareDialect());
        EXPECT_EQ(program.ok() ? CheckLimits(*program, device) : program.status(), absl::OkStatus())
            << key;
      }
    }
  }
}

TEST(Limits, ThatAreExceededAreNamed) {
  const auto check = [](const DeviceKernel& kernel) {
    return CheckLimits({.kernels = {kernel}}, {.max_threads = 256, .shared_bytes = 1000});
  };
  EXPECT_EQ(check({.threads = 256, .dynamic_shared_bytes = 400, .shared_bytes = 600}),
            absl::OkStatus());
  EXPECT_EQ(check({.dynamic_shared_bytes = 400, .shared_bytes = 601}),
            absl::UnimplementedError(
                "the kernel needs 1001 bytes of shared memory, and the device allows 1000"));
  EXPECT_THAT(check({.threads = 512}).ToString(), HasSubstr("512 threads"));
  EXPECT_THAT(check({.cluster = 2}).ToString(), HasSubstr("2 blocks"));
}

TEST(Uniforms, DivideExactly) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    const bool wide = trial % 2 == 0;
    const int bits = wide ? 64 : 32;
    const uint64_t largest = (uint64_t{1} << (bits - 1)) - 1;
    const uint64_t d = std::max<uint64_t>((random() & largest) >> random() % (bits - 1), 1);
    const Expr divisor = static_cast<int64_t>(d);
    const unsigned __int128 multiplier = Evaluate({Uniform::Kind::kMultiplier, wide, divisor}, {});
    const uint64_t shift = Evaluate({Uniform::Kind::kShift, false, divisor}, {});
    for (uint64_t n : {random() & largest, largest, largest / d * d, largest / d * d - 1}) {
      ASSERT_EQ(static_cast<uint64_t>((multiplier * n >> bits) + n) >> shift, n / d);
    }
  }
}

}  // namespace
}  // namespace crossfuse::simt
