// Floor division and modulo: the rules that let a chain of reshapes collapse.
#include <algorithm>
#include <iterator>
#include <numeric>
#include <optional>

#include "expr_node.h"

namespace crossfuse {
namespace {

using Kind = Expr::Kind;

// The rules call each other. Past a depth that real indices never reach, they stop applying, which
// is always correct.
class Depth {
 public:
  Depth() { ++depth_; }
  ~Depth() { --depth_; }
  Depth(const Depth&) = delete;
  bool exceeded() const { return depth_ > 10; }

 private:
  static inline thread_local int depth_ = 0;
};

// The constant counts as a last term without factors.
std::vector<Term> AllTerms(const Expr& e) {
  Polynomial sum = Expand(e);
  if (sum.constant != 0) sum.terms.push_back({sum.constant, {}});
  return std::move(sum.terms);
}

std::optional<Term> DivideTerm(const Term& a, const Term& b) {
  if (FloorModulo(a.coefficient, b.coefficient) != 0 ||
      !std::includes(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                     AtomLess)) {
    return std::nullopt;
  }
  Term quotient{FloorDivide(a.coefficient, b.coefficient), {}};
  std::set_difference(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                      std::back_inserter(quotient.factors), AtomLess);
  return quotient;
}

// a == quotient * b + rest, for a b that is not 0.
struct Split {
  Expr quotient, rest;
};

Split SplitBy(const Expr& a, const Expr& b) {
  const std::vector<Term> divisor = AllTerms(b);
  if (divisor.size() == 1) {
    Polynomial quotient, rest;
    for (Term& term : AllTerms(a)) {
      if (std::optional<Term> part = DivideTerm(term, divisor[0])) {
        quotient.terms.push_back(*std::move(part));
      } else if (term.factors.empty() && b.is_constant()) {
        quotient.constant = FloorDivide(term.coefficient, b.constant());
        rest.constant = FloorModulo(term.coefficient, b.constant());
      } else {
        rest.terms.push_back(std::move(term));
      }
    }
    return {ExprFactory::Sum(std::move(quotient)), ExprFactory::Sum(std::move(rest))};
  }
  // Long division by the term of highest degree.
  const Term& lead = *std::max_element(
      divisor.begin(), divisor.end(),
      [](const Term& x, const Term& y) { return x.factors.size() < y.factors.size(); });
  Split split{0, a};
  for (int round = 0; round < 8; ++round) {
    const Expr step = SplitBy(split.rest, FromTerm(lead)).quotient;
    if (step == 0) break;
    split = {split.quotient + step, split.rest - step * b};
  }
  return split.rest.complexity() <= a.complexity() ? split : Split{0, a};
}

// The k for which k*b <= r < (k + 1)*b everywhere, if there is one.
std::optional<int64_t> FixedQuotient(const Expr& r, const Expr& b) {
  if (b.is_constant()) {
    if (r.min() == kNoLowerBound || r.max() == kNoUpperBound) return std::nullopt;
    const int64_t k = FloorDivide(r.min(), b.constant());
    return k == FloorDivide(r.max(), b.constant()) ? std::optional(k) : std::nullopt;
  }
  if (r.max() < 0) return IsNonNegative(r + b) ? std::optional<int64_t>(-1) : std::nullopt;
  return IsNonNegative(r) && IsNonNegative(b - 1 - r) ? std::optional<int64_t>(0) : std::nullopt;
}

// With each coefficient taken modulo a constant b, if what is left needs no division. That is how
// (i*2 + j*114) % 113, a sliding window, becomes i*2 + j.
std::optional<Split> SplitCoefficients(const Expr& r, const Expr& b) {
  if (!b.is_constant()) return std::nullopt;
  Polynomial quotient, rest = Expand(r);
  for (Term& term : rest.terms) {
    quotient.terms.push_back({FloorDivide(term.coefficient, b.constant()), term.factors});
    term.coefficient = FloorModulo(term.coefficient, b.constant());
  }
  const Expr low = ExprFactory::Sum(std::move(rest));
  const std::optional<int64_t> k = FixedQuotient(low, b);
  if (!k) return std::nullopt;
  return Split{ExprFactory::Sum(std::move(quotient)) + *k, low - b * *k};
}

// r == factor * high + low and b == factor * cofactor, with 0 <= low < factor.
struct Digits {
  Expr factor, cofactor, high, low;
};

std::optional<Digits> SplitAtCommonFactor(const Expr& r, const Expr& b) {
  const std::vector<Term> divisor = AllTerms(b);
  if (divisor.size() != 1) return std::nullopt;
  for (const Term& term : Expand(r).terms) {
    if (term.coefficient == kNoLowerBound || divisor[0].coefficient < 0) continue;
    Term common{std::gcd(term.coefficient, divisor[0].coefficient), {}};
    std::set_intersection(term.factors.begin(), term.factors.end(), divisor[0].factors.begin(),
                          divisor[0].factors.end(), std::back_inserter(common.factors), AtomLess);
    const Expr factor = FromTerm(common);
    if (factor == 1 || factor.min() < 1) continue;
    const Split split = SplitBy(r, factor);
    if (const std::optional<int64_t> k = FixedQuotient(split.rest, factor)) {
      return Digits{factor, FromTerm(*DivideTerm(divisor[0], common)), split.quotient + *k,
                    split.rest - factor * *k};
    }
  }
  return std::nullopt;
}

bool ProductFits(const Expr& a, const Expr& b) {
  int64_t product = 0;
  return !__builtin_mul_overflow(a.divisor(), b.divisor(), &product);
}

// Within a sum taken modulo b, x % m may stand as x where b divides m.
std::optional<Expr> DropInnerModulo(const Expr& r, const Expr& b) {
  for (const Term& term : Expand(r).terms) {
    if (term.factors.size() != 1 || term.factors[0].kind() != Kind::kMod) continue;
    const Expr& inner = term.factors[0];
    if (DivideExactly(inner.rhs() * term.coefficient, b)) {
      return r + (inner.lhs() - inner) * term.coefficient;
    }
  }
  return std::nullopt;
}

bool HasTermsOf(const Expr& sum, const Expr& part) {
  const std::vector<Term> terms = Expand(part).terms;
  return !terms.empty() && std::all_of(terms.begin(), terms.end(), [&](const Term& term) {
    return std::find(sum.terms().begin(), sum.terms().end(), term) != sum.terms().end();
  });
}

// Looks for what completes `scale * (x % m)` within the sum.
std::optional<Expr> Complete(const Expr& sum, const Expr& scale, const Expr& low) {
  const Expr &x = low.lhs(), &m = low.rhs();
  const Expr high = FloorDiv(x, m), step = scale * m;
  auto replace = [&](const Expr& partner, const Expr& whole) {
    Polynomial result = Expand(sum);
    for (const Expr& part : {-(scale * low), -partner, scale * whole}) {
      for (Term& term : AllTerms(part)) result.terms.push_back(std::move(term));
    }
    return RecombineDivisions(ExprFactory::Sum(std::move(result)));
  };
  if (HasTermsOf(sum, step * high)) return replace(step * high, x);
  if (m.min() < 1) return std::nullopt;
  for (const Term& term : sum.terms()) {
    for (const Expr& next : term.factors) {
      if (next.kind() != Kind::kMod || next.lhs() != high || next.rhs().min() < 1) continue;
      if (ProductFits(m, next.rhs()) && HasTermsOf(sum, step * next)) {
        return replace(step * next, Mod(x, m * next.rhs()));
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Expr> DivideExactly(const Expr& a, const Expr& b) {
  if (b == 0) return std::nullopt;
  if (a == b) return 1;
  const Split split = SplitBy(a, b);
  return split.rest == 0 ? std::optional(split.quotient) : std::nullopt;
}

Expr FloorDiv(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return FloorDivide(a.constant(), b.constant());
  if (a == 0 || b == 0) return 0;
  if (b == 1) return a;
  if (b.max() < 0 && b.max() != kNoLowerBound) return FloorDiv(-a, -b);
  const Depth depth;
  if (b.min() < 1 || depth.exceeded()) return ExprFactory::Binary(Kind::kFloorDiv, a, b);

  const auto [quotient, r] = SplitBy(a, b);
  if (const auto k = FixedQuotient(r, b)) return quotient + *k;
  if (const auto split = SplitCoefficients(r, b)) return quotient + split->quotient;
  if (const auto digits = SplitAtCommonFactor(r, b)) {
    return quotient + FloorDiv(digits->high, digits->cofactor);
  }
  const Expr atom = r - r.constant();
  if (atom.kind() == Kind::kFloorDiv && atom.rhs().min() >= 1 && ProductFits(atom.rhs(), b)) {
    return quotient + FloorDiv(atom.lhs() + atom.rhs() * r.constant(), atom.rhs() * b);
  }
  if (r.kind() == Kind::kMod && r.rhs().min() >= 1) {
    if (const auto k = DivideExactly(r.rhs(), b)) return quotient + Mod(FloorDiv(r.lhs(), b), *k);
  }
  return quotient + ExprFactory::Binary(Kind::kFloorDiv, r, b);
}

Expr Mod(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return FloorModulo(a.constant(), b.constant());
  if (a == 0 || b == 1) return 0;
  if (b == 0) return a;
  if (b.max() < 0 && b.max() != kNoLowerBound) return -Mod(-a, -b);
  const Depth depth;
  if (b.min() < 1 || depth.exceeded()) return ExprFactory::Binary(Kind::kMod, a, b);

  const Expr r = SplitBy(a, b).rest;
  if (b.is_constant() && r.divisor() % b.constant() == 0) return 0;
  if (const auto k = FixedQuotient(r, b)) return r - b * *k;
  if (const auto split = SplitCoefficients(r, b)) return split->rest;
  if (const auto digits = SplitAtCommonFactor(r, b)) {
    return digits->factor * Mod(digits->high, digits->cofactor) + digits->low;
  }
  if (const auto simpler = DropInnerModulo(r, b)) return Mod(*simpler, b);
  return ExprFactory::Binary(Kind::kMod, r, b);
}

Expr RecombineDivisions(const Expr& sum) {
  const Depth depth;
  if (sum.terms().size() < 2 || depth.exceeded()) return sum;
  for (const Term& term : sum.terms()) {
    for (const Expr& factor : term.factors) {
      if (factor.kind() != Kind::kMod) continue;
      const Expr scale = FromTerm(*DivideTerm(term, {1, {factor}}));
      if (std::optional<Expr> joined = Complete(sum, scale, factor)) return *std::move(joined);
    }
  }
  return sum;
}

}  // namespace crossfuse
