#include "c/ir.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace crossfuse::c {
namespace {

using Kind = Value::Kind;

bool IsInteger(const Value& x, int64_t n) {
  return x->kind == Kind::kConstant && !x.type().is_float() && x->bits == n;
}

// The type in which two operands meet, or void if there is none.
Type Common(const Value& a, const Value& b) {
  if (Converts(b, a.type())) return a.type();
  return Converts(a, b.type()) ? b.type() : kVoid;
}

// C computes on narrow integers as int, so the result is cast back.
Value Narrowed(Value::Node&& node) {
  const Type type = node.type;
  if (!type.is_integer() || type.bits >= 32) return Value(std::move(node));
  node.type = kI32;
  return Cast(type, Value(std::move(node)));
}

}  // namespace

Type TypeOf(DType dtype) {
  if (dtype == DType::kBool) return kBool;
  if (dtype == DType::kF32 || dtype == DType::kF64) return dtype == DType::kF32 ? kF32 : kF64;
  return IsSignedInteger(dtype) ? Signed(BitWidth(dtype)) : Unsigned(BitWidth(dtype));
}

Value::Value(Node&& node) {
  const auto mix = [&](size_t part) {
    node.hash = std::rotl(node.hash ^ part, 23) * 0x9e3779b97f4a7c15;
  };
  mix(node.bits << 16 ^ static_cast<int>(node.kind) << 8 ^ node.type.bits);
  for (char letter : node.name) mix(letter);
  for (const Value& operand : node.operands) {
    mix(operand->hash);
    node.pure &= operand->pure;
  }
  node_ = std::make_shared<const Node>(std::move(node));
}

Value Value::FromInteger(int64_t n, bool is_bool) {
  // Emitters use these all the time, so they are made once.
  static const auto* const small = [] {
    auto* const values = new std::vector<Value>{Constant(kBool, 0), Constant(kBool, 1)};
    for (int i = 0; i <= 32; ++i) values->push_back(Constant(kI32, i));
    return values;
  }();
  if (n >= 0 && n <= 32) return (*small)[is_bool ? n : n + 2];
  return Constant(std::in_range<int32_t>(n) ? kI32 : kI64, n);
}

bool Value::is_true() const { return type() == kBool && IsInteger(*this, 1); }

Value Value::Binary(Kind kind, const Value& a, const Value& b) {
  const auto is = [&](auto... kinds) { return ((kind == kinds) || ...); };
  const bool offsets = a.type().is_pointer() && is(Kind::kAdd, Kind::kSub);
  const bool shifts = is(Kind::kShl, Kind::kShr);
  const bool compares = is(Kind::kEq, Kind::kNe, Kind::kLt, Kind::kLe, Kind::kGt, Kind::kGe);
  const Type type = offsets || shifts ? a.type() : Common(a, b);
  bool well_typed = type.is_integer();
  if (offsets || shifts) {
    well_typed = (offsets || well_typed) && b.type().is_integer();
  } else if (type == kBool) {
    well_typed = compares || is(Kind::kAnd, Kind::kOr, Kind::kXor);
  } else if (type.is_float()) {
    well_typed = compares || is(Kind::kAdd, Kind::kSub, Kind::kMul, Kind::kDiv);
  }

  // Identities are folded, so that emitters need no special case for a step of 1 or no condition.
  // But x + 0 stays, so that the first step of an unrolled loop has the same form as the others.
  // NVRTC chooses other induction variables if it does not, which can take more registers.
  if (well_typed && !type.is_float()) {
    if (kind == Kind::kAnd && type == kBool && (a.is_true() || Same(a, b))) return Cast(type, b);
    if (kind == Kind::kAdd && IsInteger(a, 0)) return Cast(type, b);
    if (((kind == Kind::kSub || offsets || shifts) && IsInteger(b, 0)) ||
        (is(Kind::kMul, Kind::kDiv) && IsInteger(b, 1)) || (kind == Kind::kAnd && b.is_true())) {
      return Cast(type, a);
    }
  }
  return Narrowed({kind, compares ? kBool : type, well_typed, {a, b}});
}

Value Value::operator-() const { return Value({Kind::kNeg, type(), type().is_float(), {*this}}); }

Value Value::operator~() const {
  return Narrowed({Kind::kNot, type(), type().is_integer() || type() == kBool, {*this}});
}

bool Same(const Value& a, const Value& b) {
  return a.operator->() == b.operator->() ||
         (a->hash == b->hash && a->kind == b->kind && a->type == b->type && a->bits == b->bits &&
          a->name == b->name && a->template_argument == b->template_argument &&
          std::ranges::equal(a->operands, b->operands, Same));
}

