#include "c/scalar_ops.h"

#include <cmath>

namespace crossfuse::c {
namespace {

using enum Intrinsic;

bool IsHalf(DType dtype) { return ComputeType(dtype) != dtype; }

Value Convert(DType from, DType to, const Value& x) {
  if (from == to) return x;
  if (IsHalf(from)) {
    return Convert(DType::kF32, to, Call({from == DType::kF16 ? kWidenF16 : kWidenBF16}, {x}));
  }
  if (IsHalf(to)) {
    return Call({to == DType::kF16 ? kNarrowF16 : kNarrowBF16}, {Convert(from, DType::kF32, x)});
  }
  if (to == DType::kBool) return x != 0;
  if (!IsFloat(from) || IsFloat(to)) return Cast(TypeOf(to), x);
  const bool through_i64 = to == DType::kI64 || to == DType::kU8;
  return Cast(TypeOf(to), Call({through_i64 ? kToI64 : kToI32, from}, {x}));
}

// Sign ops work on the bits, since an arithmetic instruction may change a NaN.
Value SignOp(Op op, DType dtype, const Value& a, const Value& b) {
  const Value sign = Constant(BitsTypeOf(dtype), 1) << (BitWidth(dtype) - 1);
  if (op == Op::kNeg) return FromBits(dtype, ToBits(dtype, a) ^ sign);
  const Value magnitude = ToBits(dtype, a) & ~sign;
  return FromBits(dtype, op == Op::kAbs ? magnitude : magnitude | (ToBits(dtype, b) & sign));
}

}  // namespace

Value Constant(const Literal& literal) {
  const DType dtype = literal.dtype;
  if (!TypeOf(dtype).is_float() || std::isfinite(literal.AsDouble())) {
    return Constant(TypeOf(dtype), literal.bits);
  }
  return FromBits(dtype, Constant(BitsTypeOf(dtype), literal.bits));
}

Value ToBits(DType dtype, const Value& element) {
  if (TypeOf(dtype).is_float()) return Call({kToBits, dtype}, {element});
  return Cast(BitsTypeOf(dtype), Cast(Unsigned(BitWidth(dtype)), element));
}

Value FromBits(DType dtype, const Value& bits) {
  if (TypeOf(dtype).is_float()) return Call({kFromBits, dtype}, {Cast(BitsTypeOf(dtype), bits)});
  return dtype == DType::kBool ? Cast(kU8, bits) != 0 : Cast(TypeOf(dtype), bits);
}

Value Apply(Op op, DType dtype, DType result, absl::Span<const Value> operands) {
  const Value &a = operands.front(), &b = operands.back();
  const bool is_float = IsFloat(dtype);
  // Integers compute in an unsigned type, where overflow is defined.
  const auto wrap = [&](const Value& x) { return is_float ? x : Cast(BitsTypeOf(dtype), x); };
  const auto unwrap = [&](const Value& x) { return Cast(TypeOf(dtype), x); };
  switch (op) {
    case Op::kCast: return Convert(dtype, result, a);
    case Op::kBitcast: return FromBits(result, ToBits(dtype, a));
    case Op::kSelect: return Select(a, operands[1], b);
    case Op::kAdd: return unwrap(wrap(a) + wrap(b));
    case Op::kSub: return unwrap(wrap(a) - wrap(b));
    case Op::kMul: return unwrap(wrap(a) * wrap(b));
    case Op::kDiv: return is_float ? a / b : Call({op, dtype}, operands);
    case Op::kNeg: return is_float ? SignOp(op, dtype, a, b) : unwrap(0 - wrap(a));
    case Op::kAbs:
      if (is_float) return SignOp(op, dtype, a, b);
      return IsSignedInteger(dtype) ? Select(a < 0, unwrap(0 - wrap(a)), a) : a;
    case Op::kCopysign: return SignOp(op, dtype, a, b);
    case Op::kEq: return a == b;
    case Op::kNe: return a != b;
    case Op::kLt: return a < b;
    case Op::kLe: return a <= b;
    case Op::kAnd: return a & b;
    case Op::kOr: return a | b;
    case Op::kXor: return a ^ b;
    case Op::kNot: return ~a;
    default: return Call({op, dtype}, operands);
  }
}

Value Combine(Combiner combiner, DType dtype, const Value& a, const Value& b) {
  const DType wide = ComputeType(dtype);
  Op op = *Info(combiner).op;
  if (dtype == DType::kBool && op == Op::kAdd) op = Op::kOr;
  if (dtype == DType::kBool && op == Op::kMul) op = Op::kAnd;
  return Convert(wide, dtype,
                 Apply(op, wide, wide, {Convert(dtype, wide, a), Convert(dtype, wide, b)}));
}

}  // namespace crossfuse::c
