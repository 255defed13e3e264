// Sums, products, minima and maxima, and proofs of sign.
#include <algorithm>
#include <optional>

#include "expr_node.h"

namespace crossfuse {
namespace {

using Kind = Expr::Kind;

bool OnlySymbols(const Expr& e) {
  return !e.Contains(VarKind::kAxis) && !e.Contains(VarKind::kValue);
}

std::optional<Expr> NumericBound(const Expr& e, bool upper) {
  const int64_t bound = upper ? e.max() : e.min();
  if (bound == kNoLowerBound || bound == kNoUpperBound) return std::nullopt;
  return bound;
}

std::optional<Expr> Bound(const Expr& e, bool upper);

std::optional<Expr> BoundOfTerm(const Term& term, bool upper) {
  Expr bound = term.coefficient;
  for (const Expr& factor : term.factors) {
    if (term.factors.size() > 1 && factor.min() < 0) return NumericBound(FromTerm(term), upper);
    const std::optional<Expr> part = Bound(factor, upper == (term.coefficient > 0));
    if (!part) return std::nullopt;
    // A product of lower bounds is one only if none of them is negative.
    const bool lower = upper != (term.coefficient > 0);
    bound = bound * (term.factors.size() > 1 && lower && part->min() < 0 ? factor.min() : *part);
  }
  return bound;
}

// A bound on e that holds only symbols.
std::optional<Expr> Bound(const Expr& e, bool upper) {
  if (OnlySymbols(e)) return e;
  switch (e.kind()) {
    case Kind::kVar: return upper ? e.limit() - 1 : 0;
    case Kind::kSum: {
      Polynomial sum{{}, e.constant()};
      for (const Term& term : e.terms()) {
        if (term.factors.size() == 1 && OnlySymbols(term.factors[0])) {
          sum.terms.push_back(term);
          continue;
        }
        const std::optional<Expr> part = BoundOfTerm(term, upper);
        if (!part) return std::nullopt;
        sum.Add(*part);
      }
      return RecombineDivisions(ExprFactory::Sum(std::move(sum)));
    }
    case Kind::kMod:
      if (upper && e.rhs().min() >= 1 && !e.rhs().is_constant() && OnlySymbols(e.rhs())) {
        return e.rhs() - 1;
      }
      break;
    case Kind::kFloorDiv:
      if (e.rhs().min() >= 1 && OnlySymbols(e.rhs())) {
        if (const auto part = Bound(e.lhs(), upper)) return FloorDiv(*part, e.rhs());
      }
      break;
    default: break;
  }
  return NumericBound(e, upper);
}

// Intervals alone lose that s0*s1 - s1 >= 0 where s0 >= 1. Counting each atom from its least value
// turns it into (t0 + 1)*t1 - t1, which cancels.
bool IsNonNegativeAfterShift(const Expr& e) {
  std::vector<Expr> atoms;
  Polynomial shifted{{}, e.constant()};
  for (const Term& term : e.terms()) {
    Expr product = term.coefficient;
    for (const Expr& atom : term.factors) {
      if (atom.min() < 0) return false;
      const auto at = std::find(atoms.begin(), atoms.end(), atom) - atoms.begin();
      if (at == std::ssize(atoms)) atoms.push_back(atom);
      const int64_t width = atom.max() == kNoUpperBound ? atom.max() : atom.max() - atom.min();
      product = product * (Expr::Symbol(static_cast<int>(at), 0, width) + atom.min());
    }
    shifted.Add(product);
  }
  return ExprFactory::Sum(std::move(shifted)).min() >= 0;
}

Expr Extreme(Kind kind, const Expr& a, const Expr& b) {
  const bool least = kind == Kind::kMin;
  if (a.max() <= b.min()) return least ? a : b;
  if (b.max() <= a.min()) return least ? b : a;
  if (IsNonNegative(b - a)) return least ? a : b;
  if (IsNonNegative(a - b)) return least ? b : a;
  if (a.kind() == kind && (a.lhs() == b || a.rhs() == b)) return a;
  if (b.kind() == kind && (b.lhs() == a || b.rhs() == a)) return b;
  return a.hash() < b.hash() ? ExprFactory::Binary(kind, a, b) : ExprFactory::Binary(kind, b, a);
}

}  // namespace

Expr operator+(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return WrappingAdd(a.constant(), b.constant());
  if (a == 0) return b;
  if (b == 0) return a;
  Polynomial sum = Expand(a);
  sum.Add(b);
  const Expr result = ExprFactory::Sum(std::move(sum));
  return a.is_constant() || b.is_constant() ? result : RecombineDivisions(result);
}

Expr operator*(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return WrappingMul(a.constant(), b.constant());
  if (a == 1) return b;
  if (b == 1) return a;
  Polynomial left = Expand(a), right = Expand(b), product;
  if (left.constant != 0) left.terms.push_back({left.constant, {}});
  if (right.constant != 0) right.terms.push_back({right.constant, {}});
  for (const Term& x : left.terms) {
    for (const Term& y : right.terms) {
      Term& term = product.terms.emplace_back(x);
      term.coefficient = WrappingMul(x.coefficient, y.coefficient);
      term.factors.insert(term.factors.end(), y.factors.begin(), y.factors.end());
    }
  }
  return ExprFactory::Sum(std::move(product));
}

Expr operator-(const Expr& a) { return a * -1; }
Expr operator-(const Expr& a, const Expr& b) { return a == b ? 0 : a + -b; }
Expr Min(const Expr& a, const Expr& b) { return Extreme(Kind::kMin, a, b); }
Expr Max(const Expr& a, const Expr& b) { return Extreme(Kind::kMax, a, b); }

Expr Product(absl::Span<const Expr> factors) {
  Expr product = 1;
  for (const Expr& factor : factors) product = product * factor;
  return product;
}

bool IsNonNegative(const Expr& e) {
  if (e.min() >= 0) return true;
  if (e.max() < 0 || e.complexity() > 256) return false;
  const std::optional<Expr> least = Bound(e, /*upper=*/false);
  if (!least) return false;
  if (least->min() >= 0) return true;
  // Intervals lose nothing on a sum of distinct atoms.
  const auto is_product = [](const Term& term) { return term.factors.size() > 1; };
  return std::ranges::any_of(least->terms(), is_product) && IsNonNegativeAfterShift(*least);
}

std::optional<Expr> StrideOf(const Expr& e, int axis) {
  const uint64_t bit = uint64_t{1} << axis;
  if (!(e.axes() & bit)) return 0;
  Polynomial stride;
  for (Term& term : Expand(e).terms) {
    const auto it = std::find_if(term.factors.begin(), term.factors.end(),
                                 [&](const Expr& factor) { return factor.axes() & bit; });
    if (it == term.factors.end()) continue;
    if (it->kind() != Kind::kVar) return std::nullopt;
    term.factors.erase(it);
    if (!std::all_of(term.factors.begin(), term.factors.end(), OnlySymbols)) return std::nullopt;
    stride.terms.push_back(std::move(term));
  }
  return ExprFactory::Sum(std::move(stride));
}

}  // namespace crossfuse
