#include "tile/rewriter.h"

#include <array>
#include <map>
#include <numeric>
#include <utility>

namespace crossfuse::tile {

Rewriter::Rewriter(const Section& from, std::vector<Expr> extents, int parallel,
                   std::vector<int> axes)
    : from(from),
      to{.extents = std::move(extents), .parallel = parallel},
      axes_(std::move(axes)),
      copies_(from.body.size(), -1) {}

Rewriter::Rewriter(const Section& from)
    : Rewriter(from, from.extents, from.parallel, std::vector<int>(from.rank())) {
  std::iota(axes_.begin(), axes_.end(), 0);
}

int32_t Rewriter::Copy(int32_t id) {
  if (copies_[id] >= 0) return copies_[id];
  if (const std::optional<int32_t> other = replace ? replace(id) : std::nullopt) {
    return copies_[id] = *other;
  }
  Instr instr = from.body[id];
  if (instr.kind == Instr::Kind::kResult) {
    const Stage& stage = from.stages[instr.ref];
    return copies_[id] = Reduce(stage.combiner, Copy(stage.operands[0]), stage.kind);
  }
  for (int32_t& operand : instr.operands) operand = Copy(operand);
  instr.index = Map(instr.index);
  instr.guard = Map(instr.guard);
  return copies_[id] = Add(std::move(instr));
}

void Rewriter::Copy(const Store& store, Store::Scope scope) {
  Store copy = store;
  copy.scope = scope;
  copy.value = Copy(store.value);
  copy.index = Map(store.index);
  copy.guard = Map(store.guard);
  to.stores.push_back(std::move(copy));
}

Expr Rewriter::Map(const Expr& e) {
  if (e.is_constant()) return e;
  return Substitute(e, [&](const Expr& variable) -> Expr {
    const auto [kind, index] = variable.var();
    if (kind == VarKind::kAxis) return axes_[index] < 0 ? Expr(0) : to.axis(axes_[index]);
    return kind == VarKind::kValue ? Expr::Value(Copy(index), variable.limit()) : variable;
  });
}

Guard Rewriter::Map(const Guard& guard) {
  Guard mapped;
  for (const Expr& condition : guard) mapped.push_back(Map(condition));
  return mapped;
}

int32_t Rewriter::Add(Instr instr) {
  to.body.push_back(std::move(instr));
  return static_cast<int32_t>(to.body.size()) - 1;
}

int32_t Rewriter::Apply(Op op, std::vector<int32_t> operands) {
  const DType dtype = op >= Op::kEq && op <= Op::kLe ? DType::kBool : TypeOf(operands.back());
  return Add({.kind = Instr::Kind::kOp, .dtype = dtype, .op = op, .operands = std::move(operands)});
}

int32_t Rewriter::Cast(int32_t x, DType dtype) {
  if (TypeOf(x) == dtype) return x;
  return Add({.kind = Instr::Kind::kOp, .dtype = dtype, .op = Op::kCast, .operands = {x}});
}

int32_t Rewriter::Constant(Literal literal) {
  return Add({.kind = Instr::Kind::kConstant, .dtype = literal.dtype, .literal = literal});
}

int32_t Rewriter::Load(int buffer, DType dtype, const Expr& index) {
  return Add({.kind = Instr::Kind::kLoad, .dtype = dtype, .ref = buffer, .index = index});
}

int32_t Rewriter::Reduce(Combiner combiner, int32_t x, Stage::Kind kind) {
  to.stages.push_back({kind, combiner, {x}});
  return Add({.kind = Instr::Kind::kResult,
              .dtype = TypeOf(x),
              .ref = static_cast<int32_t>(to.stages.size()) - 1});
}

namespace {

class Lowering : public Rewriter {
 public:
  Lowering(const Section& section, bool wide_indices, bool fast)
      : Rewriter(section), wide_(wide_indices), fast_(fast) {
    replace = [this](int32_t id) { return Replace(id); };
  }

 private:
  using Results = std::array<int32_t, 2>;

  int32_t Number(int32_t like, double value) {
    return Constant(Literal::FromDouble(TypeOf(like), value));
  }
  int32_t Index(const Expr& e, DType dtype) {
    return Add({.kind = Instr::Kind::kIndex, .dtype = dtype, .index = e});
  }

