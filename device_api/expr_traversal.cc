// Everything that visits a whole expression: substitution, evaluation and printing.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "expr_node.h"

namespace crossfuse {
namespace {

using Kind = Expr::Kind;

class Substituter {
 public:
  explicit Substituter(absl::FunctionRef<Expr(const Expr&)> replace) : replace_(replace) {}

  Expr Apply(const Expr& e) {
    if (e.is_constant()) return e;
    if (e.kind() == Kind::kVar) return replace_(e);
    if (e.kind() == Kind::kSum) return ApplyToSum(e);
    if (const auto it = done_.find(e); it != done_.end()) return it->second;
    const Expr a = Apply(e.lhs()), b = Apply(e.rhs());
    Expr result = e.kind() == Kind::kFloorDiv ? FloorDiv(a, b)
                  : e.kind() == Kind::kMod    ? Mod(a, b)
                  : e.kind() == Kind::kMin    ? Min(a, b)
                                              : Max(a, b);
    done_.emplace(e, result);
    return result;
  }

 private:
  Expr ApplyToSum(const Expr& e) {
    Polynomial sum{{}, e.constant()};
    for (const Term& term : e.terms()) {
      Expr product = Apply(term.factors[0]);
      if (term.factors.size() == 1 && product.kind() == Kind::kVar) {
        sum.terms.push_back({term.coefficient, {std::move(product)}});
        continue;
      }
      product = product * term.coefficient;
      for (size_t i = 1; i < term.factors.size(); ++i) product = product * Apply(term.factors[i]);
      sum.Add(product);
    }
    return RecombineDivisions(ExprFactory::Sum(std::move(sum)));
  }

  absl::FunctionRef<Expr(const Expr&)> replace_;
  absl::flat_hash_map<Expr, Expr> done_;
};

void WalkOnce(const Expr& e, absl::FunctionRef<void(const Expr&)> visit,
              absl::flat_hash_set<Expr>& seen) {
  if (!seen.insert(e).second) return;
  if (e.is_binary()) {
    WalkOnce(e.lhs(), visit, seen);
    WalkOnce(e.rhs(), visit, seen);
  }
  for (const Term& term : e.terms()) {
    for (const Expr& factor : term.factors) WalkOnce(factor, visit, seen);
  }
  visit(e);
}

// Returns a bound on |e|, and raises `peak` to cover every step on the way.
double Magnitude(const Expr& e, absl::Span<const int64_t> symbols, double& peak) {
  double bound = std::abs(static_cast<double>(e.constant()));
  if (e.kind() == Kind::kVar) {
    const bool symbol = e.var().kind == VarKind::kSymbol;
    bound = std::abs(static_cast<double>(Evaluate(symbol ? e : e.limit(), symbols)));
    if (!symbol) bound = std::max(bound - 1, 0.0);
  } else if (e.kind() == Kind::kSum) {
    for (const Term& term : e.terms()) {
      double product = std::abs(static_cast<double>(term.coefficient));
      for (const Expr& factor : term.factors) {
        product *= std::max(Magnitude(factor, symbols, peak), 1.0);
      }
      bound += product;
    }
  } else if (!e.is_constant()) {
    const double a = Magnitude(e.lhs(), symbols, peak), b = Magnitude(e.rhs(), symbols, peak);
    bound = std::max(a, b);
    if (e.is_division() && e.rhs().min() >= 1) {
      const bool known = !e.rhs().Contains(VarKind::kAxis) && !e.rhs().Contains(VarKind::kValue);
      const int64_t least = known ? std::max<int64_t>(Evaluate(e.rhs(), symbols), 1) : 1;
      bound = e.kind() == Kind::kMod ? b : a / static_cast<double>(least) + 1;
      peak = std::max(peak, a + b);  // Rounding a negative quotient down may add the two.
    }
  }
  peak = std::max(peak, bound);
  return bound;
}

class Printer {
 public:
  explicit Printer(absl::Span<const std::string> names) : names_(names) {}

