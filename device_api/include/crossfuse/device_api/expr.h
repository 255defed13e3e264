// Integer expressions: the one engine behind shapes, strides and indices.
//
// An Expr is an immutable value in a canonical form: a constant plus a sum of terms, each a
// coefficient times a product of atoms. An atom is a variable, or a floor division, modulo,
// minimum or maximum that could not be simplified away. Expressions are interned, so comparing and
// hashing take constant time, and constants allocate nothing. All of it is thread-safe.
//
// Every question is answered conservatively: false means "not proved".
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"

namespace crossfuse {

inline constexpr int64_t kNoLowerBound = std::numeric_limits<int64_t>::min();
inline constexpr int64_t kNoUpperBound = std::numeric_limits<int64_t>::max();

enum class VarKind {
  kSymbol = 1,  // A run-time size, stride or integer argument. Prints as s0.
  kAxis = 2,    // A loop position. Prints as i0.
  kValue = 3,   // An index read from data: the result of a kernel's instruction. Prints as v0.
};

struct Var {
  VarKind kind = VarKind::kSymbol;
  int32_t index = 0;
  friend bool operator==(const Var&, const Var&) = default;
};

struct Term;

class Expr {
 public:
  enum class Kind { kConstant, kVar, kSum, kFloorDiv, kMod, kMin, kMax };

  Expr() = default;
  Expr(int64_t value) : value_(value) {}  // NOLINT(google-explicit-constructor)

  // A symbol in [min, max] that is a multiple of `divisor`.
  static Expr Symbol(int index, int64_t min = 0, int64_t max = kNoUpperBound, int64_t divisor = 1);
  // Variables in [0, limit), where the limit is made of symbols. An axis of extent 1 is just 0.
  static Expr Axis(int index, const Expr& limit);
  static Expr Value(int index, const Expr& limit);

  Kind kind() const;
  bool is_constant() const { return node_ == nullptr; }
  // The value of a constant, the constant part of a sum, and 0 for an atom.
  int64_t constant() const;
  Var var() const;                       // Of a kVar.
  const Expr& limit() const;             // Of an axis or value variable.
  absl::Span<const Term> terms() const;  // Of a kSum.
  bool is_division() const { return kind() == Kind::kFloorDiv || kind() == Kind::kMod; }
  bool is_binary() const { return is_division() || kind() == Kind::kMin || kind() == Kind::kMax; }
  const Expr& lhs() const;  // Of a binary one.
  const Expr& rhs() const;

  // Bounds on the value, and a number that always divides it (0 for the constant 0).
  int64_t min() const;
  int64_t max() const;
  int64_t divisor() const;

  // Bit i is set if axis i appears. Axes are numbered below 64.
  uint64_t axes() const;
  bool Contains(VarKind kind) const;

  // How many nodes it has when written out as a tree. It saturates.
  int32_t complexity() const;

  // The same in every process.
  uint64_t hash() const;
  friend bool operator==(const Expr& a, const Expr& b) {
    return a.node_ == b.node_ && a.value_ == b.value_;
  }
  template <typename H>
  friend H AbslHashValue(H state, const Expr& e) {
    return H::combine(std::move(state), e.hash());
  }

  struct Node;

 private:
  friend struct ExprFactory;
  int64_t value_ = 0;
  std::shared_ptr<const Node> node_;
};

struct Term {
  int64_t coefficient = 1;
  std::vector<Expr> factors;  // One or more atoms.
  friend bool operator==(const Term&, const Term&) = default;
};

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
// Python's // and %. So that they are total, a // 0 is 0 and a % 0 is a.
Expr FloorDiv(const Expr& a, const Expr& b);
Expr Mod(const Expr& a, const Expr& b);
Expr Min(const Expr& a, const Expr& b);
Expr Max(const Expr& a, const Expr& b);
Expr Product(absl::Span<const Expr> factors);

// Whether e >= 0 for all values of its variables. Unlike min(), it knows that i0 < s0.
bool IsNonNegative(const Expr& e);

// q such that a == q * b, if the terms divide one by one.
std::optional<Expr> DivideExactly(const Expr& a, const Expr& b);

// s such that e == s * axis + rest, where neither s nor rest holds that axis and s holds only
// symbols. Nothing if the axis appears in any other way. 0 if it does not appear.
std::optional<Expr> StrideOf(const Expr& e, int axis);

// Replaces each variable by what `replace` returns for it, and simplifies.
Expr Substitute(const Expr& e, absl::FunctionRef<Expr(const Expr& variable)> replace);

// Calls `visit` on e and on each distinct atom and operand within it, operands first.
void Walk(const Expr& e, absl::FunctionRef<void(const Expr&)> visit);

// Arithmetic wraps at 64 bits.
int64_t Evaluate(const Expr& e, absl::FunctionRef<int64_t(Var)> value_of);
int64_t Evaluate(const Expr& e, absl::Span<const int64_t> symbols);  // Holds only symbols.

// A bound on the magnitude of every partial product and partial sum met while computing e, in any
// order, when the symbols have these values. It proves that narrower arithmetic is enough.
int64_t MagnitudeBound(const Expr& e, absl::Span<const int64_t> symbols);

// For example "i0*s1 + (i1 + 2)//4". Symbols are s0, s1... unless names are given.
std::string ToString(const Expr& e, absl::Span<const std::string> symbol_names = {});

}  // namespace crossfuse