  std::optional<int32_t> Replace(int32_t id) {
    const Instr& instr = from.body[id];
    if (instr.kind == Instr::Kind::kResult) {
      const Stage& stage = from.stages[instr.ref];
      if (stage.combiner <= Combiner::kMax) return std::nullopt;
      if (!results_.contains(instr.ref)) {
        results_[instr.ref] =
            stage.combiner == Combiner::kMoments ? Moments(stage) : Extreme(stage);
      }
      return results_[instr.ref][instr.result];
    }
    if (instr.kind == Instr::Kind::kTest && !wide_) {
      std::optional<int32_t> all;
      for (const Expr& condition : instr.guard) {
        const int32_t value = Position(condition);
        const int32_t holds = Apply(Op::kLe, {Number(value, 0), value});
        all = all ? Apply(Op::kAnd, {*all, holds}) : holds;
      }
      return all;
    }
    if (instr.kind == Instr::Kind::kIndex && !wide_) {
      return Cast(Position(instr.index), instr.dtype);
    }
    if (instr.kind != Instr::Kind::kOp) return std::nullopt;
    const int32_t a = instr.operands.front(), b = instr.operands.back();
    if (instr.op == Op::kCast && Narrow(a)) return Cast(*Narrow(a), instr.dtype);
    if (instr.op >= Op::kEq && instr.op <= Op::kLe) {
      if (!IsPosition(a) && !IsPosition(b) && !(Narrow(a) && Narrow(b))) return std::nullopt;
      return Apply(instr.op, {Clamped(a), Clamped(b)});
    }
    if (instr.op == Op::kPhilox && IsPosition(b) && IsNonNegative(from.body[b].index)) {
      return Philox(Copy(a), *Narrow(b));
    }
    if (instr.op == Op::kFma && fast_) {
      return Apply(Op::kAdd, {Apply(Op::kMul, {Copy(a), Copy(instr.operands[1])}), Copy(b)});
    }
    if (instr.dtype != DType::kF32) return std::nullopt;
    if (instr.op == Op::kTanh) return Tanh(Copy(a));
    if (instr.op == Op::kErf) return Erf(Copy(a));
    if (instr.op != Op::kRsqrt) return std::nullopt;
    return Apply(Op::kDiv, {Number(Copy(a), 1), Apply(Op::kSqrt, {Copy(a)})});
  }

  // An index as i32 ops on its axes, each of which the emitter computes in its own shape.
  int32_t Position(const Expr& e) {
    for (const auto& [known, id] : positions_) {
      if (known == e) return id;
    }
    int32_t result = -1;
    if (e.axes() != 0 && e.kind() == Expr::Kind::kSum) {
      for (const Term& term : e.terms()) {
        int32_t product = Position(term.factors[0]);
        for (const Expr& factor : absl::MakeSpan(term.factors).subspan(1)) {
          product = Apply(Op::kMul, {product, Position(factor)});
        }
        if (term.coefficient != 1) product = Apply(Op::kMul, {product, Position(term.coefficient)});
        result = result < 0 ? product : Apply(Op::kAdd, {result, product});
      }
      if (e.constant() != 0) result = Apply(Op::kAdd, {result, Position(e.constant())});
    } else if (e.kind() == Expr::Kind::kMin || e.kind() == Expr::Kind::kMax) {
      result = Apply(e.kind() == Expr::Kind::kMin ? Op::kMin : Op::kMax,
                     {Position(e.lhs()), Position(e.rhs())});
    } else {
      result = Index(Map(e), DType::kI32);
    }
    positions_.emplace_back(e, result);
    return result;
  }

  // An i32 with the value of this old i64, if it is known to fit.
  std::optional<int32_t> Narrow(int32_t id) {
    const Instr& instr = from.body[id];
    if (instr.dtype != DType::kI64) return std::nullopt;
    if (const auto known = narrow_.find(id); known != narrow_.end()) return known->second;
    std::optional<int32_t> result;
    if (instr.kind == Instr::Kind::kIndex && !wide_) result = Position(instr.index);
    if (instr.kind == Instr::Kind::kConstant && std::in_range<int32_t>(instr.literal.AsInt())) {
      result = Constant(instr.literal.CastTo(DType::kI32));
    }
    if (instr.kind == Instr::Kind::kOp && instr.op == Op::kCast &&
        from.body[instr.operands[0]].dtype <= DType::kI32) {
      result = Cast(Copy(instr.operands[0]), DType::kI32);
    }
    return narrow_[id] = result;
  }

