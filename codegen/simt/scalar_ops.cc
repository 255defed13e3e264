#include "simt/scalar_ops.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "simt/code.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;

bool IsHalf(DType dtype) { return ComputeType(dtype) != dtype; }

std::string As(absl::string_view type, const std::string& value) {
  return StrCat("(", type, ")(", value, ")");
}

std::string Helper(absl::string_view name, DType dtype) {
  return StrCat("xf_", name, "_", Name(dtype));
}

std::string Cast(DType from, DType to, const std::string& x) {
  if (from == to) return x;
  if (IsHalf(from)) return Cast(DType::kF32, to, Call(Helper("widen", from), x));
  if (IsHalf(to)) return Call(Helper("narrow", to), Cast(from, DType::kF32, x));
  if (to == DType::kBool) return StrCat("(", x, " != 0)");
  if (IsFloat(from) && IsInteger(to)) {
    const bool through_i64 = to == DType::kI64 || to == DType::kU8;
    return As(TypeName(to), Call(Helper(through_i64 ? "to_i64" : "to_i32", from), x));
  }
  return As(TypeName(to), x);
}

// Integers compute in an unsigned type, where overflow is defined.
std::string Arithmetic(DType dtype, const std::string& a, absl::string_view symbol,
                       const std::string& b) {
  if (IsFloat(dtype)) return StrCat("(", a, " ", symbol, " ", b, ")");
  const absl::string_view bits = BitsTypeName(dtype);
  return As(TypeName(dtype), StrCat(As(bits, a), " ", symbol, " ", As(bits, b)));
}

// Sign ops work on the bits, since an arithmetic instruction may change a NaN.
std::string SignOp(Op op, DType dtype, const std::string& a, const std::string& b) {
  const std::string sign = StrCat("((", BitsTypeName(dtype), ")1 << ", BitWidth(dtype) - 1, ")");
  if (op == Op::kNeg) return FromBits(dtype, StrCat(ToBits(dtype, a), " ^ ", sign));
  const std::string magnitude = StrCat("(", ToBits(dtype, a), " & ~", sign, ")");
  if (op == Op::kAbs) return FromBits(dtype, magnitude);
  return FromBits(dtype, StrCat(magnitude, " | (", ToBits(dtype, b), " & ", sign, ")"));
}

}  // namespace

absl::string_view TypeName(DType dtype) { return IsHalf(dtype) ? "u16" : Name(dtype); }

absl::string_view MemoryTypeName(DType dtype) {
  return dtype == DType::kBool ? "u8" : TypeName(dtype);
}

absl::string_view BitsTypeName(DType dtype) { return ByteSize(dtype) == 8 ? "u64" : "u32"; }

std::string Constant(const Literal& literal) {
  const DType dtype = literal.dtype;
  if (dtype == DType::kBool) return literal.bits != 0 ? "true" : "false";
  if (IsFloat(dtype) && !IsHalf(dtype) && std::isfinite(literal.AsDouble())) {
    return absl::StrFormat("(%a%s)", literal.AsDouble(), dtype == DType::kF32 ? "f" : "");
  }
  return FromBits(dtype, absl::StrFormat("0x%xu", literal.bits));
}

std::string ToBits(DType dtype, const std::string& value) {
  if (IsFloat(dtype) && !IsHalf(dtype)) return Call(Helper("bits", dtype), value);
  return StrCat("(", BitsTypeName(dtype), ")", As(StrCat("u", BitWidth(dtype)), value));
}

std::string FromBits(DType dtype, const std::string& bits) {
  if (IsFloat(dtype) && !IsHalf(dtype)) return Call(Helper("from_bits", dtype), bits);
  if (dtype == DType::kBool) return StrCat("(", As("u8", bits), " != 0)");
  return As(TypeName(dtype), bits);
}

std::string Apply(const Dialect& dialect, Op op, DType dtype, DType result,
                  const std::vector<std::string>& operands) {
  const std::string& a = operands.front();
  const std::string& b = operands.back();
  const bool is_float = IsFloat(dtype);
  const auto infix = [&](absl::string_view symbol) {
    return As(TypeName(result), StrCat(a, " ", symbol, " ", b));
  };
  const auto math = [&](absl::string_view name) {
    return Call(dialect.MathFunction(name, dtype), absl::StrJoin(operands, ", "));
  };
  const auto helper = [&] { return Call(Helper(Info(op).name, dtype), a, b); };
  switch (op) {
    case Op::kCast: return Cast(dtype, result, a);
    case Op::kBitcast: return FromBits(result, ToBits(dtype, a));
    case Op::kSelect: return Choose(a, operands[1], b);
    case Op::kAdd: return Arithmetic(dtype, a, "+", b);
    case Op::kSub: return Arithmetic(dtype, a, "-", b);
    case Op::kMul: return Arithmetic(dtype, a, "*", b);
    case Op::kDiv: return is_float ? Arithmetic(dtype, a, "/", b) : helper();
    case Op::kRem: return is_float ? math("fmod") : helper();
    case Op::kPow: return is_float ? math("pow") : helper();
    case Op::kMin:
    case Op::kMax:
    case Op::kShl:
    case Op::kShr: return helper();
    case Op::kNeg: return is_float ? SignOp(op, dtype, a, b) : Arithmetic(dtype, "0", "-", a);
    case Op::kAbs:
      if (is_float) return SignOp(op, dtype, a, b);
      return IsSignedInteger(dtype) ? Choose(a + " < 0", Arithmetic(dtype, "0", "-", a), a) : a;
    case Op::kCopysign: return SignOp(op, dtype, a, b);
    case Op::kEq: return infix("==");
    case Op::kNe: return infix("!=");
    case Op::kLt: return infix("<");
    case Op::kLe: return infix("<=");
    case Op::kAnd: return infix("&");
    case Op::kOr: return infix("|");
    case Op::kXor: return infix("^");
    case Op::kNot: return As(TypeName(dtype), StrCat(dtype == DType::kBool ? "!" : "~", a));
    case Op::kRound: return math("rint");
    case Op::kPhilox: return Call("xf_philox", a, b);
    default:  // The rest have the names that C gives them.
      return math(Info(op).name);
  }
}

std::string Combine(const Dialect& dialect, Combiner combiner, DType dtype, const std::string& a,
                    const std::string& b) {
  if (IsHalf(dtype)) {
    return Cast(DType::kF32, dtype,
                Combine(dialect, combiner, DType::kF32, Cast(dtype, DType::kF32, a),
                        Cast(dtype, DType::kF32, b)));
  }
  Op op = combiner == Combiner::kMin ? Op::kMin : Op::kMax;
  if (combiner == Combiner::kSum) op = dtype == DType::kBool ? Op::kOr : Op::kAdd;
  if (combiner == Combiner::kProd) op = dtype == DType::kBool ? Op::kAnd : Op::kMul;
  return Apply(dialect, op, dtype, dtype, {a, b});
}

}  // namespace crossfuse::simt
