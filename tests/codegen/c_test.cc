// The C IR: what it prints, what it shares, and what it refuses.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/str_replace.h"
#include "c/printer.h"
#include "c/scalar_ops.h"

namespace crossfuse::c {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

class Ir : public testing::Test {
 protected:
  // The text, or else the error.
  std::string Print() {
    Printer printer(library_);
    printer.Add({.prefix = "void", .name = "f", .body = std::exchange(code_, Code()).Finish()});
    const absl::StatusOr<std::string> text = printer.Finish();
    return text.ok() ? *text : text.status().ToString();
  }
  std::string Print(const Value& value) {
    code_.Let(value, "v");
    return Print();
  }

  Library library_{"f"};
  Code code_;
  const Value i_ = Name(kU32, "i"), n_ = Name(kU32, "n"), a_ = Name(kF32, "a");
  const Value x_ = Name(ReadOnly(Global(kF32)), "x"), y_ = Name(Global(kF32), "y");
};

TEST_F(Ir, PrintsStatements) {
  const Value sum = code_.Variable(a_);
  code_.For(i_, n_, 4, [&](const Value& j) {
    code_.Assign(sum, sum + code_.LetIf(j + 1 < n_, Load(x_ + j), 0));
  });
  code_.Assign(Load(y_), sum, i_ == 0);
  EXPECT_EQ(Print(), R"(
void f() {
  f32 t0 = a;
  XF_NO_UNROLL for (u32 t1 = i; t1 < n; t1 += 4) {
    f32 t2 = (f32)0;
    if (t1 + 1 < n) t2 = x[t1];
    t0 = t0 + t2;
  }
  if (i == 0) *y = t0;
}
)");
}

TEST_F(Ir, KeepsTheOrderOfOperations) {
  EXPECT_THAT(Print(a_ - (a_ - a_) + a_ * (a_ / a_)), HasSubstr("= a - (a - a) + a * (a / a);"));
  EXPECT_THAT(Print((i_ + n_) * 2 << (i_ & 3)), HasSubstr("= ((i + n) * 2) << (i & 3);"));
  EXPECT_THAT(Print(((i_ & n_) == 0) | ((i_ < n_) == (n_ < 3))),
              HasSubstr("= ((i & n) == 0) | ((i < n) == (n < 3));"));
  EXPECT_THAT(Print(Lane(Load(Reinterpret(kU32x4, y_ + i_)), 2)),
              HasSubstr("= (*(XF_GLOBAL u32x4*)(y + i)).z;"));
  EXPECT_THAT(Print(Cast(kU64, ~Name(kU8, "b"))), HasSubstr("= (u64)(u8)~b;"));
}

TEST_F(Ir, PrintsConstantsExactly) {
  EXPECT_THAT(Print(INT32_MIN), HasSubstr("= (i32)0xffffffff80000000u;"));
  EXPECT_THAT(Print(Constant(kU32, -2)), HasSubstr("= (u32)0xfffffffeu;"));
  EXPECT_THAT(Print(Constant(Literal::FromInt(DType::kI8, -3))), HasSubstr("= (i8)-3;"));
  EXPECT_THAT(Print(Constant(Literal::FromDouble(DType::kF32, -0.0))), HasSubstr("= (-0x0p+0f);"));
}

TEST_F(Ir, FoldsIdentitiesOfIntegersOnly) {
  EXPECT_THAT(Print(Value(true) & ((0 + i_) * 1 < n_)), HasSubstr("= i < n;"));
  EXPECT_THAT(Print(0 + a_), HasSubstr("= 0 + a;"));  // It changes -0.
}

TEST_F(Ir, SharesPureValuesWhileTheyAreInScope) {
  const Value outer = code_.Let(i_ * n_);
  Value inner;
  code_.If(i_ < n_, [&] {
    EXPECT_TRUE(Same(code_.Let(i_ * n_), outer));
    inner = code_.Let(i_ + n_);
  });
  EXPECT_FALSE(Same(code_.Let(i_ + n_), inner));
  for (const Value& changes :
       {Load(y_) * a_, code_.Variable(i_) + 1, Call({Intrinsic::kShuffle}, {i_, n_})}) {
    EXPECT_FALSE(Same(code_.Let(changes), code_.Let(changes)));
  }
}

TEST_F(Ir, RefusesWhatIsIllTyped) {
  EXPECT_THAT(Print(i_ + (a_ * i_)), HasSubstr("ill-typed: a * i"));
  for (const Value& bad :
       {i_ < Name(kI32, "s"), a_ % 2, Select(i_, a_, a_), Load(i_), y_ + a_, Cast(Shared(kF32), y_),
        Call({Op::kExp, DType::kF32}, {i_}), Call({Op::kExp, DType::kF32}, {a_, a_})}) {
    EXPECT_THAT(Print(bad), HasSubstr("ill-typed"));
  }
  for (const auto& [target, value] : {std::pair(Load(x_), a_), {Load(y_), i_}, {a_, a_}}) {
    code_.Assign(target, value);
    EXPECT_THAT(Print(), HasSubstr("ill-typed"));
  }
}

TEST_F(Ir, DefinesWhatItCallsAndNothingElse) {
  const Value widen = Apply(Op::kCast, DType::kBF16, DType::kF32, {Name(kU16, "h")});
  EXPECT_THAT(Print(widen), HasSubstr("the dialect has no xf_from_bits_f32"));
  library_.Define({{Intrinsic::kFromBits, DType::kF32}, "return as_float(x);"});
  library_.Define({{Op::kSqrt, DType::kF32}, "return root(a);"});
  EXPECT_THAT(Print(Call({Op::kExp, DType::kF32}, {widen})),
              AllOf(testing::StartsWith("XF_FUNCTION f32 xf_from_bits_f32(u32 x) { return as_float"
                                        "(x); }\nXF_FUNCTION f32 xf_widen_bf16(u16 x)"),
                    HasSubstr("= expf(xf_widen_bf16(h));"), Not(HasSubstr("sqrt"))));
  EXPECT_THAT(Print(Call({Op::kSqrt, DType::kF32}, {a_})), HasSubstr("= xf_sqrt_f32(a);"));
}

TEST(Portable, FunctionsListWhatTheyCall) {
  for (const Definition& definition : PortableDefinitions()) {
    std::string rest = definition.body;
    for (const Function& used : definition.uses) {
      EXPECT_GT(absl::StrReplaceAll({{used.name() + "(", ""}}, &rest), 0);
    }
    EXPECT_THAT(rest, Not(HasSubstr("xf_"))) << definition.function.name();
  }
}

}  // namespace
}  // namespace crossfuse::c
