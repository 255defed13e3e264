#include "crossfuse/graph.h"

#include <gmock/gmock.h>

namespace crossfuse {
namespace {

using testing::HasSubstr;

class GraphTest : public testing::Test {
 protected:
  std::string Mistake(Value made) {
    EXPECT_FALSE(made.valid());
    return std::string(g.TakeStatus().message());
  }

  Graph g;
  const Expr n = g.Symbol("n");
  const Value x = g.Input(DType::kF32, {n, 6}), k = g.Input(DType::kI32, {n, 6});
};

TEST_F(GraphTest, MistakesNameTheOpAndTheCause) {
  EXPECT_EQ(Mistake(g.Pointwise(Op::kAdd, {x, k})), "add: it does not take (f32, i32)");
  EXPECT_EQ(Mistake(g.Pointwise(Op::kExp, {x, x})), "exp: it takes 1 operands, not 2");
  EXPECT_EQ(Mistake(g.Reduce(Reduction::kSum, x, {2})), "sum: there is no dim 2 in rank 2");
  EXPECT_EQ(Mistake(g.Permute(x, {0, 0})), "permute: [0, 0] is no order of the dims of f32[n, 6]");
  EXPECT_EQ(Mistake(g.Slice(x, {0, 4}, {1, 1}, {n, 3})), "slice: dim 1 reaches outside f32[n, 6]");
  EXPECT_EQ(Mistake(g.Broadcast(x, {n, 7}, {0, 1})), "broadcast: f32[n, 6] does not fit [n, 7]");
  EXPECT_THAT(Mistake(g.Gather(x, {k}, {0})), HasSubstr("an index is i32[n, 6], not i64"));
  EXPECT_THAT(Mistake(g.Iota({1 << 30, 1 << 30}, 0)), HasSubstr("too many elements"));
  EXPECT_THAT(Mistake(g.Size(Expr::Symbol(5))), HasSubstr("not a symbol of this graph"));
  EXPECT_EQ(g.size(), 2);
}

TEST_F(GraphTest, AContractionHasTheBatchDimsAndThenEachOperandsOwn) {
  const Value a = g.Input(DType::kU8, {2, 3, n, 5}), b = g.Input(DType::kI8, {5, 7, 3, n});
  const ContractDims dims = {
      .a_batch = {2}, .b_batch = {3}, .a_summed = {3, 1}, .b_summed = {0, 2}};
  EXPECT_EQ(g.Describe(g.Contract(a, b, dims, DType::kI32)), "i32[n, 2, 7]");
  EXPECT_EQ(Mistake(g.Contract(a, b, dims, DType::kU8)),
            "contract: it does not take (u8, i8) to u8");
  EXPECT_EQ(Mistake(g.Contract(x, x, {}, DType::kF16)),
            "contract: it does not take (f32, f32) to f16");
  EXPECT_EQ(Mistake(g.Contract(a, b, {.a_summed = {0}, .b_summed = {0}}, DType::kI32)),
            "contract: u8[2, 3, n, 5] cannot be multiplied by i8[5, 7, 3, n]");
  EXPECT_EQ(Mistake(g.Contract(x, x, {{0}, {0}, {0}, {1}}, DType::kF32)),
            "contract: dim 0 of f32[n, 6] is named twice");
  EXPECT_EQ(Mistake(g.Contract(x, x, {.a_summed = {1}, .b_summed = {2}}, DType::kF32)),
            "contract: there is no dim 2 in rank 2");
  EXPECT_THAT(Mistake(g.Contract(x, x, {.a_summed = {1}}, DType::kF32)),
              HasSubstr("equal numbers"));
}

TEST_F(GraphTest, TheFirstMistakeSticks) {
  const Value bad = g.Cat({x, k}, 0);
  EXPECT_THAT(Mistake(g.Cast(g.Reshape(bad, {4}), DType::kF16)), testing::StartsWith("cat: "));
}

TEST_F(GraphTest, WhatDependsOnASymbolBecomesARequirement) {
  EXPECT_TRUE(g.Reshape(x, {2, n, 3}).valid());
  EXPECT_THAT(g.requirements(), testing::IsEmpty());
  EXPECT_TRUE(g.Reduce(Reduction::kMax, x, {0}).valid());
  ASSERT_EQ(g.requirements().size(), 1);
  EXPECT_EQ(g.requirements()[0].expr, n - 1);
}

}  // namespace
}  // namespace crossfuse