  // Whether an old i64 is an index, and so lies strictly inside the range of i32.
  bool IsPosition(int32_t id) { return from.body[id].kind == Instr::Kind::kIndex && Narrow(id); }

  // An i32 that compares with any position as this old i64 does.
  int32_t Clamped(int32_t id) {
    if (Narrow(id)) return *Narrow(id);
    const int32_t x = Copy(id), low = Apply(Op::kMax, {x, Number(x, INT32_MIN)});
    return Cast(Apply(Op::kMin, {low, Number(x, INT32_MAX)}), DType::kI32);
  }

  int32_t Philox(int32_t seed, int32_t position) {
    const auto with = [&](Op op, int32_t x, int64_t y) {
      return Apply(op, {x, Constant(Literal::FromInt(TypeOf(x), y))});
    };
    const auto low = [&](int32_t x) { return with(Op::kAnd, x, 0xffff); };
    const auto high = [&](int32_t x) { return low(with(Op::kShr, x, 16)); };
    // The high word of the unsigned x * m, from products of halves, mixed with two other words.
    const auto mix = [&](int32_t x, int64_t m, int32_t other, int32_t key) {
      const int32_t x0 = low(x), x1 = high(x);
      const int32_t u =
          Apply(Op::kAdd, {with(Op::kMul, x0, m >> 16), high(with(Op::kMul, x0, m & 0xffff))});
      const int32_t v = Apply(Op::kAdd, {with(Op::kMul, x1, m & 0xffff), low(u)});
      const int32_t top =
          Apply(Op::kAdd, {with(Op::kMul, x1, m >> 16), Apply(Op::kAdd, {high(u), high(v)})});
      return Apply(Op::kXor, {top, Apply(Op::kXor, {other, key})});
    };
    constexpr int64_t kFirst = 0xd2511f53, kSecond = 0xcd9e8d57;
    const int32_t zero = Number(position, 0), key0 = Cast(seed, DType::kI32);
    const int32_t key1 = Cast(with(Op::kShr, seed, 32), DType::kI32);
    std::array<int32_t, 4> c = {with(Op::kShr, position, 2), zero, zero, zero};
    for (int64_t round = 0; round < 10; ++round) {
      c = {mix(c[2], kSecond, c[1], with(Op::kAdd, key0, round * 0x9e3779b9)),
           with(Op::kMul, c[2], kSecond),
           mix(c[0], kFirst, c[3], with(Op::kAdd, key1, round * 0xbb67ae85)),
           with(Op::kMul, c[0], kFirst)};
    }
    const auto bit = [&](int64_t mask) {
      return Cast(with(Op::kAnd, position, mask), DType::kBool);
    };
    const int32_t odd = bit(1);
    return Apply(Op::kSelect, {bit(2), Apply(Op::kSelect, {odd, c[3], c[2]}),
                               Apply(Op::kSelect, {odd, c[1], c[0]})});
  }

  // The corrected two-pass method, in which equal values give exactly their value and 0.
  Results Moments(const Stage& stage) {
    const int32_t x = Copy(stage.operands[0]);
    const int32_t count = Cast(Index(from.columns(), DType::kI64), TypeOf(x));
    const int32_t guess = Apply(Op::kDiv, {Reduce(Combiner::kSum, x), count});
    const int32_t offset = Apply(Op::kSub, {x, guess});
    const int32_t total = Reduce(Combiner::kSum, offset);
    const int32_t squares = Reduce(Combiner::kSum, Apply(Op::kMul, {offset, offset}));
    const int32_t error = Apply(Op::kDiv, {total, Apply(Op::kMax, {count, Number(x, 1)})});
    const int32_t m2 = Apply(Op::kSub, {squares, Apply(Op::kMul, {total, error})});
    return {Apply(Op::kAdd, {guess, error}), Apply(Op::kMax, {m2, Number(x, 0)})};
  }