  std::string Print(const Expr& e) const {
    switch (e.kind()) {
      case Kind::kConstant: return absl::StrCat(e.constant());
      case Kind::kVar: return PrintVar(e.var());
      case Kind::kSum: return PrintSum(e);
      case Kind::kFloorDiv: return absl::StrCat(Operand(e.lhs()), "//", Operand(e.rhs()));
      case Kind::kMod: return absl::StrCat(Operand(e.lhs()), "%", Operand(e.rhs()));
      case Kind::kMin: return absl::StrCat("min(", Print(e.lhs()), ", ", Print(e.rhs()), ")");
      case Kind::kMax: return absl::StrCat("max(", Print(e.lhs()), ", ", Print(e.rhs()), ")");
    }
    return "";
  }

 private:
  std::string PrintVar(Var var) const {
    if (var.kind != VarKind::kSymbol) {
      return absl::StrCat(var.kind == VarKind::kAxis ? "i" : "v", var.index);
    }
    return var.index < std::ssize(names_) ? names_[var.index] : absl::StrCat("s", var.index);
  }

  std::string Operand(const Expr& e) const {
    const bool bare =
        e.is_constant() ? e.constant() >= 0 : e.kind() != Kind::kSum && !e.is_division();
    return bare ? Print(e) : absl::StrCat("(", Print(e), ")");
  }

  std::string PrintSum(const Expr& e) const {
    std::string text;
    auto append = [&](int64_t coefficient, absl::Span<const Expr> factors) {
      const bool negative = coefficient < 0;
      const uint64_t size = negative ? -static_cast<uint64_t>(coefficient) : coefficient;
      const bool lone = factors.size() == 1 && size == 1 && !(negative && text.empty());
      text += text.empty() ? (negative ? "-" : "") : (negative ? " - " : " + ");
      const char* separator = "";
      for (const Expr& factor : factors) {
        absl::StrAppend(&text, separator, lone ? Print(factor) : Operand(factor));
        separator = "*";
      }
      if (size != 1 || factors.empty()) absl::StrAppend(&text, separator, size);
    };
    for (const Term& term : e.terms()) append(term.coefficient, term.factors);
    if (e.constant() != 0) append(e.constant(), {});
    return text;
  }

  absl::Span<const std::string> names_;
};

}  // namespace

Expr Substitute(const Expr& e, absl::FunctionRef<Expr(const Expr&)> replace) {
  return Substituter(replace).Apply(e);
}

void Walk(const Expr& e, absl::FunctionRef<void(const Expr&)> visit) {
  if (e.is_constant() || e.kind() == Kind::kVar) return visit(e);
  absl::flat_hash_set<Expr> seen;
  WalkOnce(e, visit, seen);
}

int64_t Evaluate(const Expr& e, absl::FunctionRef<int64_t(Var)> value_of) {
  if (e.kind() == Kind::kVar) return value_of(e.var());
  if (!e.is_binary()) {
    int64_t sum = e.constant();
    for (const Term& term : e.terms()) {
      int64_t product = term.coefficient;
      for (const Expr& factor : term.factors) {
        product = WrappingMul(product, Evaluate(factor, value_of));
      }
      sum = WrappingAdd(sum, product);
    }
    return sum;
  }
  const int64_t a = Evaluate(e.lhs(), value_of), b = Evaluate(e.rhs(), value_of);
  switch (e.kind()) {
    case Kind::kFloorDiv: return FloorDivide(a, b);
    case Kind::kMod: return FloorModulo(a, b);
    case Kind::kMin: return std::min(a, b);
    default: return std::max(a, b);
  }
}

int64_t Evaluate(const Expr& e, absl::Span<const int64_t> symbols) {
  if (e.is_constant()) return e.constant();
  return Evaluate(e, [&](Var var) { return symbols[var.index]; });
}

int64_t MagnitudeBound(const Expr& e, absl::Span<const int64_t> symbols) {
  double peak = 0;
  Magnitude(e, symbols, peak);
  peak *= 1 + 1e-12;  // Covers rounding, which only begins at 2^53.
  return peak < 0x1p63 ? static_cast<int64_t>(peak) : kNoUpperBound;
}

std::string ToString(const Expr& e, absl::Span<const std::string> symbol_names) {
  return Printer(symbol_names).Print(e);
}

}  // namespace crossfuse
