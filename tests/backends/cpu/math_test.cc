#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "backends/cpu/buffers.h"
#include "backends/cpu/harness.h"

namespace crossfuse::cpu_test {
namespace {

using Limits = std::numeric_limits<float>;

struct Function {
  Op op;
  double (*reference)(double);
  bool is_inline = false;
};

class MathTest : public testing::TestWithParam<Function> {};

// CROSSFUSE_TEST_EVERY_FLOAT=1 makes the sweep of the inline functions exhaustive.
TEST_P(MathTest, StaysWithinItsBoundOverAllOfF32) {
  const Function function = GetParam();
  constexpr int64_t kBatch = 1 << 16;
  const std::vector<float> special = {0,
                                      Limits::denorm_min(),
                                      Limits::min(),
                                      Limits::max(),
                                      Limits::infinity(),
                                      Limits::quiet_NaN(),
                                      1,
                                      0.625f,
                                      3.95f,
                                      87.33655f,
                                      88.72283f,
                                      88.72284f,
                                      89.4f,
                                      103.97208f,
                                      176};
  Builder b({kBatch + 2 * static_cast<int64_t>(special.size())}, 1);
  b.Write(b.Apply(function.op, {b.Load(DType::kF32, b.axis(0))}), b.axis(0));
  const Runner runner = Runner::Create(b.kernel, {}).value();
  const std::vector<Memory> buffers = MakeBuffers(b.kernel, {}, true);
  float* x = buffers[0].data<float>();
  for (size_t i = 0; i < special.size(); ++i) {
    x[kBatch + 2 * i] = special[i];
    x[kBatch + 2 * i + 1] = -special[i];
  }
  const int64_t batches = !function.is_inline                         ? 1
                          : std::getenv("CROSSFUSE_TEST_EVERY_FLOAT") ? kBatch
                                                                      : 32;
  for (int64_t batch = 0; batch < batches; ++batch) {
    // An odd multiplier visits each bit pattern once.
    for (int64_t i = 0; i < kBatch; ++i) {
      buffers[0].data<uint32_t>()[i] = static_cast<uint32_t>((batch * kBatch + i) * 2654435761U);
    }
    ASSERT_TRUE(runner.Run(buffers).ok());
    const WorstError worst = CompareUlps(buffers[0], buffers[1], function.reference);
    ASSERT_LE(worst.ulps, Info(function.op).ulp) << "at " << std::hexfloat << worst.argument;
  }
}

INSTANTIATE_TEST_SUITE_P(
    Cpu, MathTest,
    testing::Values(Function{Op::kExp, std::exp, true}, Function{Op::kLog, std::log, true},
                    Function{Op::kErf, std::erf, true}, Function{Op::kTanh, std::tanh, true},
                    Function{Op::kExp2, std::exp2}, Function{Op::kExpm1, std::expm1, true},
                    Function{Op::kLog2, std::log2}, Function{Op::kLog10, std::log10},
                    Function{Op::kLog1p, std::log1p, true}, Function{Op::kSin, std::sin, true},
                    Function{Op::kCos, std::cos, true}, Function{Op::kTan, std::tan},
                    Function{Op::kAsin, std::asin}, Function{Op::kAcos, std::acos},
                    Function{Op::kAtan, std::atan}, Function{Op::kSinh, std::sinh},
                    Function{Op::kCosh, std::cosh}, Function{Op::kAsinh, std::asinh},
                    Function{Op::kAcosh, std::acosh}, Function{Op::kAtanh, std::atanh},
                    Function{Op::kErfc, std::erfc}, Function{Op::kLgamma, std::lgamma}),
    [](const auto& info) { return std::string(Info(info.param.op).name); });

TEST(PowTest, RoundsWellAndIsExactOnWholeNumbers) {
  constexpr int64_t kCount = 1 << 16;
  Builder b({kCount}, 1);
  b.Write(b.Apply(Op::kPow, {b.Load(DType::kF32, b.axis(0)), b.Load(DType::kF32, b.axis(0))}),
          b.axis(0));
  const Runner runner = Runner::Create(b.kernel, {}).value();
  std::vector<Memory> buffers = MakeBuffers(b.kernel, {}, true);
  float *x = buffers[0].data<float>(), *y = buffers[1].data<float>();
  for (bool whole : {false, true}) {
    std::vector<double> want;
    for (uint32_t i = 0; i < kCount; ++i) {
      // Any base, with an exponent that takes the result from below f32's range to above it.
      x[i] = whole ? static_cast<float>(i % 16) : std::bit_cast<float>(i * 2654435761U >> i % 2);
      y[i] = whole ? static_cast<float>(i % 7) : (i % 321 - 160.3F) / std::log2(std::abs(x[i]));
      want.push_back(static_cast<float>(std::pow(double{x[i]}, double{y[i]})));
    }
    ASSERT_TRUE(runner.Run(buffers).ok());
    EXPECT_EQ(FirstDifference(buffers[2], want, whole ? 0 : 0x1p-23), -1);
  }
}

TEST(SoftmaxTest, ExpOfTheDistanceFromTheMaximumStaysWithinItsBound) {
  constexpr int64_t kCount = 1 << 16;
  Builder b({kCount}, 0);
  const int32_t x = b.Load(DType::kF32, b.axis(0));
  const int32_t peak = b.Reduce(Stage::Kind::kRow, Combiner::kMax, {x});
  b.Write(b.Apply(Op::kExp, {b.Apply(Op::kSub, {x, peak})}), b.axis(0));
  std::vector<Memory> buffers = MakeBuffers(b.kernel, {}, true);
  for (int i = 0; i < kCount; ++i) buffers[0].Set(i, -0.002 * i);
  buffers[0].Set(1, -Limits::infinity());
  buffers[0].Set(2, -Limits::max());
  ASSERT_TRUE(Runner::Create(b.kernel, {}).value().Run(buffers).ok());
  EXPECT_LE(CompareUlps(buffers[0], buffers[1], std::exp).ulps, Info(Op::kExp).ulp);
}

TEST(PhiloxTest, RunsOfPositionsAgreeWithSingleOnes) {
  constexpr int64_t kCount = 109, kFirst = (int64_t{1} << 34) - 40;
  Builder b({kCount}, 1);
  const int32_t seed = b.Constant(DType::kI64, -12345);
  for (int32_t position :
       {b.Load(DType::kI64, b.axis(0)),
        b.Add({.kind = Instr::Kind::kIndex, .dtype = DType::kI64, .index = b.axis(0) + kFirst})}) {
    b.Write(b.Apply(Op::kPhilox, {seed, position}), b.axis(0));
  }
  const std::vector<Memory> buffers = MakeBuffers(b.kernel, {}, true);
  for (int i = 0; i < kCount; ++i) buffers[0].data<int64_t>()[i] = kFirst + i;
  ASSERT_TRUE(Runner::Create(b.kernel, {}).value().Run(buffers).ok());
  for (int i = 0; i < kCount; ++i) EXPECT_EQ(buffers[1].Get(i), buffers[2].Get(i)) << i;
}

TEST(RoundingTest, NarrowFloatsRoundAsLiteralsDo) {
  // Every upper half, with the lower halves that lie at and beside the ties of both types.
  const std::vector<uint32_t> lows = {0, 1, 0x0fff, 0x1000, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff};
  for (DType dtype : {DType::kBF16, DType::kF16}) {
    Builder b({static_cast<int64_t>(lows.size()) << 16}, 1);
    b.Write(b.Cast(b.Load(DType::kF32, b.axis(0)), dtype), b.axis(0));
    const std::vector<Memory> buffers = MakeBuffers(b.kernel, {}, true);
    std::vector<double> want;
    for (uint32_t i = 0; i < buffers[0].size(); ++i) {
      const uint32_t bits = buffers[0].data<uint32_t>()[i] = i << 16 | lows[i >> 16];
      want.push_back(Literal{DType::kF32, bits}.CastTo(dtype).AsDouble());
    }
    ASSERT_TRUE(Runner::Create(b.kernel, {}).value().Run(buffers).ok());
    EXPECT_EQ(FirstDifference(buffers[1], want, 0), -1) << Name(dtype);
  }
}

// Here the rounding has no test for NaN, since every NaN comes from bf16 data or the processor.
TEST(RoundingTest, NansSurviveTheShortRoundingToBf16) {
  for (const Function& function :
       {Function{Op::kExp, std::exp}, Function{Op::kLog, std::log}, Function{Op::kErf, std::erf},
        Function{Op::kTanh, std::tanh}, Function{Op::kSqrt, std::sqrt},
        Function{Op::kExpm1, std::expm1}, Function{Op::kLog1p, std::log1p}}) {
    Builder b({1 << 16}, 1);
    const int32_t x = b.Cast(b.Load(DType::kBF16, b.axis(0)), DType::kF32);
    b.Write(b.Cast(b.Apply(function.op, {x}), DType::kBF16), b.axis(0));
    const std::vector<Memory> buffers = MakeBuffers(b.kernel, {}, true);
    std::vector<double> want;
    for (int i = 0; i < 1 << 16; ++i) {
      buffers[0].data<uint16_t>()[i] = i;
      want.push_back(
          Literal::FromDouble(DType::kBF16, function.reference(buffers[0].Get(i))).AsDouble());
    }
    ASSERT_TRUE(Runner::Create(b.kernel, {}).value().Run(buffers).ok());
    EXPECT_EQ(FirstDifference(buffers[1], want, 0x1p-7), -1) << Info(function.op).name;
  }
}

}  // namespace
}  // namespace crossfuse::cpu_test