  // The extreme, and then the least position that holds it.
  Results Extreme(const Stage& stage) {
    const int32_t x = Copy(stage.operands[0]);
    const int32_t best =
        Reduce(stage.combiner == Combiner::kArgMin ? Combiner::kMin : Combiner::kMax, x);
    int32_t wins = Apply(Op::kEq, {x, best});
    if (IsFloat(TypeOf(x))) wins = Apply(Op::kOr, {wins, Apply(Op::kNe, {x, x})});
    const std::optional<int32_t> narrow = Narrow(stage.operands[1]);
    const int32_t position = narrow ? *narrow : Copy(stage.operands[1]);
    const int32_t none = Constant(Literal::Highest(TypeOf(position)));
    const int32_t first = Reduce(Combiner::kMin, Apply(Op::kSelect, {wins, position, none}));
    const int32_t found = Apply(Op::kNe, {first, none});
    return {best, Cast(Apply(Op::kSelect, {found, first, Number(first, 0)}), DType::kI64)};
  }

  // The polynomials are least-squares fits at Chebyshev nodes, from the lowest power. They need no
  // fused multiply-add.
  int32_t Horner(int32_t x, std::vector<double> coefficients) {
    int32_t sum = Number(x, coefficients.back());
    for (coefficients.pop_back(); !coefficients.empty(); coefficients.pop_back()) {
      sum = Apply(Op::kAdd, {Apply(Op::kMul, {x, sum}), Number(x, coefficients.back())});
    }
    return sum;
  }

  // a + a * correction below `limit`, and 1 - rest from there on, with the sign of x.
  int32_t Saturating(int32_t x, int32_t a, double limit, int32_t correction, int32_t rest) {
    const int32_t near = Apply(Op::kAdd, {a, Apply(Op::kMul, {a, correction})});
    const int32_t far = Apply(Op::kSub, {Number(x, 1), rest});
    const int32_t is_near = Apply(Op::kLt, {a, Number(x, limit)});
    return Apply(Op::kCopysign, {Apply(Op::kSelect, {is_near, near, far}), x});
  }

  int32_t Tanh(int32_t x) {
    const int32_t a = Apply(Op::kAbs, {x}), square = Apply(Op::kMul, {a, a});
    const int32_t series = Horner(square, {-0.333333194, 0.133327857, -0.0538994446, 0.0214742552,
                                           -0.00769126322, 0.00175654714});
    const int32_t grown =
        Apply(Op::kAdd, {Apply(Op::kExp, {Apply(Op::kAdd, {a, a})}), Number(x, 1)});
    const int32_t rest = Apply(Op::kDiv, {Number(x, 2), grown});
    return Saturating(x, a, 0.75, Apply(Op::kMul, {square, series}), rest);
  }

  int32_t Erf(int32_t x) {
    const int32_t a = Apply(Op::kMin, {Apply(Op::kAbs, {x}), Number(x, 4)});
    const int32_t series =
        Horner(Apply(Op::kMul, {a, a}), {0.128379166, -0.376126289, 0.112836182, -0.0268551242,
                                         0.0051907259, -0.000803065428, 7.91990169e-05});
    const int32_t log_erfc =
        Horner(Apply(Op::kAdd, {a, Number(x, -1)}),
               {-1.84960556, -2.63896585, -0.843121886, -0.0415101089, 0.00995500572,
                -0.00193389598, 0.000257744658, -1.67911367e-05});
    return Saturating(x, a, 1, series, Apply(Op::kExp, {log_erfc}));
  }

  bool wide_, fast_;
  std::map<int32_t, Results> results_;
  std::map<int32_t, std::optional<int32_t>> narrow_;
  std::vector<std::pair<Expr, int32_t>> positions_;
};

}  // namespace

Section Lower(const Section& section, bool wide_indices, bool fast) {
  Lowering lowering(section, wide_indices, fast);
  for (const Store& store : section.stores) lowering.Copy(store, store.scope);
  return std::move(lowering.to);
}

}  // namespace crossfuse::tile