bool Converts(const Value& value, Type type) {
  const Type from = value.type();
  if (from == type || (from.is_pointer() && ReadOnly(from) == type)) return true;
  if (value->kind == Kind::kConstant && from == kI32) return type.is_integer() || type.is_float();
  if (from == kBool) return type == kU8;
  return from.is_integer() && type.is_integer() && from.bits < type.bits;
}

Value Constant(Type type, uint64_t bits) {
  const int unused = 64 - type.bits;
  bits <<= unused;
  bits = type.kind == Type::Kind::kSigned ? static_cast<int64_t>(bits) >> unused : bits >> unused;
  return Value({Kind::kConstant, type, type.is_scalar(), {}, bits});
}

Value Name(Type type, std::string name, bool is_variable) {
  return Value({.kind = Kind::kName, .type = type, .name = std::move(name), .pure = !is_variable});
}

Value Cast(Type type, const Value& x) {
  if (x.type() == type) return x;
  if (x->kind == Kind::kConstant && !x.type().is_float() && type.is_integer()) {
    return Constant(type, x->bits);
  }
  const bool well_typed = type.is_pointer()       ? type.space == x.type().space
                          : x.type().is_pointer() ? type == kU64
                                                  : type.is_scalar() && x.type().is_scalar();
  return Value({Kind::kCast, type, well_typed, {x}});
}

Value Reinterpret(Type pointee, const Value& pointer) {
  pointee.space = pointer.type().space;
  pointee.read_only = pointer.type().read_only;
  return Cast(pointee, pointer);
}

Value Select(const Value& condition, const Value& yes, const Value& no) {
  const Type type = Common(yes, no);
  if (condition.is_true() && type != kVoid) return Cast(type, yes);
  const bool well_typed = condition.type() == kBool && type != kVoid;
  return Value({Kind::kSelect, type, well_typed, {condition, yes, no}});
}

Value Lane(const Value& vector, int lane) {
  const Type type = vector.type();
  const bool well_typed = !type.is_pointer() && !type.is_scalar() && lane < type.lanes;
  return Value({Kind::kLane, {type.kind, type.bits}, well_typed, {vector}, uint64_t{1} * lane});
}

Value Load(const Value& pointer) {
  const Type type = pointer.type();
  return Value({Kind::kLoad, type.pointee(), type.is_pointer(), {pointer}, 0, "", /*pure=*/false});
}

Value Call(const Function& function, absl::Span<const Value> arguments) {
  const Signature signature = SignatureOf(function);
  Value::Node call = {Kind::kCall, signature.result, true, {arguments.begin(), arguments.end()}};
  call.well_typed = std::ranges::equal(arguments, signature.parameters, Converts, {},
                                       &Signature::Parameter::type);
  call.name = function.name();
  call.pure = signature.pure;
  if (const Op* op = std::get_if<Op>(&function.id)) call.bits = static_cast<int>(*op);
  return Value(std::move(call));
}

Value CallText(Type result, std::string name, absl::Span<const Value> arguments,
               Type template_argument) {
  Value::Node call = {Kind::kCall, result, true, {arguments.begin(), arguments.end()}};
  call.name = std::move(name);
  call.pure = false;
  call.template_argument = template_argument;
  return Value(std::move(call));
}

std::string Function::name() const {
#define XF_NAME(intrinsic, name, ...) name,
  static constexpr absl::string_view kNames[] = {XF_INTRINSICS(XF_NAME)};
#undef XF_NAME
  const Op* op = std::get_if<Op>(&id);
  return absl::StrCat("xf_",
                      op ? Info(*op).name : kNames[static_cast<int>(std::get<Intrinsic>(id))],
                      dtype ? "_" : "", dtype ? crossfuse::Name(*dtype) : "");
}

Signature SignatureOf(const Function& function) {
  const DType dtype = function.dtype.value_or(DType::kI32);
  const Type T = TypeOf(dtype), U = BitsTypeOf(dtype);
  if (const Op* op = std::get_if<Op>(&function.id)) {
    Signature signature = {true, *op == Op::kPhilox ? kI32 : T, {{T, "a"}, {T, "b"}, {T, "c"}}};
    signature.parameters.resize(Info(*op).arity);
    return signature;
  }
  switch (std::get<Intrinsic>(function.id)) {
#define XF_CASE(intrinsic, name, origin, pure, types, result, ...) \
  case Intrinsic::intrinsic: return {pure, result, {__VA_ARGS__}};
    XF_INTRINSICS(XF_CASE)  // NOLINT(bugprone-branch-clone)
#undef XF_CASE
  }
  return {};
}

}  // namespace crossfuse::c
