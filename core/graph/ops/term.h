// A value together with its graph, so that a long formula can be written with operators.
#pragma once

#include <limits>

#include "crossfuse/ops.h"

namespace crossfuse::ops {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Term {
  Graph* g;
  Value value;

  operator Operand() const { return value; }  // NOLINT(google-explicit-constructor)
  DType dtype() const { return g->dtype(value); }
  Term Constant(Operand number) const { return {g, number.In(*g, dtype())}; }
};

template <typename... Operands>
Term Call(Op op, Term first, Operands... rest) {
  return {first.g, Apply(*first.g, op, {first, rest...})};
}

#define XF_TERM_OPERATOR(symbol, op)                                        \
  inline Term operator symbol(Term a, Operand b) { return Call(op, a, b); } \
  inline Term operator symbol(double a, Term b) { return Call(op, b.Constant(a), b); }
XF_TERM_OPERATOR(+, Op::kAdd)
XF_TERM_OPERATOR(-, Op::kSub)
XF_TERM_OPERATOR(*, Op::kMul)
XF_TERM_OPERATOR(/, Op::kDiv)
XF_TERM_OPERATOR(<, Op::kLt)
XF_TERM_OPERATOR(<=, Op::kLe)
XF_TERM_OPERATOR(&, Op::kAnd)
XF_TERM_OPERATOR(|, Op::kOr)
#undef XF_TERM_OPERATOR

inline Term operator-(Term x) { return Call(Op::kNeg, x); }
inline Term operator!(Term x) { return Call(Op::kNot, x); }
inline Term Is(Term a, Operand b) { return Call(Op::kEq, a, b); }
inline Term If(Term condition, Operand a, Operand b) { return Call(Op::kSelect, condition, a, b); }
inline Term Abs(Term x) { return Call(Op::kAbs, x); }
inline Term Exp(Term x) { return Call(Op::kExp, x); }
inline Term Log(Term x) { return Call(Op::kLog, x); }
inline Term Sqrt(Term x) { return Call(Op::kSqrt, x); }
inline Term Sin(Term x) { return Call(Op::kSin, x); }
inline Term Cos(Term x) { return Call(Op::kCos, x); }

}  // namespace crossfuse::ops
