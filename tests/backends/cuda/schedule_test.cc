// Each schedule is chosen where it should be, and gives the right answer on the simulator.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <optional>
#include <random>
#include <tuple>

#include "backends/cuda/harness.h"
#include "codegen/test_section.h"

namespace crossfuse::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using enum DType;
using Scope = Store::Scope;

// The order of the rows' and the columns' axes in memory.
const std::vector<int> kInner = {0, 1}, kOuter = {1, 0};

// A case with symbolic rows and columns. `write` gets the builder and the dense index.
template <typename Write>
Case Grid(int64_t rows, int64_t columns, const std::vector<int>& layout, Write write) {
  Case c = {.symbols = {rows, columns}};
  const Expr row_count = NewSymbol(c.kernel), column_count = NewSymbol(c.kernel);
  TestSection b(c.kernel, {row_count}, {column_count});
  write(b, b.Dense(layout));
  return c;
}

// Rows of a constant length. Unless it is constant, an odd length is never held in registers.
template <typename Write>
Case FixedRows(int64_t rows, int64_t columns, Write write) {
  Case c = {.symbols = {rows}};
  TestSection b(c.kernel, {NewSymbol(c.kernel)}, {columns});
  write(b, b.Dense(kInner));
  return c;
}

// Three passes, as in a softmax, with an early store and a row store.
void Normalize(TestSection& b, const Expr& index) {
  const int32_t x = b.Cast(b.Input(kBF16, index), kF32);
  b.Output(index, b.Cast(x, kBF16));
  const int32_t shifted = b.Apply(Op::kSub, x, b.Reduce(Combiner::kMax, {x}));
  const int32_t sum = b.Reduce(Combiner::kSum, {shifted});
  b.Output(b.axis(0), sum, Scope::kRow);
  b.Output(index, b.Cast(b.Apply(Op::kAdd, shifted, sum), kBF16));
}

void Statistics(TestSection& b, const Expr& index) {
  const int32_t x = b.Input(kF32, index);
  const int32_t moments = b.Reduce(Combiner::kMoments, {x});
  const int32_t top = b.Reduce(Combiner::kArgMax, {x, b.Index(b.axis(1))});
  for (int32_t result : {moments, b.Second(moments), b.Second(top)})
    b.Output(b.axis(0), result, Scope::kRow);
}

void Cumulate(TestSection& b, const Expr& index) {
  b.Output(index, b.Reduce(Combiner::kSum, {b.Input(kI64, index)}, Stage::Kind::kScan));
}

// A norm's backward: a row stage feeds both an element store and a column stage.
void BothWays(TestSection& b, const Expr& index) {
  const int buffer = b.NewBuffer(kF32, Access::kReadWrite);
  const int32_t x = b.Load(buffer, index);
  const int32_t y = b.Apply(Op::kAdd, x, b.Reduce(Combiner::kSum, {x}));
  b.Write(buffer, index, y);
  b.Output(b.axis(1), b.Reduce(Combiner::kSum, {y}, Stage::Kind::kColumn), Scope::kColumn);
}

TEST(Map, BroadcastsWithWideAccesses) {
  const auto write = [](TestSection& b, const Expr& index) {
    const int32_t x = b.Cast(b.Input(kF16, index), kF32);
    const int32_t bias = b.Cast(b.Input(kI8, b.axis(1)), kF32);
    const int32_t scale = b.Cast(b.Input(kF64, b.axis(0)), kF32);
    b.Output(index, b.Cast(b.Apply(Op::kMul, b.Apply(Op::kAdd, x, bias), scale), kF16));
    b.Output(index, b.Cast(x, kBool));
  };
  EXPECT_THAT(Check(Grid(37, 136, kInner, write)), AllOf(HasSubstr("map"), HasSubstr("lanes=8")));
  EXPECT_THAT(Check(Grid(37, 135, kInner, write)), Not(HasSubstr("lanes")));
  EXPECT_THAT(Check(Grid(9, 1031, kInner, write)), HasSubstr("peel"));
  Check(Grid(0, 135, kInner, write));
  Check(Grid(5, 0, kInner, write));
}

