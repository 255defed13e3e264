#include "simt/vector_ops.h"

#include "simt/packing.h"
#include "simt/scalar_ops.h"

namespace crossfuse::simt {

using absl::StrCat;

Lanes NarrowInPairs(Code& code, DType dtype, const Lanes& values) {
  Lanes lanes;
  for (int lane = 0; lane < values.size(); lane += 2) {
    const std::string pair = code.Let(
        "u32", Call(StrCat("xf_narrow_pair_", Name(dtype)), values[lane], values[lane + 1]));
    lanes.push_back(code.Let("u16", "(u16)", pair));
    lanes.push_back(code.Let("u16", "(u16)(", pair, " >> 16)"));
  }
  return lanes;
}

// A product with the rounded reciprocal, corrected once by its residual, is the correctly rounded
// quotient unless something overflows or underflows. A vector in which something might is divided
// in the ordinary way, which costs a reciprocal and a branch for each lane.
Lanes DivideAllBy(Code& code, const Dialect& dialect, const Numerics& numerics,
                  const Lanes& dividends, const std::string& divisor) {
  const std::string fma = dialect.MathFunction("fma", DType::kF32);
  const auto within = [&](const std::string& x, int exponent) {
    const std::string size = Call(dialect.MathFunction("fabs", DType::kF32), x);
    return StrCat("((", size, " >= 0x1p-", exponent, "f) & (", size, " <= 0x1p", exponent, "f))");
  };
  const std::string reciprocal = code.Let("f32", "1 / ", divisor);
  std::string safe = code.Let("bool", within(divisor, 30));
  Lanes quotients;
  for (const std::string& dividend : dividends) {
    std::string quotient = code.Let("f32", dividend, " * ", reciprocal);
    if (!numerics.fast) {
      const std::string residual = code.Let("f32", Call(fma, "-" + divisor, quotient, dividend));
      const std::string corrected = code.Let("f32", Call(fma, residual, reciprocal, quotient));
      // The correction loses the sign of a zero.
      quotient = Apply(dialect, Op::kCopysign, DType::kF32, DType::kF32, {corrected, quotient});
      safe = code.Let("bool", safe, " & (", within(dividend, 90), " | (", dividend, " == 0))");
    }
    quotients.push_back(code.Variable("f32", quotient));
  }
  code.OpenIf("!" + safe);
  for (int lane = 0; lane < dividends.size(); ++lane) {
    code.Line(quotients[lane], " = ", dividends[lane], " / ", divisor, ";");
  }
  code.Close();
  return quotients;
}

Lanes PhiloxInBlocks(Code& code, const std::string& seed, const Lanes& positions) {
  Lanes lanes;
  for (int lane = 0; lane < positions.size(); ++lane) {
    const std::string block =
        code.Let("u32x4", Call("xf_philox_block", seed, positions[lane / 4 * 4]));
    lanes.push_back(code.Let("i32", "(i32)", block, kWordNames[lane % 4]));
  }
  return lanes;
}

}  // namespace crossfuse::simt
