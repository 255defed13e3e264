#include "simt/product/pairs.h"

#include <bit>
#include <cmath>

namespace crossfuse::simt {
namespace {

constexpr int kMaxWideOps = 3;

bool IsArithmetic(Op op) { return op == Op::kAdd || op == Op::kSub || op == Op::kMul; }

bool Holds(DType dtype, double x) { return Literal::FromDouble(dtype, x).AsDouble() == x; }

Value Twice(int half) { return c::Constant(c::kU32, half * 0x10001ull); }

}  // namespace

PairEmitter::PairEmitter(BodyEmitter& body, const Position& position, DType dtype, Finder find)
    : body_(body), position_(position), dtype_(dtype), find_(find) {}

Lanes PairEmitter::Scalars(Element low, Element high) {
  return {At(body_.Get(low.instr, position_), low.lane),
          At(body_.Get(high.instr, position_), high.lane)};
}

std::optional<int64_t> PairEmitter::InLane(const Expr& e, int lane) const {
  const Place& place = position_.vector();
  const Expr own = Substitute(e, [&](const Expr& variable) {
    if (variable.var() != Var{VarKind::kAxis, place.vector_axis}) return variable;
    return Expr::Axis(place.vector_axis, FloorDiv(variable.limit(), place.lanes) + 1) *
               place.lanes +
           lane;
  });
  return own.is_constant() ? std::optional(own.constant()) : std::nullopt;
}

PairEmitter::Element PairEmitter::Chosen(Element e) const {
  if (!Is(e, Op::kSelect)) return e;
  const Instr& test = body_.section.body[Of(e).operands[0]];
  if (test.kind != Instr::Kind::kTest || test.guard.size() != 1) return e;
  const std::optional<int64_t> condition = InLane(test.guard[0], e.lane);
  return condition ? Input(e, *condition >= 0 ? 1 : 2) : e;
}

Value PairEmitter::Pair(Element low, Element high) {
  Part& code = body_.code;
  low = Chosen(low);
  high = Chosen(high);
  if (!IsCastFrom(low, DType::kF32) || !IsCastFrom(high, DType::kF32)) {
    return code.Let(Pack(dtype_, Scalars(low, high), 0, 2));
  }
  const bool has_pairs = code.resources.library.Has({Intrinsic::kFmaPair, dtype_});
  if (const auto pair = has_pairs ? Rounded(Input(low), Input(high)) : std::nullopt) return *pair;
  const Lanes wide =
      has_pairs ? Wide(Input(low), Input(high), kMaxWideOps) : Scalars(Input(low), Input(high));
  return code.Let(c::Call({Intrinsic::kNarrowPair, dtype_}, wide));
}

// Two f32s. Where a scale has that type, the weight that it scales can still come as a pair.
Lanes PairEmitter::Wide(Element low, Element high, int ops) {
  Lanes result;
  const Op op = Of(low).op;
  if (const std::optional<Value> pair = Exact(low, high)) {
    for (int half : {0, 1}) {
      result.push_back(c::Apply(Op::kCast, dtype_, DType::kF32, {Unpack(dtype_, 2, *pair, half)}));
    }
  } else if (ops > 0 && Is(low, op) && Is(high, op) && (IsArithmetic(op) || op == Op::kFma)) {
    Lanes operands[2];
    for (int i = 0; i < Of(low).operands.size(); ++i) {
      const Lanes both = Wide(Input(low, i), Input(high, i), ops - 1);
      for (int half : {0, 1}) operands[half].push_back(both[half]);
    }
    for (const Lanes& own : operands) result.push_back(c::Apply(op, DType::kF32, DType::kF32, own));
  } else {
    return Scalars(low, high);
  }
  for (Value& x : result) x = body_.code.Let(x);
  return result;
}

// Two f32s, narrowed.
std::optional<Value> PairEmitter::Rounded(Element low, Element high) {
  if (const std::optional<Value> pair = Exact(low, high)) return pair;
  const Op op = Of(low).op;
  if (!Is(low, op) || !Is(high, op) || !IsArithmetic(op)) {
    return std::nullopt;
  }
  const std::optional<Value> a = Exact(Input(low), Input(high));
  const std::optional<Value> b = a ? Exact(Input(low, 1), Input(high, 1)) : std::nullopt;
  if (!a || !b) return std::nullopt;
  if (op == Op::kMul) return Fma(*a, *b, Constants(-0.0, -0.0));
  return Fma(*b, op == Op::kAdd ? Constants(1, 1) : Constants(-1, -1), *a);
}

// Two f32s that narrowing is known not to change.
std::optional<Value> PairEmitter::Exact(Element low, Element high) {
  if (IsCastFrom(low, dtype_) && IsCastFrom(high, dtype_)) return Pair(Input(low), Input(high));
  if (Of(low).kind == Instr::Kind::kConstant && Of(high).kind == Instr::Kind::kConstant) {
    const double a = Of(low).literal.AsDouble(), b = Of(high).literal.AsDouble();
    if (Holds(dtype_, a) && Holds(dtype_, b)) return Constants(a, b);
  }
  const std::optional<Field> a = FieldOf(low), b = FieldOf(high);
  return a && b ? FromFields(*a, *b) : std::nullopt;
}

std::optional<Value> PairEmitter::FromFields(const Field& low, const Field& high) {
  // From this power of two up to the next, the floats are the integers.
  const int digits = dtype_ == DType::kF16 ? 10 : 7, base = 1 << digits;
  for (const Field* field : {&low, &high}) {
    if (field->bits > 8 || field->bits != low.bits || field->is_signed != low.is_signed ||
        field->min() < -2 * base || field->max() > 2 * base ||
        (field->bits <= digits && !Holds(dtype_, static_cast<double>(field->min() - base)))) {
      return std::nullopt;
    }
  }
  Part& code = body_.code;
  const auto aligned = [&](const Field& field) { return code.Let(field.word >> field.bit % 8); };
  const int selector = low.bit / 8 | (4 + high.bit / 8) << 8;
  const Value bytes =
      code.Let(c::Call({Intrinsic::kPermuteBytes}, {aligned(low), aligned(high), selector}));
  const int magic = static_cast<int>(Literal::FromDouble(dtype_, base).bits);
  const int sign = 1 << (low.bits - 1);
  const auto plus = [&](const Value& pair, int64_t offset) {
    return Fma(pair, Constants(1, 1),
               Constants(static_cast<double>(low.min() + offset),
                         static_cast<double>(high.min() + offset)));
  };
  if (low.bits <= digits) {
    return plus((bytes & Twice(2 * sign - 1)) ^ Twice(magic | (low.is_signed ? sign : 0)), -base);
  }
  // A bf16 has room for seven bits. The eighth falls on its exponent, where it doubles the base.
  const Value top = (bytes & Twice(sign)) ^ Twice(magic | (low.is_signed ? 0 : sign));
  const Value centred = Fma(top, Constants(-1, -1), (bytes & Twice(sign - 1)) | Twice(magic));
  return low.min() == -sign && high.min() == -sign ? centred : plus(centred, sign);
}

std::optional<int64_t> PairEmitter::SmallInteger(Element e) const {
  if (Of(e).kind == Instr::Kind::kIndex || (Is(e, Op::kCast) && IsInteger(Of(e).dtype))) {
    const std::optional<int64_t> n =
        Is(e, Op::kCast) ? SmallInteger(Input(e)) : InLane(Of(e).index, e.lane);
    return n >= 0 && n <= INT8_MAX ? n : std::nullopt;
  }
  if (Of(e).kind != Instr::Kind::kConstant) return std::nullopt;
  const double x = Of(e).literal.AsDouble();
  if (!(std::abs(x) < 1 << 16) || x != std::trunc(x)) return std::nullopt;
  return static_cast<int64_t>(x);
}

// `e` shifted right. It may be a shift to the left, which is how a field's sign is extended.
std::optional<PairEmitter::Field> PairEmitter::Shifted(Element e, int distance) const {
  const std::optional<int64_t> left = Is(e, Op::kShl) ? SmallInteger(Input(e, 1)) : std::nullopt;
  std::optional<Field> field = FieldOf(left ? Input(e) : e);
  if (!field || field->addend != 0) return std::nullopt;
  if (left) {
    const int kept = BitWidth(Of(e).dtype) - static_cast<int>(*left);
    if (*left < 0 || kept > field->bits) return std::nullopt;
    field->bits = kept;
    field->is_signed = IsSignedInteger(Of(e).dtype);
    distance -= static_cast<int>(*left);
  }
  if (distance < 0 || distance >= field->bits) return std::nullopt;
  field->bit += distance;
  field->bits -= distance;
  return field;
}

std::optional<PairEmitter::Field> PairEmitter::FieldOf(Element e) const {
  const DType dtype = Of(e).dtype;
  if (!IsInteger(dtype) && dtype != DType::kF32) return std::nullopt;
  if (Of(e).kind == Instr::Kind::kLoad) {
    const std::optional<Loaded> loaded =
        IsInteger(dtype) && ByteSize(dtype) <= 4 ? find_(e) : std::nullopt;
    if (!loaded) return std::nullopt;
    return Field{*loaded, BitWidth(dtype), IsSignedInteger(dtype)};
  }
  if (Of(e).kind != Instr::Kind::kOp) return std::nullopt;
  const std::optional<int64_t> n =
      Of(e).operands.size() == 2 ? SmallInteger(Input(e, 1)) : std::nullopt;
  if (Is(e, Op::kShr) && n) return Shifted(Input(e), static_cast<int>(*n));

  std::optional<Field> field = FieldOf(Input(e));
  if (!field) return std::nullopt;
  const bool converts = (Is(e, Op::kCast) && IsInteger(Of(Input(e)).dtype)) ||
                        (Is(e, Op::kBitcast) && IsInteger(Of(Input(e)).dtype) && IsInteger(dtype));
  if (converts && IsInteger(dtype) && field->addend == 0 && field->bits >= BitWidth(dtype)) {
    field->bits = BitWidth(dtype);
    field->is_signed = IsSignedInteger(dtype);
  } else if (Is(e, Op::kAnd) && n && *n > 0 && std::has_single_bit<uint64_t>(*n + 1) &&
             field->addend == 0 && std::bit_width<uint64_t>(*n) <= field->bits) {
    field->bits = static_cast<int>(std::bit_width<uint64_t>(*n));
    field->is_signed = false;
  } else if ((Is(e, Op::kAdd) || Is(e, Op::kSub)) && n) {
    field->addend += Is(e, Op::kAdd) ? *n : -*n;
  } else if (!converts) {
    return std::nullopt;
  }
  // Nothing may have wrapped or been rounded.
  const int64_t low = IsFloat(dtype) ? -(1 << 24) : Literal::Lowest(dtype).AsInt();
  const int64_t high = IsFloat(dtype) ? 1 << 24 : Literal::Highest(dtype).AsInt();
  return field->min() >= low && field->max() <= high ? field : std::nullopt;
}

Value PairEmitter::Constants(double low, double high) const {
  return c::Constant(c::kU32, Literal::FromDouble(dtype_, low).bits |
                                  Literal::FromDouble(dtype_, high).bits << 16);
}

Value PairEmitter::Fma(const Value& a, const Value& b, const Value& c) {
  return body_.code.Let(c::Call({Intrinsic::kFmaPair, dtype_}, {a, b, c}));
}

}  // namespace crossfuse::simt
