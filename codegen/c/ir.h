// A small typed IR for the subset of C that CUDA, HIP, OpenCL C and Ascend C share.
//
// A Value is an immutable expression tree, built with C++'s own operators. Statements (code.h) give
// values names and put them in order, and printer.h is the only place that makes text of either:
//
//   const Value i = code.Let(block * 256 + thread);       u32 const t0 = block * 256 + thread;
//   code.Assign(Load(y + i), Load(x + i) * 2, i < n);     if (t0 < n) y[t0] = x[t0] * 2;
//
// Operands must have one type, with two exceptions: an i32 constant takes the type of the other
// operand, and a narrower integer widens to a wider one. Anything else needs a Cast. A value that
// breaks these rules can be built, and the printer refuses it.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "crossfuse/codegen/c/intrinsics.h"

namespace crossfuse::c {

struct Type {
  enum class Kind : uint8_t { kVoid, kBool, kSigned, kUnsigned, kFloat, kText };
  enum class Space : uint8_t { kNone, kGlobal, kShared };

  Kind kind = Kind::kVoid;
  uint8_t bits = 0;
  uint8_t lanes = 1;  // More for a short vector, such as one access or a matrix unit's fragment.
  // With a space, it is a pointer to the above.
  Space space = Space::kNone;
  bool read_only = false;

  constexpr bool is_pointer() const { return space != Space::kNone; }
  constexpr bool is_scalar() const { return !is_pointer() && lanes == 1; }
  constexpr bool is_float() const { return is_scalar() && kind == Kind::kFloat; }
  constexpr bool is_integer() const {
    return is_scalar() && (kind == Kind::kSigned || kind == Kind::kUnsigned);
  }
  constexpr Type pointee() const { return {kind, bits, lanes}; }
  constexpr int bytes() const { return bits / 8 * lanes; }  // Of the pointee, for a pointer.
  friend bool operator==(const Type&, const Type&) = default;
};

constexpr Type Signed(int bits) { return {Type::Kind::kSigned, static_cast<uint8_t>(bits)}; }
constexpr Type Unsigned(int bits, int lanes = 1) {
  return {Type::Kind::kUnsigned, static_cast<uint8_t>(bits), static_cast<uint8_t>(lanes)};
}
constexpr Type Global(Type t) { return {t.kind, t.bits, t.lanes, Type::Space::kGlobal}; }
constexpr Type Shared(Type t) { return {t.kind, t.bits, t.lanes, Type::Space::kShared}; }
constexpr Type ReadOnly(Type t) { return {t.kind, t.bits, t.lanes, t.space, true}; }

inline constexpr Type kVoid, kBool = {Type::Kind::kBool, 8}, kText = {Type::Kind::kText};
inline constexpr Type kI32 = Signed(32), kI64 = Signed(64);
inline constexpr Type kU8 = Unsigned(8), kU16 = Unsigned(16), kU32 = Unsigned(32);
inline constexpr Type kU64 = Unsigned(64), kU32x2 = Unsigned(32, 2), kU32x4 = Unsigned(32, 4);
inline constexpr Type kF32 = {Type::Kind::kFloat, 32}, kF64 = {Type::Kind::kFloat, 64};

// An element's type in a register, where f16 and bf16 are kept as u16; in memory, where bool is u8;
// and as bits, which is u32 or u64.
Type TypeOf(DType dtype);
inline Type MemoryTypeOf(DType dtype) { return dtype == DType::kBool ? kU8 : TypeOf(dtype); }
inline Type BitsTypeOf(DType dtype) { return ByteSize(dtype) == 8 ? kU64 : kU32; }

// X(node kind, operator)
#define XF_C_OPERATORS(X) \
  X(kMul, *)              \
  X(kDiv, /)              \
  X(kRem, %)              \
  X(kAdd, +)              \
  X(kSub, -)              \
  X(kShl, <<)             \
  X(kShr, >>)             \
  X(kAnd, &) X(kOr, |) X(kXor, ^) X(kEq, ==) X(kNe, !=) X(kLt, <) X(kLe, <=) X(kGt, >) X(kGe, >=)

class Value {
 public:
  enum class Kind : uint8_t {
    // clang-format off
    kConstant, kName, kCast, kSelect, kLane, kLoad, kCall, kNeg, kNot,
#define XF_ENUMERATE(kind, symbol) kind,
    XF_C_OPERATORS(XF_ENUMERATE)
#undef XF_ENUMERATE
    // clang-format on
  };
  struct Node;

  Value() = default;  // No value.
  // A bool; or an i32, unless it takes an i64 to hold the number.
  template <std::integral T>
  Value(T n)  // NOLINT(google-explicit-constructor)
      : Value(FromInteger(static_cast<int64_t>(n), std::same_as<T, bool>)) {}
  explicit Value(Node&& node);

  bool has_value() const { return node_ != nullptr; }
  const Node* operator->() const { return node_.get(); }
  Type type() const;
  bool is_true() const;  // Whether it is the constant.

  // Both sides of & and | are evaluated, so that conditions become predicates and not branches.
#define XF_DEFINE(kind, symbol) \
  friend Value operator symbol(const Value& a, const Value& b) { return Binary(Kind::kind, a, b); }
  XF_C_OPERATORS(XF_DEFINE)
#undef XF_DEFINE
  Value operator-() const;
  Value operator~() const;  // Also of a bool.

 private:
  static Value FromInteger(int64_t n, bool is_bool);
  static Value Binary(Kind kind, const Value& a, const Value& b);

  std::shared_ptr<const Node> node_;
};

// Making and freeing these is most of an emitter's time, so they are kept small.
struct Value::Node {
  Kind kind = Kind::kConstant;
  Type type;
  bool well_typed = true;
  absl::InlinedVector<Value, 2> operands;
  // A constant's, with the sign extended; the number of a lane; or the Op that is called, if any.
  uint64_t bits = 0;
  std::string name;  // Of a name, or of the function that is called.
  bool pure = true;  // It reads no memory, variable or other thread, so it never changes.
  Type template_argument;
  size_t hash = 0;
};

inline Type Value::type() const { return node_->type; }

// Whether the two are the same tree.
bool Same(const Value& a, const Value& b);
// Whether the value can be assigned to, or passed as, that type without a Cast.
bool Converts(const Value& value, Type type);

// A number whose bytes are the low ones of `bits`. A float must be finite.
Value Constant(Type type, uint64_t bits);
// Something that is declared elsewhere, such as a parameter.
Value Name(Type type, std::string name, bool is_variable = false);

Value Cast(Type type, const Value& x);
// A pointer to the same place, as one to `pointee`.
Value Reinterpret(Type pointee, const Value& pointer);
// Only the side that is chosen is evaluated.
Value Select(const Value& condition, const Value& yes, const Value& no);
Value Lane(const Value& vector, int lane);
// What a pointer points to. It can also be assigned to.
Value Load(const Value& pointer);

Value Call(const Function& function, absl::Span<const Value> arguments = {});
// Calls a function that the Library has as text, and whose signature the IR therefore cannot check.
Value CallText(Type result, std::string name, absl::Span<const Value> arguments = {},
               Type template_argument = kVoid);

struct Signature {
  struct Parameter {
    Type type;
    const char* name;
  };
  bool pure = true;
  Type result;
  absl::InlinedVector<Parameter, 5> parameters;
};
Signature SignatureOf(const Function& function);

}  // namespace crossfuse::c
