#include "crossfuse/ops.h"

#include <cmath>
#include <limits>
#include <vector>

#include "crossfuse/reference.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace crossfuse::ops {
namespace {

using ::testing::AllOf;
using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Ge;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::IsNan;
using ::testing::Lt;
using ::testing::Pointwise;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class OpsTest : public ::testing::Test {
 protected:
  Value Of(const std::vector<double>& elements, DType dtype = DType::kF32, Shape shape = {}) {
    std::vector<Value> parts;
    for (double element : elements) parts.push_back(Full(g, {1}, element, dtype));
    Value row = g.Cat(parts, 0);
    return shape.empty() ? row : g.Reshape(row, shape);
  }

  Value Counting(const Shape& shape) { return g.Reshape(g.Iota({Product(shape)}, 0), shape); }

  std::vector<double> Elements(Value x) {
    Graph copy = g;
    copy.Output(Convert(copy, x, DType::kF64));
    absl::StatusOr<std::vector<Tensor>> outputs = RunReference(copy, {});
    EXPECT_TRUE(outputs.ok()) << outputs.status();
    if (!outputs.ok()) return {};
    const auto* first = static_cast<const double*>(outputs->front().data());
    return {first, first + outputs->front().numel()};
  }

  static auto Near(const std::vector<double>& want) { return Pointwise(DoubleNear(1e-6), want); }
  std::string Mistake() { return std::string(g.TakeStatus().message()); }

  Graph g;
};

TEST_F(OpsTest, OperandsBroadcastAndNumbersTakeTheirType) {
  Value sum = Add(g, Of({10, 20}, DType::kI8, {2, 1}), Of({1, 2, 3}, DType::kI8));
  EXPECT_EQ(g.Describe(sum), "i8[2, 3]");
  EXPECT_THAT(Elements(Mul(g, sum, 10)), ElementsAre(110, 120, -126, -46, -36, -26));
  EXPECT_THAT(Elements(Where(g, Less(g, 21, sum), 0, sum)), ElementsAre(11, 12, 13, 21, 0, 0));
}

TEST_F(OpsTest, ConvolutionsAndTheirGradients) {
  const Value x = Counting({1, 1, 5}), weight = Counting({1, 1, 3});
  const Sliding halving{.strides = {2}, .paddings = {1}};
  const Value y = Convolution(g, x, weight, std::nullopt, halving);
  EXPECT_THAT(Elements(y), ElementsAre(2, 8, 4));
  EXPECT_THAT(Elements(TransposedConvolution(g, y, weight, std::nullopt, halving)),
              ElementsAre(2, 4, 8, 16, 4));
  EXPECT_THAT(Elements(ConvolutionWeightGradient(g, x, y, {3}, halving)), ElementsAre(20, 32, 26));
}

TEST_F(OpsTest, MistakesInConvolutionsAreNamed) {
  Convolution(g, Counting({1, 2, 5}), Counting({4, 2}), std::nullopt);
  EXPECT_THAT(Mistake(), HasSubstr("of one rank above 2"));
  Convolution(g, Counting({1, 2, 5}), Counting({4, 2, 3}), std::nullopt, {.strides = {1, 1}});
  EXPECT_THAT(Mistake(), HasSubstr("has 2 entries, not 1"));
  Convolution(g, Counting({1, 4, 5}), Counting({3, 2, 3}), std::nullopt, {}, 2);
  EXPECT_THAT(Mistake(), HasSubstr("does not divide into 2 groups"));
  Convolution(g, Counting({1, 2, 5}), Counting({4, 3, 3}), std::nullopt);
  EXPECT_THAT(Mistake(), HasSubstr("cannot be multiplied"));
  MaxPool(g, Counting({4, 4}), {2, 2});
  EXPECT_THAT(Mistake(), HasSubstr("only floats"));
}

TEST_F(OpsTest, MistakesAreNamed) {
  Add(g, Of({1, 2}), Of({1, 2, 3}));
  EXPECT_THAT(Mistake(), HasSubstr("f32[3]"));
  Add(g, 1, 2);
  EXPECT_THAT(Mistake(), HasSubstr("no type"));
  Softmax(g, Of({1}, DType::kI32), 0);
  EXPECT_THAT(Mistake(), HasSubstr("softmax"));
  LogSoftmax(g, Of({1}), 3);
  EXPECT_THAT(Mistake(), HasSubstr("dim 3"));
  Matmul(g, Counting({2, 3}), Counting({1, 2}));
  EXPECT_THAT(Mistake(), HasSubstr("i64[2, 3] cannot be multiplied by i64[1, 2]"));
  ReplaceSlice(g, Counting({4}), Counting({2}), 0, 3);
  EXPECT_THAT(Mistake(), HasSubstr("outside"));
  Windows(g, Counting({4}), 0, 3, 3, 1);
  EXPECT_THAT(Mistake(), HasSubstr("do not fit"));
}

TEST_F(OpsTest, DivisionFollowsPython) {
  for (DType dtype : {DType::kI32, DType::kF32}) {
    Value a = Of({7, -7, 7, -7, 6}, dtype), b = Of({2, 2, -2, -2, -3}, dtype);
    EXPECT_THAT(Elements(FloorDivide(g, a, b)), ElementsAre(3, -4, -4, 3, -2));
    EXPECT_THAT(Elements(Remainder(g, a, b)), ElementsAre(1, 1, -1, -1, 0));
    EXPECT_THAT(Elements(TruncDivide(g, a, b)), ElementsAre(3, -3, -3, 3, -2));
  }
  // 1 / 0.1 rounds to 10, but 0.1 is a little more than a tenth.
  EXPECT_THAT(Elements(FloorDivide(g, Of({1, 1}), Of({0.1, 0}))), ElementsAre(9, kInfinity));
}

TEST_F(OpsTest, Activations) {
  Value x = Of({-200, -1, 0, 2});
  EXPECT_THAT(Elements(Relu(g, x)), ElementsAre(0, 0, 0, 2));
  EXPECT_THAT(Elements(Sigmoid(g, x)), Near({0, 0.2689414, 0.5, 0.8807971}));
  EXPECT_THAT(Elements(Silu(g, x)), Near({0, -0.2689414, 0, 1.7615942}));
  EXPECT_THAT(Elements(Gelu(g, x)), Near({0, -0.1586553, 0, 1.9544997}));
  EXPECT_THAT(Elements(GeluTanh(g, x)), Near({0, -0.1588080, 0, 1.9545977}));
}

TEST_F(OpsTest, Float8RoundsToEvenAndOverflows) {
  Value x = Of({17, 19, -0x1.8p-9, 464, 465, 1e6});
  auto through = [&](Float8 format, bool saturate) {
    return Elements(DecodeFloat8(g, EncodeFloat8(g, x, format, saturate), format));
  };
  EXPECT_THAT(through(Float8::kE4M3FN, false), ElementsAre(16, 20, -0x1p-8, 448, IsNan(), IsNan()));
  EXPECT_THAT(through(Float8::kE4M3FN, true), ElementsAre(16, 20, -0x1p-8, 448, 448, 448));
  EXPECT_THAT(through(Float8::kE5M2, false), ElementsAre(16, 20, -0x1.8p-9, 448, 448, kInfinity));
}

TEST_F(OpsTest, NarrowFloatsRoundOnce) {
  Value x = Convert(g, Mul(g, g.Cast(Counting({64}), DType::kF32), -0.07), DType::kBF16);
  EXPECT_EQ(Elements(Gelu(g, x)), Elements(g.Cast(Gelu(g, Widen(g, x)), DType::kBF16)));
  EXPECT_EQ(Elements(Softmax(g, x, 0)), Elements(g.Cast(Softmax(g, Widen(g, x), 0), DType::kBF16)));
}

TEST_F(OpsTest, SoftmaxSurvivesLargeAndNoValues) {
  Value x = Of({1000, 1000, 0, -kInfinity}, DType::kF32, {2, 2});
  EXPECT_THAT(Elements(Softmax(g, x, 1)), ElementsAre(0.5, 0.5, 1, 0));
  EXPECT_THAT(Elements(LogSoftmax(g, x, 0)), ElementsAre(0, 0, -1000, -kInfinity));
  EXPECT_THAT(Elements(Softmax(g, Full(g, {2, 0}, 1, DType::kF32), 1)), IsEmpty());
}

TEST_F(OpsTest, Statistics) {
  Value x = Of({5001, 5002, 5003, 5006});
  EXPECT_THAT(Elements(Mean(g, x, {0})), ElementsAre(5003));
  EXPECT_THAT(Elements(VarMean(g, x, {0}).variance), ElementsAre(3.5));
  EXPECT_THAT(Elements(VarMean(g, x, {0}, 5).variance), ElementsAre(kInfinity));
  Value none = Full(g, {0}, 1, DType::kF32);
  EXPECT_THAT(Elements(Mean(g, none, {0})), ElementsAre(IsNan()));
  EXPECT_THAT(Elements(Any(g, none, {0})), ElementsAre(0));
  EXPECT_THAT(Elements(All(g, none, {0})), ElementsAre(1));
}

TEST_F(OpsTest, Norms) {
  Value x = Of({1, 7, 3, 3}, DType::kF32, {2, 2});
  Normalized layer = Normalize(g, x, {1}, Of({2, 4}), Of({0, 1}, DType::kF16), 16);
  EXPECT_THAT(Elements(layer.result), Near({-1.2, 3.4, 0, 1}));
  EXPECT_THAT(Elements(layer.mean), ElementsAre(4, 3));
  EXPECT_THAT(Elements(RmsNorm(g, x, {1}, std::nullopt, 0).result), Near({0.2, 1.4, 1, 1}));
}

TEST_F(OpsTest, MatmulBroadcastsBatches) {
  Value product = Matmul(g, Counting({2, 1, 3}), Counting({3, 2}));
  EXPECT_EQ(g.Describe(product), "i64[2, 1, 2]");
  EXPECT_THAT(Elements(product), ElementsAre(10, 13, 28, 40));
}

TEST_F(OpsTest, Movement) {
  EXPECT_THAT(Elements(Flip(g, Counting({2, 2}), {1})), ElementsAre(1, 0, 3, 2));
  EXPECT_THAT(Elements(Narrow(g, Counting({7}), 0, 1, 2, 3)), ElementsAre(1, 4));
  EXPECT_THAT(Elements(ReplaceSlice(g, Counting({5}), Of({8, 9}, DType::kI64), 0, 1, 3)),
              ElementsAre(0, 8, 2, 3, 9));
  EXPECT_THAT(Elements(Windows(g, Counting({7}), 0, 2, 3, 2, 2)), ElementsAre(0, 2, 4, 2, 4, 6));
  EXPECT_THAT(Elements(Windows(g, Counting({3, 2}), 0, 2, 2, 1)),
              ElementsAre(0, 2, 1, 3, 2, 4, 3, 5));
}

TEST_F(OpsTest, RandomNumbersHaveTheirMomentsAndIgnoreShape) {
  Value seed = Full(g, {}, 7, DType::kI64);
  for (DType dtype : {DType::kBF16, DType::kF32, DType::kF64}) {
    Value uniform = Uniform(g, seed, {4000}, dtype), normal = Normal(g, seed, {4000}, dtype);
    EXPECT_THAT(Elements(uniform), Each(AllOf(Ge(0), Lt(1))));
    EXPECT_EQ(Elements(uniform), Elements(Uniform(g, seed, {40, 100}, dtype)));
    EXPECT_NEAR(Elements(Mean(g, uniform, {0})).at(0), 0.5, 0.02);
    EXPECT_NEAR(Elements(Mean(g, normal, {0})).at(0), 0, 0.06);
    EXPECT_NEAR(Elements(VarMean(g, normal, {0}).variance).at(0), 1, 0.08);
  }
}

}  // namespace
}  // namespace crossfuse::ops
