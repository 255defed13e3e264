#include "simt/index_emitter.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace crossfuse::simt {
namespace {

bool IsUniform(const Expr& e) { return e.axes() == 0 && !e.Contains(VarKind::kValue); }

}  // namespace

std::string IndexEmitter::Emit(const Expr& e, absl::FunctionRef<std::string(Var)> name_of) {
  if (IsUniform(e)) return Uniform(e);
  switch (e.kind()) {
    case Expr::Kind::kVar: return name_of(e.var());
    case Expr::Kind::kFloorDiv:
    case Expr::Kind::kMod: return EmitDivision(e, name_of);
    case Expr::Kind::kMin:
    case Expr::Kind::kMax: {
      const std::string a = Emit(e.lhs(), name_of);
      const std::string b = Emit(e.rhs(), name_of);
      return Let(Signed(a), e.kind() == Expr::Kind::kMin ? " < " : " > ", Signed(b), " ? ", a,
                 " : ", b);
    }
    default: break;
  }
  // The host multiplies and adds whatever is the same for all threads.
  Expr offset = e.constant();
  std::vector<std::string> terms;
  for (const Term& term : e.terms()) {
    Expr scale = term.coefficient;
    std::vector<std::string> factors;
    for (const Expr& factor : term.factors) {
      if (IsUniform(factor)) {
        scale = scale * factor;
      } else {
        factors.push_back(Emit(factor, name_of));
      }
    }
    if (factors.empty()) {
      offset = offset + scale;
      continue;
    }
    if (scale != 1) factors.push_back(Uniform(scale));
    terms.push_back(absl::StrJoin(factors, " * "));
  }
  if (offset != 0) terms.push_back(Uniform(offset));
  return Let(absl::StrJoin(terms, " + "));
}

std::string IndexEmitter::Quotient(const std::string& value, const Expr& divisor) {
  if (divisor.is_constant()) {
    // A divisor that is 0, or too large for the type, belongs to an empty grid.
    const int64_t largest = wide_ ? kNoUpperBound : 0x7fffffff;
    const int64_t constant = std::clamp<int64_t>(divisor.constant(), 1, largest);
    return constant == 1 ? value : Let(value, " / ", Uniform(constant));
  }
  using Kind = simt::Uniform::Kind;
  const std::string multiplier = resources_.Parameter({Kind::kMultiplier, wide_, divisor});
  const std::string shift = resources_.Parameter({Kind::kShift, false, divisor});
  return Let("(", Call(absl::StrCat("xf_mulhi_", type()), value, multiplier), " + ", value, ") >> ",
             shift);
}

std::pair<std::string, std::string> IndexEmitter::DivMod(const std::string& value,
                                                         const Expr& divisor) {
  const std::string quotient = Quotient(value, divisor);
  return {quotient, Let(value, " - ", quotient, " * ", Uniform(divisor))};
}

std::string IndexEmitter::EmitDivision(const Expr& e, absl::FunctionRef<std::string(Var)> name_of) {
  const std::string a = Emit(e.lhs(), name_of);
  const auto divide = [&](const std::string& value) {
    if (IsUniform(e.rhs())) return Quotient(value, e.rhs());
    const std::string b = Emit(e.rhs(), name_of);
    return Let(value, " / (", b, " == 0 ? 1 : ", b, ")");
  };
  std::string quotient;
  if (IsNonNegative(e.lhs())) {
    quotient = divide(a);
  } else {
    // Below zero, floor(a / b) is ~(~a / b).
    const std::string sign = Let("(", type(), ")(", Signed(a), " >> ", wide_ ? 63 : 31, ")");
    quotient = Let(divide(Let(a, " ^ ", sign)), " ^ ", sign);
  }
  if (e.kind() == Expr::Kind::kFloorDiv) return quotient;
  return Let(a, " - ", quotient, " * ", Emit(e.rhs(), name_of));
}

}  // namespace crossfuse::simt