TEST(Map, CutsMisalignedLoadsOutOfAlignedVectors) {
  for (const auto& [dtype, misalignment] : {std::pair(kU8, 15), {kF16, 3}, {kF32, 1}, {kI32, 2}}) {
    // Rows of an odd length meet the second input at every offset.
    Case c = Grid(17, 1041, kInner, [&](TestSection& b, const Expr& index) {
      const int32_t x = b.Cast(b.Input(dtype, index), kF32);
      b.Output(index, b.Cast(b.Apply(Op::kAdd, x, b.Cast(b.Input(dtype, b.axis(1)), kF32)), dtype));
    });
    c.misalignment = misalignment;
    EXPECT_THAT(Check(c), AllOf(HasSubstr("peel"), HasSubstr("realigned")));
  }
}

TEST(Map, SharesWideAccessesAmongInterleavedLoads) {
  for (const auto& [dtype, stride, misalignment] :
       {std::tuple(kF16, 2, 0), {kF16, 2, 1}, {kI32, 3, 0}, {kU8, 4, 7}, {kF64, 2, 1}}) {
    Case c = Grid(7, 48, kInner, [&](TestSection& b, const Expr& index) {
      const int buffer = b.NewBuffer(dtype, Access::kRead);
      // The last is a stride past the first, and so starts a window of its own.
      for (int offset : {1, 0, stride}) b.Output(index, b.Load(buffer, index * stride + offset));
    });
    c.misalignment = misalignment;
    EXPECT_THAT(Check(c), HasSubstr("windowed=0,1,2"));
  }
}

TEST(Map, TilesAnAxisThatIsShorterThanACacheLine) {
  Case c;
  TestSection b(c.kernel, {20, 3, 5, 8}, {});
  b.Output(b.Dense({0, 1, 2, 3}), b.Input(kF32, b.Dense({1, 2, 0, 3})));
  EXPECT_THAT(Check(c), HasSubstr("tile_axis=0 tile=4"));
}

TEST(Map, FollowsGuardsAndGeneralIndices) {
  Case c = Grid(21, 40, kInner, [](TestSection& b, const Expr& index) {
    const Expr i = b.axis(0), j = b.axis(1), divisor = Max(j.limit() - 33, 1);
    const int32_t padded = b.Input(kI32, index + 4, {j - 4, 30 - j});
    const int32_t folded = b.Input(kI32, Mod(index - 50, divisor) + Min(i, FloorDiv(j, i + 1)));
    b.Output(index, b.Apply(Op::kAdd, padded, folded)).guard = {i - 2};
    b.Output(index, b.Index(FloorDiv(j - 20 - i, divisor)));
  });
  Check(c);
  c.force_wide_indices = true;
  EXPECT_THAT(Check(c), HasSubstr(" wide "));
}

TEST(Map, HasIndicesBeyond32Bits) {
  const Case c = Grid(5, 12, kInner, [](TestSection& b, const Expr& index) {
    const Expr far = index * (int64_t{1} << 33) + 5;
    b.Output(index, b.Index(FloorDiv(far, Max(b.axis(1).limit() - 1, 1))));
  });
  EXPECT_THAT(Check(c), HasSubstr(" wide "));
}

TEST(Map, DividesByARowsValueWithCorrectRounding) {
  constexpr int kRows = 2000, kColumns = 64;
  Case c = Grid(kRows, kColumns, kInner, [](TestSection& b, const Expr& index) {
    const int32_t dividend = b.Input(kF32, index);
    b.Output(index, b.Apply(Op::kDiv, dividend, b.Input(kF32, b.axis(0))));
  });
  std::mt19937 random(1);
  const auto draw = [&](int count) {
    const float special[] = {0.F, -0.F, INFINITY, NAN, 1e-45F, 3.4e38F, 0x1.fffffep0F};
    std::vector<double> values(count);
    for (double& x : values) {
      x = std::bit_cast<float>(static_cast<uint32_t>(random()));
      int exponent = 0;
      if (random() % 4 != 0) x = std::frexp(x, &exponent);
      if (random() % 16 == 0) x = special[random() % std::size(special)];
    }
    return values;
  };
  c.inputs = {draw(kRows * kColumns), draw(kRows), std::vector<double>(kRows * kColumns)};
  const std::vector<double> got = Launch(c).value().after[2];
  const std::vector<double> want = Interpret(c.kernel, c.symbols, c.inputs)[2];
  for (int i = 0; i < want.size(); ++i) {
    ASSERT_TRUE(std::isnan(want[i])
                    ? std::isnan(got[i])
                    : got[i] == want[i] && std::signbit(got[i]) == std::signbit(want[i]))
        << c.inputs[0][i] << " / " << c.inputs[1][i / kColumns] << " gave " << got[i];
  }
}

