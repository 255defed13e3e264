#include "crossfuse/device_api/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

namespace crossfuse {
namespace {

TEST(Literal, EverySixteenBitFloatSurvivesDoubleAndText) {
  for (DType dtype : {DType::kF16, DType::kBF16}) {
    for (uint64_t bits = 0; bits < 65536; ++bits) {
      const Literal x{dtype, bits};
      if (std::isnan(x.AsDouble())) continue;
      ASSERT_EQ(Literal::FromDouble(dtype, x.AsDouble()).bits, bits);
      ASSERT_EQ(Literal::FromDouble(dtype, std::strtod(x.ToString().c_str(), nullptr)).bits, bits);
    }
  }
}

TEST(Literal, RoundsTiesToEven) {
  EXPECT_EQ(Literal::FromDouble(DType::kF16, 2049).AsDouble(), 2048);
  EXPECT_EQ(Literal::FromDouble(DType::kF16, 2051).AsDouble(), 2052);
  EXPECT_EQ(Literal::FromDouble(DType::kF16, 0x1p-25).AsDouble(), 0);
  EXPECT_EQ(Literal::FromDouble(DType::kF16, 65519).AsDouble(), 65504);
  EXPECT_EQ(Literal::FromDouble(DType::kF16, 65520).AsDouble(), INFINITY);
  EXPECT_EQ(Literal::FromDouble(DType::kBF16, 257).AsDouble(), 256);
  EXPECT_EQ(Literal::FromDouble(DType::kBF16, 259).AsDouble(), 260);
}

TEST(Literal, IntegersWrapAndFloatsSaturate) {
  EXPECT_EQ(Literal::FromInt(DType::kI8, 240).AsInt(), -16);
  EXPECT_EQ(Literal::FromDouble(DType::kU8, -1.5).AsInt(), 255);
  EXPECT_EQ(Literal::FromDouble(DType::kI32, 1e20).AsInt(), INT32_MAX);
  EXPECT_EQ(Literal::FromDouble(DType::kI64, NAN).AsInt(), 0);
  EXPECT_EQ(Literal::Lowest(DType::kI16).AsInt(), -32768);
  EXPECT_EQ(Literal::Highest(DType::kU8).AsInt(), 255);
  EXPECT_EQ(Literal::Highest(DType::kBool).AsInt(), 1);
}

}  // namespace
}  // namespace crossfuse
