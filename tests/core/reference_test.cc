#include "crossfuse/reference.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "crossfuse/internal/reference_parts.h"
#include "crossfuse/text.h"

namespace crossfuse {
namespace {

using ::testing::HasSubstr;

std::string Show(const Tensor& tensor) {
  const Tensor dense = *reference::RowMajor(tensor);
  std::vector<std::string> elements;
  for (int64_t i = 0; i < dense.numel(); ++i) {
    const Literal x{dense.dtype, reference::LoadBits(dense.data(), ByteSize(dense.dtype), i)};
    elements.push_back(IsFloat(x.dtype) ? absl::StrCat(x.AsDouble()) : absl::StrCat(x.AsInt()));
  }
  return absl::StrJoin(elements, " ");
}

// The outputs of a graph whose input x is [[0, 1, 2], [3, 4, 5]], in column-major memory.
std::string Interpret(const std::string& body, Host* host = nullptr) {
  const absl::StatusOr<Graph> graph = ParseGraph("crossfuse 1\nx = input i64[2, 3]\n" + body);
  if (!graph.ok()) return graph.status().ToString();
  int64_t memory[] = {0, 3, 1, 4, 2, 5};
  const Tensor x{.dtype = DType::kI64, .sizes = {2, 3}, .strides = {1, 2}, .base = memory};
  const auto outputs = RunReference(*graph, {.inputs = {&x, 1}}, host);
  if (!outputs.ok()) return outputs.status().ToString();
  return absl::StrJoin(*outputs, " | ", [](std::string* out, const Tensor& t) { *out += Show(t); });
}

std::string ValueOf(const std::string& expressions) { return Interpret("output " + expressions); }

TEST(ReferenceTest, ContractionsPairTheDimsThatTheyName) {
  EXPECT_EQ(ValueOf("contract(x, x, i64, summed=[[1], [1]])"), "5 14 14 50");
  EXPECT_EQ(ValueOf("contract(x, x, i64, summed=[[0], [0]], batch=[[1], [1]])"), "9 17 29");
  EXPECT_EQ(ValueOf("contract(x, permute(x, [1, 0]), i64, summed=[[0, 1], [1, 0]])"), "55");
  EXPECT_EQ(ValueOf("contract(x, i64(2), i64, summed=[[], []])"), "0 2 4 6 8 10");
  EXPECT_EQ(ValueOf("contract(cast(neg(x), u8), cast(neg(x), i8), i32, summed=[[0, 1], [0, 1]])"),
            "-3785");
  EXPECT_EQ(ValueOf("contract(bf16(255), bf16(255), f32, summed=[[], []])"), "65025");
}

TEST(ReferenceTest, SoftmaxContractionsWeighTheirTerms) {
  // Both results for scores of the shape [3, 2], with x as the values.
  const auto weigh = [](const std::string& scores, const std::string& diagonal = "") {
    const std::string operands = "(s, cast(x, f32)" + diagonal + ")";
    return Interpret(absl::StrCat("j = cast(iota([3, 2], 1), f32)\ns = ", scores,
                                  "\noutput softmax_contract", operands, ", softmax_log_sum_exp",
                                  operands));
  };
  EXPECT_EQ(weigh("log(add(mul(j, 2), 1))"),
            "2.25 3.25 4.25 2.25 3.25 4.25 2.25 3.25 4.25 | 1.38629 1.38629 1.38629");
  EXPECT_EQ(weigh("mul(j, 0)", ", -1"), "0 0 0 0 1 2 1.5 2.5 3.5 | -inf 0 0.693147");
  EXPECT_EQ(weigh("add(j, -inf)"), "0 0 0 0 0 0 0 0 0 | -inf -inf -inf");
  EXPECT_THAT(weigh("select(eq(j, 1), inf, j)", ", 0"),
              testing::MatchesRegex("0 1 2( -?nan){6} \\| 0( -?nan){2}"));
  EXPECT_THAT(weigh("cast(j, f16)"), HasSubstr("it takes f32 scores"));
  EXPECT_THAT(weigh("permute(j, [1, 0])"), HasSubstr("f32[2, 3] cannot weigh f32[2, 3]"));
}

TEST(ReferenceTest, MovesElements) {
  EXPECT_EQ(ValueOf("reshape(permute(x, [1, 0]), [6])"), "0 3 1 4 2 5");
  EXPECT_EQ(ValueOf("slice(x, [1, 2], [-1, -2], [2, 2])"), "5 3 2 0");
  EXPECT_EQ(ValueOf("pad(x, 9, [1, -1], [-1, 1])"), "9 9 9 1 2 9");
  EXPECT_EQ(ValueOf("pad(x, 9, [0, -4], [0, 2])"), "9 9");
  EXPECT_EQ(ValueOf("cat([x, iota([2, 1], 0), iota([2, 0], 0)], 1)"), "0 1 2 0 3 4 5 1");
  EXPECT_EQ(ValueOf("broadcast(iota([2, 1], 0), [2, 2, 2], [0, 2])"), "0 0 0 0 1 1 1 1");
  EXPECT_EQ(ValueOf("alias(materialize(x, [3, 1]), [2, 2], [1, 2], 1)"), "1 3 2 4");
  EXPECT_THAT(ValueOf("alias(x, [3], [2], 2)"), HasSubstr("reaches outside"));
}

TEST(ReferenceTest, GathersAndScatters) {
  EXPECT_EQ(ValueOf("gather(x, [sub(2, iota([2], 0))], [1])"), "2 5 1 4");
  EXPECT_EQ(ValueOf("gather(x, [i64(1), i64(2)], [0, 1])"), "5");
  EXPECT_EQ(ValueOf("scatter(x, x, [mul(iota([2], 0), 0)], [0], sum)"), "3 6 9 3 4 5");
  EXPECT_EQ(ValueOf("scatter(x, iota([2], 0), [i64(1)], [1])"), "0 0 2 3 1 5");
  EXPECT_THAT(ValueOf("gather(x, [i64(-1)], [1])"), HasSubstr("OUT_OF_RANGE: gather: index -1"));
}

TEST(ReferenceTest, Reduces) {
  EXPECT_EQ(ValueOf("reduce(sum, x, [0]), reduce(prod, x, [1]), reduce(max, x, [0, 1])"),
            "3 5 7 | 0 60 | 5");
  EXPECT_EQ(ValueOf("scan(sum, x, 1), scan(min, x, 0)"), "0 1 3 3 7 12 | 0 1 2 0 1 2");
  EXPECT_EQ(ValueOf("reduce(mean, cast(x, f32), [1]), reduce(m2, cast(x, f32), [0, 1])"),
            "1 4 | 17.5");
  EXPECT_EQ(ValueOf("reduce(argmax, min(x, 4), [0, 1])"), "4");
  EXPECT_EQ(ValueOf("reduce(argmin, sqrt(cast(sub(2, x), f32)), [0, 1])"), "3");
  EXPECT_EQ(ValueOf("reduce(sum, broadcast(bf16(1), [1024]), [0])"), "1024");
  EXPECT_EQ(ValueOf("reduce(sum, broadcast(i8(100), [3]), [0])"), "44");
  EXPECT_EQ(ValueOf("reduce(prod, iota([2, 0], 0), [1])"), "1 1");
}

TEST(ReferenceTest, DefinesEveryIntegerOp) {
  EXPECT_EQ(ValueOf("abs(mul(i8(10), 24)), abs(i8(-128)), div(i8(-128), -1), rem(i32(-7), 2)"),
            "16 | -128 | -128 | -1");
  EXPECT_EQ(ValueOf("div(i64(-9223372036854775808), -1)"), "-9223372036854775808");
  EXPECT_EQ(ValueOf("shl(i8(1), 8), shr(i8(-8), -1), shr(u8(255), 8), not(u8(1)), not(bool(true))"),
            "0 | -1 | 0 | 254 | 0");
  EXPECT_EQ(ValueOf("pow(i32(3), 4), pow(i32(2), -1), pow(i32(-1), -3)"), "81 | 0 | -1");
  EXPECT_THAT(ValueOf("div(x, x)"), HasSubstr("OUT_OF_RANGE: div: integer division by zero"));
}

TEST(ReferenceTest, RoundsAndSaturates) {
  EXPECT_EQ(ValueOf("add(bf16(256), 1), add(bf16(258), 1), cast(f32(65520), f16), round(f32(2.5))"),
            "256 | 260 | inf | 2");
  EXPECT_EQ(ValueOf("cast(f32(1e10), i32), cast(f32(nan), i64), cast(f32(1e10), i8)"),
            "2147483647 | 0 | -1");
  EXPECT_EQ(ValueOf("cast(f32(-1.5), u8), cast(f32(nan), bool)"), "255 | 1");
}

// The published answer for a zero key and counter.
TEST(ReferenceTest, PhiloxMatchesItsKnownAnswer) {
  const uint64_t words[] = {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};
  for (uint64_t i = 0; i < 4; ++i) {
    EXPECT_EQ(reference::Apply(Op::kPhilox, DType::kI64, DType::kI32, {0, i}), words[i]);
  }
}

// The two were written apart, so each checks the other, at every tie and on both sides of it.
TEST(ReferenceTest, NarrowFloatsAgreeWithLiterals) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (uint64_t bits = 0; bits < 0xFFFF; ++bits) {
      const double value = reference::ToDouble(dtype, bits);
      if (std::isnan(value)) continue;
      ASSERT_EQ(value, (Literal{dtype, bits}.AsDouble()));
      ASSERT_EQ(reference::FromDouble(dtype, value), bits);
      const auto tie = static_cast<float>((value + reference::ToDouble(dtype, bits + 1)) / 2);
      if (std::isnan(tie)) continue;
      for (const float x : {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 2 * tie)}) {
        ASSERT_EQ(reference::FromDouble(dtype, x), Literal::FromDouble(dtype, x).bits) << x;
      }
    }
  }
}

TEST(ReferenceTest, NodesSeeOldInputsAndViewsSeeNew) {
  EXPECT_EQ(Interpret("update x = alias(x, [2, 3], [3, 1])\noutput add(x, 0), x"),
            "0 1 2 3 4 5 | 0 3 1 4 2 5");
}

TEST(ReferenceTest, HandsCallsToTheHost) {
  struct Echo : Host {
    absl::Status Call(int, absl::string_view, absl::Span<const Tensor> operands,
                      absl::Span<const int64_t>, absl::Span<Tensor> results) override {
      results[1] = operands[0];
      return absl::OkStatus();
    }
  } host;
  const std::string body = "output result(call(\"echo\", [neg(x)]), 1, i64[2, 3])";
  EXPECT_EQ(Interpret(body, &host), "0 -1 -2 -3 -4 -5");
  EXPECT_THAT(Interpret(body), HasSubstr("there is no host"));
}

}  // namespace
}  // namespace crossfuse