TEST(Map, SharesPhiloxBlocksAmongLanes) {
  const auto draw = [](int64_t count) {
    return Launch(Grid(1, count, kInner,
                       [](TestSection& b, const Expr& index) {
                         const int32_t seed = b.Index(0), position = b.Index(index);
                         b.Output(index, b.Apply(Op::kPhilox, seed, position));
                       }))
        .value();
  };
  const Outcome vectors = draw(64);
  Outcome scalars = draw(65);
  EXPECT_THAT(vectors.variant, HasSubstr("lanes=4"));
  scalars.after[0].pop_back();
  EXPECT_EQ(vectors.after, scalars.after);
  EXPECT_EQ(vectors.after[0][0], 0x6627e8d5);  // The published answer for a zero key and counter.
}

TEST(Map, TransposesThroughSharedMemory) {
  for (DType dtype : {kU8, kF32}) {
    const auto write = [&](TestSection& b, const Expr& index) {
      b.Output(index, b.Apply(Op::kAdd, b.Input(dtype, index), b.Input(dtype, b.Dense(kOuter))));
    };
    EXPECT_THAT(Check(Grid(80, 144, kInner, write)),
                AllOf(HasSubstr("transpose"), HasSubstr("lanes")));
    EXPECT_THAT(Check(Grid(67, 33, kInner, write)), HasSubstr("transpose"));
  }
}

TEST(Rows, MoveFromRegistersToSharedMemoryToStreaming) {
  EXPECT_THAT(Check(FixedRows(70, 5, Normalize)), HasSubstr("registers"));
  EXPECT_THAT(Check(Grid(70, 5, kInner, Normalize)), HasSubstr("streamed"));
  EXPECT_THAT(Check(Grid(11, 1000, kInner, Normalize)), HasSubstr("registers"));
  EXPECT_THAT(Check(Grid(3, 9000, kInner, Normalize)), HasSubstr("registers threads=512"));
  EXPECT_THAT(Check(Grid(4, 25000, kInner, Normalize)), HasSubstr("shared"));
  for (int64_t columns : {513, 5003}) {
    const auto peeled = AllOf(HasSubstr("registers"), HasSubstr("peel"));
    EXPECT_THAT(Check(FixedRows(11, columns, Normalize)), peeled);
    EXPECT_THAT(Check(FixedRows(5, columns, Statistics), 1e-5), peeled);
    EXPECT_THAT(Check(Grid(11, columns, kInner, Normalize)),
                AllOf(HasSubstr("shared"), HasSubstr("peel")));
    EXPECT_THAT(Check(Grid(5, columns, kInner, Statistics), 1e-5),
                AllOf(HasSubstr("streamed"), HasSubstr("peel")));
  }
  Case odd = Grid(4, 16411, kInner, Normalize);
  EXPECT_THAT(Check(odd), AllOf(HasSubstr("shared"), HasSubstr("peel")));
  odd.target += ",shared=12288";
  EXPECT_THAT(Check(odd), AllOf(HasSubstr("streamed"), HasSubstr("peel")));
}

TEST(Rows, KeepWideLoadsFromAMisalignedView) {
  for (int64_t columns : {1024, 25000, 25001}) {
    Case c = Grid(4, columns, kInner, Normalize);
    c.misalignment = 5;
    EXPECT_THAT(Check(c), AllOf(HasSubstr("lanes=8"), HasSubstr("realigned=0")));
  }
  Case across = Grid(1032, 9, kOuter, Statistics);
  across.misalignment = 3;
  EXPECT_THAT(Check(across, 1e-5), AllOf(HasSubstr("axis=0"), HasSubstr("realigned=0")));
}

TEST(Rows, AreSpreadOverAClusterWhenLong) {
  const auto write = [](TestSection& b, const Expr& index) {
    const int32_t x = b.Input(kF64, index);
    const int32_t top = b.Reduce(Combiner::kArgMax, {x, b.Index(b.axis(1))});
    const int32_t y = b.Apply(Op::kSub, x, top);
    b.Output(b.axis(0), b.Second(top), Scope::kRow);
    b.Output(index, b.Apply(Op::kAdd, y, b.Reduce(Combiner::kSum, {b.Apply(Op::kMul, y, y)})));
  };
  EXPECT_THAT(Check(Grid(3, 17001, kInner, write)),
              AllOf(HasSubstr("shared"), HasSubstr("team=1024")));
  Case c = Grid(2, 50000, kInner, write);
  EXPECT_THAT(Check(c), AllOf(HasSubstr("shared"), HasSubstr("team=4096")));
}

