#include "crossfuse/text.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

namespace crossfuse {
namespace {

using ::testing::HasSubstr;

constexpr char kEveryKind[] = R"(crossfuse 1
symbol n >= 2 <= 4096
symbol m
x = input f32[n, 2*m]
%1 = input i64[3]
%2 = input f16[] "not a word \"\n"
eps = scalar f32
a = fma(x, eps, -1.5e-3)
b = select(lt(a, 0), cast(iota([n, 2*m], dim=1), f32), cast(size((n - m)//3 % 5), f32))
c = scan(max, reduce(m2, b, dims=[1]), dim=0)
d = permute(reshape(bitcast(b, i32), [n, m, 2]), [2, 0, 1])
e = slice(c, starts=[n - 1], steps=[-2], shape=[(n + 1)//2])
f = cat([pad(e, nan, low=[-1], high=[min(m, 3)]), c], dim=0)
g = scatter(x, gather(x, [%1], dims=[0]), [%1], dims=[0], combine=sum)
h = alias(materialize(g, strides=[1, n]), [m], strides=[2], offset=1)
k = call("my op", [h, broadcast(c, [n, 3], dims=[0])])
movable = call("mm", [h], pure)
r = result(k, index=1, bool[m, 2], strides=[1, m])
s = matmul(x, permute(x, [1, 0]))
t = contract(d, d, i32, summed=[[2], [2]], batch=[[1, 0], [1, 0]])
u = contract(%2, %2, f32, summed=[[], []])
require n*m <= 1000 "too large"
update x = g
output d, f, r, f32(0x7fc00001), i64(-9223372036854775808)
)";

std::string ErrorOf(const std::string& body) {
  return std::string(ParseGraph("crossfuse 1\n" + body).status().message());
}

TEST(TextTest, RoundTripsEveryKindOfNode) {
  const absl::StatusOr<Graph> graph = ParseGraph(kEveryKind);
  ASSERT_TRUE(graph.ok()) << graph.status();
  const std::string text = PrintGraph(*graph);
  const absl::StatusOr<Graph> again = ParseGraph(text);
  ASSERT_TRUE(again.ok()) << again.status() << "\n" << text;
  EXPECT_EQ(PrintGraph(*again), text);
  ASSERT_EQ(again->size(), graph->size());
  uint32_t kinds = 0;
  for (int id = 0; id < graph->size(); ++id) {
    const Node &a = graph->node(id), &b = again->node(id);
    kinds |= 1 << static_cast<int>(a.kind);
    EXPECT_TRUE(a.kind == b.kind && a.dtype == b.dtype && a.shape == b.shape &&
                a.operands == b.operands && a.op == b.op && a.reduction == b.reduction &&
                a.combines == b.combines && a.dims == b.dims && a.sizes == b.sizes &&
                a.steps == b.steps && a.offset == b.offset && a.literal == b.literal &&
                a.ref == b.ref && a.name == b.name && a.contraction == b.contraction)
        << "node " << id;
  }
  EXPECT_EQ(kinds, (2U << static_cast<int>(NodeKind::kContract)) - 1);
  EXPECT_EQ(again->symbols()[0].expr, Expr::Symbol(0, 2, 4096));
  EXPECT_EQ(again->requirements().size(), graph->requirements().size());
  EXPECT_EQ(again->requirements().back().message, "too large");
  EXPECT_EQ(again->outputs(), graph->outputs());
  EXPECT_EQ(again->updates().size(), 1);
}

TEST(TextTest, SizesFollowPythonsPrecedence) {
  const absl::StatusOr<Graph> graph = ParseGraph(
      "crossfuse 1\nsymbol n\noutput size(-n//4), size(-(n//4)), size(2*n%5), size(9 - n - 1)");
  ASSERT_TRUE(graph.ok()) << graph.status();
  const absl::StatusOr<Graph> again = ParseGraph(PrintGraph(*graph));
  ASSERT_TRUE(again.ok()) << again.status();
  const int64_t expected[] = {-2, -1, 4, 1};
  for (int i = 0; i < 4; ++i) EXPECT_EQ(Evaluate(again->node(i).sizes[0], {7}), expected[i]);
}

TEST(TextTest, RoundTripsLiterals) {
  for (const DType dtype : kAllDTypes) {
    const int width = dtype == DType::kBool ? 1 : BitWidth(dtype);
    for (uint64_t i = 0; i < 3000; ++i) {
      const Literal literal{dtype, (i * 0x9E3779B97F4A7C15) >> (64 - width)};
      ASSERT_EQ(ParseLiteral(dtype, PrintLiteral(literal)).value_or(Literal{}), literal);
    }
  }
  EXPECT_EQ(PrintLiteral(Literal::FromDouble(DType::kF32, 0.1)), "0.1");
  EXPECT_EQ(ParseLiteral(DType::kF16, "-0")->bits, 0x8000);
}

TEST(TextTest, AcceptsWhatEditorsWrite) {
  const absl::StatusOr<Graph> graph = ParseGraph(
      "\xEF\xBB\xBF# caf\xC3\xA9\r\n\r\ncrossfuse 1\r\n\tinput = input f32[2,\r\n 3,] # two\r\n"
      "output = add(input,\t# the same\r\n  input)\r\noutput output");
  ASSERT_TRUE(graph.ok()) << graph.status();
  EXPECT_EQ(graph->Describe(graph->outputs()[0]), "f32[2, 3]");
}

TEST(TextTest, ErrorsGiveThePlaceAndTheCause) {
  EXPECT_EQ(ParseGraph("").status().message(),
            "1:1: expected the line 'crossfuse 1', found the end of the text");
  EXPECT_THAT(std::string(ParseGraph("crossfuse 2").status().message()), HasSubstr("version 2"));
  EXPECT_EQ(ErrorOf("x = input f33[2]"), "2:11: expected a type such as f32, found 'f33'");
  EXPECT_EQ(ErrorOf("x = input f32[n]"), "2:15: there is no symbol called 'n'");
  EXPECT_EQ(ErrorOf("\ny = exp(x)"), "3:9: there is no value called 'x'");
  EXPECT_EQ(ErrorOf("y = frob(1)"), "2:5: there is no operation called 'frob'");
  EXPECT_EQ(ErrorOf("y = i8(128)"), "2:8: '128' is not an integer that fits in i8");
  EXPECT_EQ(ErrorOf("y = i8(1)\ny = i8(1)"), "3:1: 'y' is already defined");
  EXPECT_EQ(ErrorOf("y = exp(f32(1), 2)"), "2:5: exp takes 1 operand, not 2");
  EXPECT_EQ(ErrorOf("y = iota([2], axis=0)"), "2:15: expected 'dim', found 'axis'");
  EXPECT_THAT(ErrorOf("y = add(1, 2)"), HasSubstr("needs a type"));
  EXPECT_THAT(ErrorOf("y = call(\"f"), HasSubstr("no closing quote"));
  EXPECT_THAT(ErrorOf("y = neg(add(f32(1), i8(1)))"), HasSubstr("2:9: add: "));
}

TEST(TextTest, BoundsNestingAndGrowth) {
  EXPECT_THAT(ErrorOf("y = size(" + std::string(100000, '(')), HasSubstr("nested more than"));
  EXPECT_THAT(ErrorOf("y = size(" + std::string(100000, '-')), HasSubstr("nested more than"));
  std::string calls = "y = ", product = "symbol a\nsymbol b\nsymbol c\ny = size(1";
  for (int i = 0; i < 10000; ++i) {
    calls += "neg(";
    product += "*(a + b + c + 1)";
  }
  EXPECT_THAT(ErrorOf(calls), HasSubstr("nested more than"));
  EXPECT_THAT(ErrorOf(product), HasSubstr("too complex"));
}

TEST(TextTest, DamagedTextIsAGraphOrAPlacedError) {
  const std::string text = kEveryKind;
  for (size_t i = 0; i < text.size(); ++i) {
    for (const std::string& damaged : {text.substr(0, i), text.substr(0, i) + text.substr(i + 1),
                                       text.substr(0, i) + "9-%\0[,"[i % 6] + text.substr(i)}) {
      const absl::StatusOr<Graph> graph = ParseGraph(damaged);
      if (graph.ok()) {
        EXPECT_TRUE(ParseGraph(PrintGraph(*graph)).ok()) << damaged;
      } else {
        EXPECT_TRUE(std::isdigit(graph.status().message()[0])) << graph.status();
      }
    }
  }
}

TEST(TextTest, ALineMayEndInACarriageReturnAlone) {
  EXPECT_EQ(
      std::string(
          ParseGraph("crossfuse 1\r# note\r\nx = input f32[\r3]\routput y").status().message()),
      "5:8: there is no value called 'y'");
}

}  // namespace
}  // namespace crossfuse
