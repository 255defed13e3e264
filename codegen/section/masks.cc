#include "crossfuse/section/masks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/section_builder.h"

namespace crossfuse {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLargestScore = kModerate * kModerate * 0x1p24;
constexpr size_t kMostCandidates = 8;

bool IsOp(const Instr& instr, Op op) { return instr.kind == Instr::Kind::kOp && instr.op == op; }

// A guess at what masks a term: a bool has this value there, or a float is -inf.
struct Candidate {
  int32_t value;
  bool truth = false;
  friend bool operator==(const Candidate&, const Candidate&) = default;
};

// Follows a masked term through the body. What it takes for granted on the way, it lists.
//
// A row's own maximum or sum counts as moderate and not zero. If it is neither, it spoils the terms
// that the row keeps just as it would the masked ones.
class Prover {
 public:
  Prover(const Section& section, const std::vector<bool>& staged, Candidate masked)
      : section_(section),
        staged_(staged),
        masked_(masked),
        terms_(section.body.size()),
        bounds_(section.body.size()) {}

  bool NoStageGains() {
    return std::ranges::all_of(section_.stages, [&](const Stage& stage) {
      const int32_t first = stage.operands[0], last = stage.operands.back();
      if (stage.kind == Stage::Kind::kRow) {
        const Term term = TermOf(first);
        if (stage.combiner == Combiner::kMin) return term == Term::kTrue;
        if (stage.combiner == Combiner::kSum) return term == Term::kZero;
        return stage.combiner == Combiner::kMax &&
               (term == Term::kMinusInfinity || term == Term::kFalse);
      }
      if (!(stage.axes & section_.inner_axes())) return true;
      const bool softmax = stage.kind == Stage::Kind::kSoftmaxDot;
      const auto [weight, value] = staged_[last] ? std::pair(last, first) : std::pair(first, last);
      operands.insert(value);
      return TermOf(weight) == (softmax ? Term::kMinusInfinity : Term::kZero);
    });
  }

  std::set<int32_t> operands, moderate, divisors;  // The first are the dots', and are moderate too.

 private:
  enum class Term : uint8_t { kUnknown, kMinusInfinity, kZero, kFalse, kTrue };

  Term TermOf(int32_t id) {
    if (!terms_[id]) terms_[id] = Derive(id);
    return *terms_[id];
  }

  Term Derive(int32_t id) {
    using enum Term;
    const Instr& instr = section_.body[id];
    if (instr.dtype == DType::kBool) return DeriveTruth(instr);
    if (!IsFloat(instr.dtype)) return kUnknown;
    if (id == masked_.value || ConstantOf(id) == -kInfinity) return kMinusInfinity;
    if (ConstantOf(id) == 0) return kZero;
    if (instr.kind != Instr::Kind::kOp) return kUnknown;
    const int32_t x = instr.operands[0], y = instr.operands.back();
    const auto when = [](bool holds, Term term) { return holds ? term : kUnknown; };
    const auto either = [&](auto holds) { return holds(x, y) || holds(y, x); };
    const auto stays_infinite = [&](int32_t a, int32_t b) {
      return TermOf(a) == kMinusInfinity && IsFinite(b);
    };
    const auto scaled_infinity = [&](int32_t a, int32_t b) {
      return TermOf(a) == kMinusInfinity && ConstantOf(b) > 0 && ConstantOf(b) < kInfinity;
    };
    switch (instr.op) {
      case Op::kCast: return when(IsFloat(section_.body[x].dtype), TermOf(x));
      case Op::kSelect:
        if (x == masked_.value) return TermOf(masked_.truth ? instr.operands[1] : y);
        return when(TermOf(instr.operands[1]) == TermOf(y), TermOf(y));
      case Op::kNeg: return when(TermOf(x) == kZero, kZero);
      case Op::kExp:
      case Op::kExp2: return when(TermOf(x) == kMinusInfinity, kZero);
      case Op::kAdd:
      case Op::kSub:
        if (TermOf(x) == kZero && TermOf(y) == kZero) return kZero;
        return when(instr.op == Op::kAdd ? either(stays_infinite) : stays_infinite(x, y),
                    kMinusInfinity);
      case Op::kMul:
      case Op::kFma: {
        const int32_t z = instr.operands[1];
        const auto vanishes = [&](int32_t a, int32_t b) {
          return TermOf(a) == kZero && IsFinite(b);
        };
        if (instr.op == Op::kMul && either(scaled_infinity)) return kMinusInfinity;
        return when(
            (vanishes(x, z) || vanishes(z, x)) && (instr.op == Op::kMul || TermOf(y) == kZero),
            kZero);
      }
      case Op::kDiv:
        if (scaled_infinity(x, y)) return kMinusInfinity;
        return when(TermOf(x) == kZero && IsDivisor(y), kZero);
      default: return kUnknown;
    }
  }

  // A softmax may ask whether all of its row is masked.
  Term DeriveTruth(const Instr& instr) {
    using enum Term;
    if (IsOp(instr, Op::kNot)) {
      const Term x = TermOf(instr.operands[0]);
      return x == kTrue ? kFalse : x == kFalse ? kTrue : kUnknown;
    }
    const auto is_infinite = [&](int32_t x) { return TermOf(x) == kMinusInfinity; };
    const bool compares = IsOp(instr, Op::kEq) || IsOp(instr, Op::kNe);
    if (!compares || !std::ranges::all_of(instr.operands, is_infinite)) return kUnknown;
    return instr.op == Op::kEq ? kTrue : kFalse;
  }

