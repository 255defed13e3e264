// The representation behind Expr, shared by the files of the expression engine.
#pragma once

#include <cstdint>
#include <vector>

#include "crossfuse/device_api/expr.h"

namespace crossfuse {

struct Expr::Node {
  Kind kind = Kind::kSum;
  Var var;
  int64_t constant = 0;
  std::vector<Term> terms;
  Expr lhs, rhs;  // A variable's limit is in lhs.

  // Derived from the fields above, except that they define a symbol.
  int64_t min = kNoLowerBound, max = kNoUpperBound, divisor = 1;

  uint64_t axes = 0;
  uint8_t var_kinds = 0;
  int32_t complexity = 1;
  uint64_t hash = 0;
};

// A sum taken apart.
struct Polynomial {
  std::vector<Term> terms;
  int64_t constant = 0;

  // Appends e's terms. Adding many like this takes linear time, and operator+ would not.
  void Add(const Expr& e);
};

struct ExprFactory {
  // Sorts, and combines like terms. It rewrites nothing else.
  static Expr Sum(Polynomial sum);
  static Expr Binary(Expr::Kind kind, const Expr& lhs, const Expr& rhs);
  static Expr Intern(Expr::Node node);
  static const Expr::Node* NodeOf(const Expr& e) { return e.node_.get(); }
};

Polynomial Expand(const Expr& e);
inline Expr FromTerm(Term term) { return ExprFactory::Sum({{std::move(term)}}); }

// The order of factors within a term, which is the same in every process.
bool AtomLess(const Expr& a, const Expr& b);

// Joins the pieces of a split index again: x // m * m + x % m is x.
Expr RecombineDivisions(const Expr& sum);

inline int64_t WrappingAdd(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}
inline int64_t WrappingMul(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}
inline int64_t FloorDivide(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return WrappingMul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
inline int64_t FloorModulo(int64_t a, int64_t b) {
  return WrappingAdd(a, WrappingMul(WrappingMul(FloorDivide(a, b), b), -1));
}

}  // namespace crossfuse