TEST(Rows, FindASoftmaxsMaximumAndSumInOnePass) {
  const auto write = [](TestSection& b, const Expr& index) {
    const int32_t x = b.Input(kF32, index);
    const int32_t shifted = b.Apply(Op::kSub, x, b.Reduce(Combiner::kMax, {x}));
    const int32_t power = b.Apply(Op::kExp, {shifted});
    b.Output(b.axis(0), b.Reduce(Combiner::kSum, {power}), Scope::kRow);
  };
  constexpr int kRows = 5, kColumns = 33001;
  Case c = Grid(kRows, kColumns, kInner, write);
  // A rising row, one that starts masked, one that is all masked, an infinity, and a NaN.
  std::vector<double> x(kRows * kColumns);
  for (int i = 0; i < x.size(); ++i) x[i] = i % kColumns / 64.0 - 300;
  std::fill_n(&x[kColumns], kColumns - 9, -INFINITY);
  std::fill_n(&x[2 * kColumns], kColumns, -INFINITY);
  x[3 * kColumns + 77] = INFINITY;
  x[4 * kColumns + 77] = NAN;
  c.inputs = {x, std::vector<double>(kRows)};
  EXPECT_THAT(Check(c, 1e-6), AllOf(HasSubstr("streamed"), HasSubstr("online")));
  c.target = "sm_90";
  EXPECT_THAT(Check(c, 1e-6), AllOf(HasSubstr("split"), HasSubstr("online")));
  EXPECT_EQ(Launch(c)->device_kernels, 2);
}

TEST(Rows, AreSplitWhenFew) {
  Case c = Grid(2, 70001, kInner, Normalize);
  c.target = "sm_90";
  EXPECT_THAT(Check(c), AllOf(HasSubstr("split"), HasSubstr("peel")));
  EXPECT_EQ(Launch(c)->device_kernels, 5);
  c = Grid(1, 40000, kInner, Statistics);
  c.force_wide_indices = true;
  EXPECT_THAT(Check(c, 1e-5), HasSubstr("split"));
}

TEST(Rows, AreTiledAcrossWhenColumnsAreStrided) {
  EXPECT_THAT(Check(Grid(72, 50, kOuter, Normalize)), HasSubstr("registers axis=0"));
  EXPECT_THAT(Check(Grid(131, 700, kOuter, Statistics), 1e-5), HasSubstr("streamed axis=0"));
  EXPECT_THAT(Check(Grid(12, 3000, kOuter, Statistics), 1e-5), HasSubstr("split axis=0"));
}

// NVRTC forms one access's address from another's, even from one whose guard fails.
TEST(Rows, LoadNextToAnIndexThatIsNegativeUnderItsGuard) {
  Case c;
  TestSection b(c.kernel, {12}, {12});
  const Expr i = b.axis(0), j = b.axis(1);
  const int32_t shifted = b.Input(kF32, b.Dense(kOuter) - 42, {j - 2, 8 - i, j - 4, 5 - i});
  const int32_t x = b.Apply(Op::kSub, shifted, b.Input(kF32, b.Dense(kOuter)));
  b.Output(i, b.Reduce(Combiner::kSum, {x}), Scope::kRow);
  Check(c);
}

TEST(Rows, HaveSeveralAxesOfEachKind) {
  for (const std::vector<int>& layout : {std::vector{2, 0, 1, 3}, std::vector{0, 2, 3, 1}}) {
    Case c;
    TestSection b(c.kernel, {3, 6}, {5, 12});
    const int32_t x = b.Input(kI16, b.Dense(layout));
    b.Output(b.Dense({0, 1}), b.Reduce(Combiner::kSum, {x}), Scope::kRow);
    b.Output(b.Dense(layout), b.Reduce(Combiner::kSum, {x}, Stage::Kind::kScan));
    Check(c);
  }
}

TEST(Rows, MayBeEmpty) {
  EXPECT_THAT(Check(Grid(5, 0, kInner, Normalize)), HasSubstr("no_columns"));
  Check(Grid(0, 5, kInner, Normalize));
  Check(Grid(0, 5, kInner, BothWays));
  Check(Grid(1, 1, kInner, Statistics));
}