  // NaN if it is no constant.
  double ConstantOf(int32_t id) const {
    const Instr& instr = section_.body[id];
    return instr.kind == Instr::Kind::kConstant ? instr.literal.AsDouble() : std::nan("");
  }

  bool IsRowResult(int32_t id) const {
    const Instr& instr = section_.body[id];
    return instr.kind == Instr::Kind::kResult && !section_.stages[instr.ref].is_dot();
  }

  bool IsDivisor(int32_t id) {
    if (!staged_[id]) divisors.insert(id);
    return !staged_[id] || IsRowResult(id);
  }

  bool IsFinite(int32_t id) {
    if (!bounds_[id]) {
      const double bound = Bound(id);
      const double largest = section_.body[id].dtype == DType::kF16 ? 0x1p15 : 0x1p127;
      bounds_[id] = bound < largest ? bound : kInfinity;
    }
    return *bounds_[id] < kInfinity;
  }

  // Of its magnitude.
  double Bound(int32_t id) {
    const Instr& instr = section_.body[id];
    if (instr.kind == Instr::Kind::kConstant) return std::abs(ConstantOf(id));
    if (!IsFloat(instr.dtype)) return kInfinity;
    if (!staged_[id]) {
      moderate.insert(id);
      return kModerate;
    }
    if (instr.kind == Instr::Kind::kResult) {
      const std::vector<int32_t>& both = section_.stages[instr.ref].operands;
      if (!IsRowResult(id)) operands.insert(both.begin(), both.end());
      return kLargestScore;
    }
    const auto of = [&](int i) {
      return IsFinite(instr.operands[i]) ? bounds_[instr.operands[i]].value_or(0) : kInfinity;
    };
    if (instr.kind != Instr::Kind::kOp) return kInfinity;
    switch (instr.op) {
      case Op::kCast:
      case Op::kNeg:
      case Op::kAbs: return of(0);
      case Op::kTanh: return of(0) < kInfinity ? 1 : kInfinity;
      case Op::kSelect: return std::max(of(1), of(2));
      case Op::kAdd:
      case Op::kSub:
      case Op::kMin:
      case Op::kMax: return of(0) + of(1);
      case Op::kMul: return of(0) * of(1);
      case Op::kDiv:
        if (IsRowResult(instr.operands[1])) return of(0);
        return of(0) / std::abs(ConstantOf(instr.operands[1]));
      default: return kInfinity;
    }
  }

  const Section& section_;
  const std::vector<bool>& staged_;
  const Candidate masked_;
  std::vector<std::optional<Term>> terms_;
  std::vector<std::optional<double>> bounds_;
};

std::vector<Candidate> ListCandidates(const Section& section, const std::vector<bool>& staged) {
  const std::vector<Dependence> dependence = AnalyzeDependence(section);
  std::vector<Candidate> candidates;
  const auto add = [&](Candidate candidate) {
    const uint64_t axes = dependence[candidate.value].axes;
    if (!staged[candidate.value] && (axes & section.inner_axes()) &&
        !(axes & section.local_axes()) && std::ranges::count(candidates, candidate) == 0 &&
        candidates.size() < kMostCandidates) {
      candidates.push_back(candidate);
    }
  };
  for (size_t id = 0; id < section.body.size(); ++id) {
    const Instr& instr = section.body[id];
    if (!staged[id] || !IsFloat(instr.dtype)) continue;
    if (IsOp(instr, Op::kSelect)) {
      for (bool truth : {false, true}) add({instr.operands[0], truth});
    } else if (IsOp(instr, Op::kAdd)) {
      for (int32_t operand : instr.operands) add({operand});
    }
  }
  return candidates;
}

}  // namespace

std::optional<Mask> FindMask(Section& section) {
  std::vector<bool> staged;  // It needs the result of a stage.
  for (const Instr& instr : section.body) {
    bool own = instr.kind == Instr::Kind::kResult;
    ForEachInput(instr, [&](int32_t input) { own |= staged[input]; });
    staged.push_back(own);
  }
  SectionBuilder b(section);
  Mask mask;
  std::set<int32_t> operands;
  for (const Candidate& candidate : ListCandidates(section, staged)) {
    Prover prover(section, staged, candidate);
    if (!prover.NoStageGains()) continue;
    const auto wide = [&](int32_t x) { return b.Cast(x, ComputeType(b.TypeOf(x))); };
    int32_t masked = wide(candidate.value);
    if (IsFloat(b.TypeOf(masked))) {
      masked = b.Apply(Op::kEq, {masked, b.ConstantLike(masked, -kInfinity)});
    } else if (!candidate.truth) {
      masked = b.Apply(Op::kNot, {masked});
    }
    for (int32_t x : prover.moderate) {
      const int32_t size = b.Apply(Op::kAbs, {wide(x)});
      masked =
          b.Apply(Op::kAnd, {masked, b.Apply(Op::kLt, {size, b.ConstantLike(size, kModerate)})});
    }
    for (int32_t x : prover.divisors) {
      const int32_t size = b.Apply(Op::kAbs, {wide(x)});
      masked = b.Apply(Op::kAnd, {masked, b.Apply(Op::kLt, {b.ConstantLike(size, 0), size})});
    }
    const int32_t live = b.Apply(Op::kNot, {masked});
    mask.live = mask.live < 0 ? live : b.Apply(Op::kAnd, {mask.live, live});
    operands.merge(prover.operands);
  }
  mask.moderate.assign(operands.begin(), operands.end());
  return mask.live < 0 ? std::nullopt : std::optional(mask);
}

}  // namespace crossfuse
