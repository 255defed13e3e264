#include "tile/legalize.h"

#include <array>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "crossfuse/section/moments.h"

namespace crossfuse::tile {
namespace {

class Legalizer : public SectionRewriter {
 public:
  Legalizer(const Section& from, Section& to, bool wide_positions, bool fast)
      : SectionRewriter(from, to), wide_(wide_positions), fast_(fast) {
    replace = [this](int32_t id) { return Replace(id); };
    replace_stage = [this](const Stage& stage) { return ReplaceStage(stage); };
  }

 private:
  std::optional<Results> ReplaceStage(const Stage& stage) {
    const int32_t x = Copy(stage.operands[0]);
    switch (stage.combiner) {
      case Combiner::kSum:
      case Combiner::kProd:
      case Combiner::kMin:
      case Combiner::kMax: break;
      case Combiner::kArgMin: return FindExtreme(Combiner::kMin, x, stage.operands[1]);
      case Combiner::kArgMax: return FindExtreme(Combiner::kMax, x, stage.operands[1]);
      // With no doubles to sum in, the origin has to be the mean itself.
      case Combiner::kMoments: return ExpandMoments(*this, x, TypeOf(x));
    }
    return std::nullopt;
  }

  std::optional<int32_t> Replace(int32_t id) {
    const Instr& instr = from().body[id];
    if (instr.kind == Instr::Kind::kTest && !wide_) {
      std::optional<int32_t> all;
      for (const Expr& condition : instr.guard) {
        const int32_t value = Position(condition);
        const int32_t holds = Apply(Op::kLe, {ConstantLike(value, 0), value});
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
    if (IsComparison(instr.op)) {
      if (!IsPosition(a) && !IsPosition(b) && !(Narrow(a) && Narrow(b))) return std::nullopt;
      return Apply(instr.op, {Clamped(a), Clamped(b)});
    }
    if (instr.op == Op::kPhilox && IsPosition(b) && IsNonNegative(from().body[b].index)) {
      return Philox(Copy(a), *Narrow(b));
    }
    if (instr.op == Op::kFma && fast_) {
      return Apply(Op::kAdd, {Apply(Op::kMul, {Copy(a), Copy(instr.operands[1])}), Copy(b)});
    }
    if (instr.dtype != DType::kF32) return std::nullopt;
    if (instr.op == Op::kTanh) return Tanh(Copy(a));
    if (instr.op == Op::kErf) return Erf(Copy(a));
    if (instr.op != Op::kRsqrt) return std::nullopt;
    return Apply(Op::kDiv, {ConstantLike(Copy(a), 1), Apply(Op::kSqrt, {Copy(a)})});
  }

  // An index as i32 ops on its axes, each of which the emitter computes in its own shape.
  int32_t Position(const Expr& e) {
    if (const auto known = positions_.find(e); known != positions_.end()) return known->second;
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
    return positions_[e] = result;
  }

  // An i32 with the value of this old i64, if it is known to fit.
  std::optional<int32_t> Narrow(int32_t id) {
    const Instr& instr = from().body[id];
    if (instr.dtype != DType::kI64) return std::nullopt;
    if (const auto known = narrow_.find(id); known != narrow_.end()) return known->second;
    std::optional<int32_t> result;
    if (instr.kind == Instr::Kind::kIndex && !wide_) result = Position(instr.index);
    if (instr.kind == Instr::Kind::kConstant && std::in_range<int32_t>(instr.literal.AsInt())) {
      result = Constant(instr.literal.CastTo(DType::kI32));
    }
    if (instr.kind == Instr::Kind::kOp && instr.op == Op::kCast) {
      const DType source = from().body[instr.operands[0]].dtype;
      if (!IsFloat(source) && BitWidth(source) <= 32) {
        result = Cast(Copy(instr.operands[0]), DType::kI32);
      }
    }
    return narrow_[id] = result;
  }

  // Whether an old i64 is an index, and so lies strictly inside the range of i32.
  bool IsPosition(int32_t id) { return from().body[id].kind == Instr::Kind::kIndex && Narrow(id); }

  // An i32 that compares with any position as this old i64 does.
  int32_t Clamped(int32_t id) {
    if (Narrow(id)) return *Narrow(id);
    const int32_t x = Copy(id), low = Apply(Op::kMax, {x, ConstantLike(x, INT32_MIN)});
    return Cast(Apply(Op::kMin, {low, ConstantLike(x, INT32_MAX)}), DType::kI32);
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
    const int32_t zero = ConstantLike(position, 0), key0 = Cast(seed, DType::kI32);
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

  // The extreme, and then the least position that holds it.
  Results FindExtreme(Combiner combiner, int32_t x, int32_t old_position) {
    const int32_t best = Reduce(combiner, {x});
    int32_t wins = Apply(Op::kEq, {x, best});
    if (IsFloat(TypeOf(x))) wins = Apply(Op::kOr, {wins, Apply(Op::kNe, {x, x})});
    const std::optional<int32_t> narrow = Narrow(old_position);
    const int32_t position = narrow ? *narrow : Copy(old_position);
    const int32_t none = Constant(Literal::Highest(TypeOf(position)));
    const int32_t first = Reduce(Combiner::kMin, {Apply(Op::kSelect, {wins, position, none})});
    const int32_t found = Apply(Op::kNe, {first, none});
    return {best, Cast(Apply(Op::kSelect, {found, first, ConstantLike(first, 0)}), DType::kI64)};
  }

  // The polynomials are least-squares fits at Chebyshev nodes, from the lowest power. They need no
  // fused multiply-add.
  int32_t Horner(int32_t x, std::vector<double> coefficients) {
    int32_t sum = ConstantLike(x, coefficients.back());
    for (coefficients.pop_back(); !coefficients.empty(); coefficients.pop_back()) {
      sum = Apply(Op::kAdd, {Apply(Op::kMul, {x, sum}), ConstantLike(x, coefficients.back())});
    }
    return sum;
  }

  // a + a * correction below `limit`, and 1 - rest from there on, with the sign of x.
  int32_t Saturating(int32_t x, int32_t a, double limit, int32_t correction, int32_t rest) {
    const int32_t near = Apply(Op::kAdd, {a, Apply(Op::kMul, {a, correction})});
    const int32_t far = Apply(Op::kSub, {ConstantLike(x, 1), rest});
    const int32_t is_near = Apply(Op::kLt, {a, ConstantLike(x, limit)});
    return Apply(Op::kCopysign, {Apply(Op::kSelect, {is_near, near, far}), x});
  }

  int32_t Tanh(int32_t x) {
    const int32_t a = Apply(Op::kAbs, {x}), square = Apply(Op::kMul, {a, a});
    const int32_t series = Horner(square, {-0.333333194, 0.133327857, -0.0538994446, 0.0214742552,
                                           -0.00769126322, 0.00175654714});
    const int32_t grown =
        Apply(Op::kAdd, {Apply(Op::kExp, {Apply(Op::kAdd, {a, a})}), ConstantLike(x, 1)});
    const int32_t rest = Apply(Op::kDiv, {ConstantLike(x, 2), grown});
    return Saturating(x, a, 0.75, Apply(Op::kMul, {square, series}), rest);
  }

  int32_t Erf(int32_t x) {
    const int32_t a = Apply(Op::kMin, {Apply(Op::kAbs, {x}), ConstantLike(x, 4)});
    const int32_t series =
        Horner(Apply(Op::kMul, {a, a}), {0.128379166, -0.376126289, 0.112836182, -0.0268551242,
                                         0.0051907259, -0.000803065428, 7.91990169e-05});
    const int32_t log_erfc =
        Horner(Apply(Op::kAdd, {a, ConstantLike(x, -1)}),
               {-1.84960556, -2.63896585, -0.843121886, -0.0415101089, 0.00995500572,
                -0.00193389598, 0.000257744658, -1.67911367e-05});
    return Saturating(x, a, 1, series, Apply(Op::kExp, {log_erfc}));
  }

  bool wide_, fast_;
  absl::flat_hash_map<int32_t, std::optional<int32_t>> narrow_;
  absl::flat_hash_map<Expr, int32_t> positions_;
};

}  // namespace

Section Legalize(const Section& section, bool wide_positions, bool fast) {
  Section legal;
  Legalizer legalizer(section, legal, wide_positions, fast);
  for (const Store& store : section.stores) legalizer.Copy(store);
  return legal;
}

}  // namespace crossfuse::tile