TEST(Scan, RunsUnderEverySchedule) {
  EXPECT_THAT(Check(FixedRows(50, 21, Cumulate)), HasSubstr("registers"));
  EXPECT_THAT(Check(Grid(4, 5001, kInner, Cumulate)), HasSubstr("streamed"));
  EXPECT_THAT(Check(Grid(1, 40000, kInner, Cumulate)), HasSubstr("split"));
  EXPECT_THAT(Check(Grid(70, 300, kOuter, Cumulate)), HasSubstr("split axis=0"));
}

TEST(Columns, ShareThePassOverRowsWhereRegistersAllow) {
  EXPECT_THAT(Check(Grid(301, 24, kInner, BothWays)), HasSubstr("fuse_columns"));
  EXPECT_THAT(Check(Grid(37, 1000, kInner, BothWays)), HasSubstr("fuse_columns"));
  EXPECT_THAT(Check(Grid(3, 9001, kInner, BothWays)), HasSubstr("column_unroll"));
  EXPECT_THAT(Check(Grid(600, 20, kOuter, BothWays)), HasSubstr("column_team"));
}

TEST(Columns, NeedNoRowStage) {
  const auto write = [](TestSection& b, const Expr& index) {
    const int32_t x = b.Input(kI32, index);
    b.Output(index, b.Apply(Op::kAdd, x, x));
    b.Output(b.axis(1), b.Reduce(Combiner::kSum, {x}, Stage::Kind::kColumn), Scope::kColumn);
  };
  EXPECT_THAT(Check(Grid(600, 20, kOuter, write)), HasSubstr("; columns"));
  EXPECT_THAT(Check(Grid(0, 20, kOuter, write)), HasSubstr("; columns"));
}

TEST(InPlace, RowStoreWaitsForTheElementsThatReadIt) {
  Check(Grid(9, 700, kInner, [](TestSection& b, const Expr& index) {
    const int buffer = b.NewBuffer(kI32, Access::kReadWrite);
    const int32_t old = b.Load(buffer, b.axis(0));
    b.Output(index, b.Apply(Op::kAdd, b.Input(kI32, index), old));
    b.Write(buffer, b.axis(0), b.Apply(Op::kAdd, old, old), Scope::kRow);
  }));
}

TEST(Sections, ShareDeviceKernels) {
  Case c;
  for (int64_t columns : {3, 600, 64}) {
    TestSection b(c.kernel, {10}, {columns});
    Normalize(b, b.Dense(kInner));
  }
  TestSection scalar(c.kernel, {}, {});
  scalar.Output(0, scalar.Input(kF64, 0));
  Check(c);
  EXPECT_EQ(Launch(c)->device_kernels, 1);
}

TEST(Candidates, AllGiveTheRightAnswer) {
  for (Case c : {Grid(2, 33001, kInner, Normalize), Grid(150, 256, kInner, BothWays)}) {
    const std::vector<std::string> candidates = Candidates(c);
    ASSERT_GT(candidates.size(), 3);
    EXPECT_EQ(candidates.front(), Launch(c)->variant);
    for (const std::string& candidate : candidates) {
      c.variant = candidate;
      Check(c);
    }
  }
}

Case Scatter(DType dtype, std::optional<Combiner> combiner) {
  return Grid(45, 3, kInner, [&](TestSection& b, const Expr& index) {
    const Expr target = b.Checked(b.Input(kI64, b.axis(0)), 7) * 3 + b.axis(1);
    const int32_t value = b.Input(dtype, index);
    Store& store = b.Write(b.NewBuffer(dtype, Access::kReadWrite), target, value);
    if (!combiner) return;
    store.mode = Store::Mode::kCombine;
    store.combiner = *combiner;
  });
}

TEST(Scatter, CombinesEveryTypeAtomically) {
  for (DType dtype : kAllDTypes) {
    Check(Scatter(dtype, dtype == kBool ? Combiner::kMin : Combiner::kSum));
  }
  for (DType dtype : {kBF16, kF64}) Check(Scatter(dtype, Combiner::kMax));
}

TEST(Scatter, IsInRowMajorOrderWhenDeterministic) {
  for (Case c : {Scatter(kF32, std::nullopt), Scatter(kF16, Combiner::kSum)}) {
    c.kernel.numerics.deterministic = true;
    c.symbols[0] = 200;
    Check(c);
  }
}

}  // namespace
}  // namespace crossfuse::test
