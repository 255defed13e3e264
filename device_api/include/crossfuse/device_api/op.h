// The scalar operations and reductions that graphs and kernels are made of.
//
// Every op is defined on every input. Integers wrap in their own width. Floats follow IEEE 754,
// round to nearest even, keep subnormals, and are not contracted across ops. A NaN's payload and
// sign are unspecified, except through moves, select, neg, abs, copysign and bitcast.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "crossfuse/device_api/dtype.h"

namespace crossfuse {

// X(enumerator, number in the kernel format, name, operands, operand types, ULP bound, cost,
// class). The bound is on the distance from the correctly rounded f32 or f64 result. The cost is a
// rough count of instructions, by which recomputing is weighed against storing.
#define XF_OPS(X)                                                                                  \
  /* To bool: x != 0. Between integers: wraps. To f16 and bf16: through f32. Float to i32 and  */  \
  /* i64: towards zero, saturating, NaN gives 0. To i8 and i16: through i32. To u8: through i64.*/ \
  X(kCast, 1, "cast", 1, kAny, 0, 1, kConversion)                                                  \
  /* To a number type of the same width. */                                                        \
  X(kBitcast, 2, "bitcast", 1, kNumber, 0, 0, kMove)                                               \
  /* A bool, the value if true, and if false. */                                                   \
  X(kSelect, 3, "select", 3, kAny, 0, 1, kMove)                                                    \
  X(kAdd, 4, "add", 2, kNumber, 0, 1, kArithmetic)                                                 \
  X(kSub, 5, "sub", 2, kNumber, 0, 1, kArithmetic)                                                 \
  X(kMul, 6, "mul", 2, kNumber, 0, 1, kArithmetic)                                                 \
  /* Integers: towards zero, and MIN / -1 is MIN. Dividing by zero gives 0 and flags a fault. */   \
  X(kDiv, 7, "div", 2, kNumber, 0, 6, kArithmetic)                                                 \
  /* C's % and fmod. Integers: MIN % -1 is 0, and a zero divisor is as for div. */                 \
  X(kRem, 8, "rem", 2, kNumber, 0, 30, kArithmetic)                                                \
  /* Integers: a negative exponent gives 0, unless the base is 1 or -1. */                         \
  X(kPow, 9, "pow", 2, kNumber, 4, 60, kMathFunction)                                              \
  /* NaN if either is. Of two zeros, either. */                                                    \
  X(kMin, 10, "min", 2, kAny, 0, 2, kExact)                                                        \
  X(kMax, 11, "max", 2, kAny, 0, 2, kExact)                                                        \
  X(kNeg, 12, "neg", 1, kNumber, 0, 1, kExact)                                                     \
  X(kAbs, 13, "abs", 1, kNumber, 0, 1, kExact)                                                     \
  /* a * b + c, rounded once. */                                                                   \
  X(kFma, 14, "fma", 3, kFloat, 0, 1, kArithmetic)                                                 \
  X(kEq, 15, "eq", 2, kAny, 0, 1, kComparison)                                                     \
  X(kNe, 16, "ne", 2, kAny, 0, 1, kComparison)                                                     \
  X(kLt, 17, "lt", 2, kAny, 0, 1, kComparison)                                                     \
  X(kLe, 18, "le", 2, kAny, 0, 1, kComparison)                                                     \
  X(kAnd, 19, "and", 2, kBits, 0, 1, kBitwise)                                                     \
  X(kOr, 20, "or", 2, kBits, 0, 1, kBitwise)                                                       \
  X(kXor, 21, "xor", 2, kBits, 0, 1, kBitwise)                                                     \
  X(kNot, 22, "not", 1, kBits, 0, 1, kBitwise)                                                     \
  /* A count outside [0, width) shifts everything out. shr keeps the sign of a signed type. */     \
  X(kShl, 23, "shl", 2, kInteger, 0, 2, kBitwise)                                                  \
  X(kShr, 24, "shr", 2, kInteger, 0, 2, kBitwise)                                                  \
  X(kFloor, 25, "floor", 1, kFloat, 0, 1, kExact)                                                  \
  X(kCeil, 26, "ceil", 1, kFloat, 0, 1, kExact)                                                    \
  X(kTrunc, 27, "trunc", 1, kFloat, 0, 1, kExact)                                                  \
  /* Ties go to even. */                                                                           \
  X(kRound, 28, "round", 1, kFloat, 0, 1, kExact)                                                  \
  X(kCopysign, 29, "copysign", 2, kFloat, 0, 2, kExact)                                            \
  X(kSqrt, 30, "sqrt", 1, kFloat, 0, 8, kArithmetic)                                               \
  X(kRsqrt, 31, "rsqrt", 1, kFloat, 2, 12, kArithmetic)                                            \
  X(kExp, 32, "exp", 1, kFloat, 2, 16, kMathFunction)                                              \
  X(kExp2, 33, "exp2", 1, kFloat, 2, 16, kMathFunction)                                            \
  X(kExpm1, 34, "expm1", 1, kFloat, 2, 30, kMathFunction)                                          \
  X(kLog, 35, "log", 1, kFloat, 2, 24, kMathFunction)                                              \
  X(kLog2, 36, "log2", 1, kFloat, 2, 24, kMathFunction)                                            \
  X(kLog10, 37, "log10", 1, kFloat, 2, 24, kMathFunction)                                          \
  X(kLog1p, 38, "log1p", 1, kFloat, 2, 30, kMathFunction)                                          \
  X(kSin, 39, "sin", 1, kFloat, 2, 40, kMathFunction)                                              \
  X(kCos, 40, "cos", 1, kFloat, 2, 40, kMathFunction)                                              \
  X(kTan, 41, "tan", 1, kFloat, 4, 50, kMathFunction)                                              \
  X(kAsin, 42, "asin", 1, kFloat, 2, 40, kMathFunction)                                            \
  X(kAcos, 43, "acos", 1, kFloat, 2, 40, kMathFunction)                                            \
  X(kAtan, 44, "atan", 1, kFloat, 2, 40, kMathFunction)                                            \
  X(kAtan2, 45, "atan2", 2, kFloat, 3, 50, kMathFunction)                                          \
  X(kSinh, 46, "sinh", 1, kFloat, 3, 40, kMathFunction)                                            \
  X(kCosh, 47, "cosh", 1, kFloat, 2, 40, kMathFunction)                                            \
  X(kTanh, 48, "tanh", 1, kFloat, 2, 28, kMathFunction)                                            \
  X(kAsinh, 49, "asinh", 1, kFloat, 3, 60, kMathFunction)                                          \
  X(kAcosh, 50, "acosh", 1, kFloat, 4, 60, kMathFunction)                                          \
  X(kAtanh, 51, "atanh", 1, kFloat, 3, 60, kMathFunction)                                          \
  X(kErf, 52, "erf", 1, kFloat, 2, 28, kMathFunction)                                              \
  X(kErfc, 53, "erfc", 1, kFloat, 5, 60, kMathFunction)                                            \
  /* Below zero the bound is in ULPs of the result or of 16, whichever is larger. */               \
  X(kLgamma, 54, "lgamma", 1, kFloat, 6, 120, kMathFunction)                                       \
  X(kHypot, 55, "hypot", 2, kFloat, 3, 30, kMathFunction)                                          \
  /* From an i64 seed and an i64 position, 32 random bits as an i32: word position % 4 of     */   \
  /* Philox4x32-10 with the key (seed low, seed high) and the counter (b low, b high, 0, 0),  */   \
  /* where b is position / 4. Both operands are read as unsigned.                             */   \
  X(kPhilox, 56, "philox", 2, kInteger, 0, 60, kRandom)

enum class Op {
#define XF_ENUMERATE(op, number, ...) op = (number),
  XF_OPS(XF_ENUMERATE)
#undef XF_ENUMERATE
};

enum class TypeClass { kAny, kNumber, kFloat, kInteger, kBits /* integer or bool */ };
bool Accepts(TypeClass types, DType dtype);

// What a pass needs to know of an op without naming it. The numbers of ops mean nothing, since new
// ones can only be appended.
enum class OpClass {
  kConversion,
  kMove,        // Passes bits on as they are, so it works on f16 and bf16 too.
  kArithmetic,  // An instruction or a few on most devices.
  kExact,       // A float result fits any type that holds the operands, so it needs no rounding.
  kComparison,  // Gives a bool.
  kBitwise,
  kMathFunction,  // Comes from a math library, or a polynomial.
  kRandom,
};

struct OpInfo {
  Op op;
  absl::string_view name;
  int arity;
  TypeClass types;
  int ulp;
  int cost;
  OpClass op_class;
};

absl::Span<const OpInfo> AllOps();
const OpInfo& Info(Op op);
inline bool IsComparison(Op op) { return Info(op).op_class == OpClass::kComparison; }
std::optional<Op> ParseOp(absl::string_view name);

// The result's type, or nothing if the op does not take these operands. Operands have one type,
// except select's first. `target` is what cast and bitcast convert to.
std::optional<DType> ResultType(Op op, absl::Span<const DType> operands, DType target);

// Whether the op can flag a fault: integer div and rem.
bool CanFault(Op op, DType dtype);

// How a reduction, scan or scatter combines values. The order is unspecified. The numbers are
// part of the kernel format.
enum class Combiner {
  kSum = 1,
  kProd = 2,
  kMin = 3,  // These two give NaN if any value is. On bools they are `all` and `any`.
  kMax = 4,
  // The extreme value and its position. NaN is the extreme of both, and among equals (NaNs and
  // zeros of either sign too) the lowest position wins.
  kArgMin = 5,
  kArgMax = 6,
  // The mean, and the sum of squared deviations from it, computed without cancellation. Of no
  // values they are NaN and 0. If a value is not finite the second is NaN, and the first is some
  // value that is not finite.
  kMoments = 7,
};

struct CombinerInfo {
  Combiner combiner;
  absl::string_view name;
  // The op that folds one more value in, for the combiners whose state is a single value. Only
  // those serve scans, column stages and scatters.
  std::optional<Op> op;
  bool takes_position;  // As a second operand.
  int results;
  TypeClass types;
};

absl::Span<const CombinerInfo> AllCombiners();
const CombinerInfo& Info(Combiner combiner);
absl::string_view Name(Combiner combiner);

// The value that changes nothing: 0, 1, or the far end of the type's order.
Literal Identity(Combiner combiner, DType dtype);

}  // namespace crossfuse
