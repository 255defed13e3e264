#include "compiler/lower/body_builder.h"

#include <algorithm>
#include <cmath>

#include "crossfuse/device_api/analysis.h"

namespace crossfuse {

using Kind = Instr::Kind;

namespace {

constexpr int kMaxFoldedComplexity = 48;

std::optional<Expr> Calculate(Op op, const Expr& a, const Expr& b) {
  const bool natural = a.min() >= 0 && b.min() >= 1;
  switch (op) {
    case Op::kAdd: return a + b;
    case Op::kSub: return a - b;
    case Op::kMul: return a * b;
    case Op::kNeg: return -a;
    case Op::kMin: return Min(a, b);
    case Op::kMax: return Max(a, b);
    case Op::kDiv: return natural ? std::optional(FloorDiv(a, b)) : std::nullopt;
    case Op::kRem: return natural ? std::optional(Mod(a, b)) : std::nullopt;
    default: return std::nullopt;
  }
}

}  // namespace

int32_t BodyBuilder::Add(Instr instr) {
  bool checked = instr.kind == Kind::kCheckIndex ||
                 (instr.kind == Kind::kOp && CanFault(instr.op, instr.dtype) &&
                  ranges_[instr.operands[1]].min < 1);
  if (checked && (instr.kind == Kind::kCheckIndex || ranges_[instr.operands[1]].max >= 0)) {
    instr.tag = tag_;
  }
  auto inherit = [&](int32_t input) { checked |= checked_[input]; };
  ForEachInput(instr, inherit);
  const Stage* stage = instr.kind == Kind::kResult ? &section_.stages[instr.ref] : nullptr;
  if (stage) inherit(stage->operands[0]);
  if (stage && stage->is_dot()) inherit(stage->operands[1]);
  const ValueRange range = RangeOf(instr, section_, ranges_);
  if (range.min == range.max && !checked && instr.kind != Kind::kConstant)
    return Constant(Literal::FromInt(instr.dtype, range.min));

  const auto [it, fresh] =
      numbers_.try_emplace(Key(instr.kind, instr.dtype, instr.op, instr.operands, instr.ref,
                               instr.result, instr.literal.bits, instr.index, instr.guard),
                           static_cast<int32_t>(section_.body.size()));
  if (!fresh) {
    section_.body[it->second].tag = std::min(section_.body[it->second].tag, instr.tag);
    return it->second;
  }
  uint64_t axes = instr.index.axes();
  for (const Expr& condition : instr.guard) axes |= condition.axes();
  ForEachInput(instr, [&](int32_t input) { axes |= axes_[input]; });
  if (stage && stage->is_dot()) {
    axes = (axes_[stage->operands[0]] | axes_[stage->operands[1]]) & ~stage->axes;
  } else if (stage && stage->kind == Stage::Kind::kSort) {
    axes = section_.parallel_axes() | instr.index.axes();
  } else if (stage) {
    const Stage::Kind over = stage->kind;
    axes = (over == Stage::Kind::kColumn ? 0 : section_.parallel_axes()) |
           (over == Stage::Kind::kRow ? 0 : section_.inner_axes());
  }
  axes_.push_back(axes);
  ranges_.push_back(range);
  checked_.push_back(checked);
  section_.body.push_back(std::move(instr));
  return it->second;
}

std::optional<Expr> BodyBuilder::IndexOf(int32_t x) const {
  const Instr& instr = section_.body[x];
  if (instr.dtype != DType::kI64 || checked_[x]) return std::nullopt;
  if (instr.kind == Kind::kConstant) return instr.literal.AsInt();
  return instr.kind == Kind::kIndex ? std::optional(instr.index) : std::nullopt;
}

std::optional<Literal> BodyBuilder::LiteralOf(int32_t x) const {
  const Instr& instr = section_.body[x];
  return instr.kind == Kind::kConstant ? std::optional(instr.literal) : std::nullopt;
}

// Whether rounding the f32 value to `narrow` is known to change nothing.
bool BodyBuilder::IsExactIn(int32_t x, DType narrow) const {
  if (const auto literal = LiteralOf(x))
    return literal->CastTo(narrow).CastTo(literal->dtype) == *literal;
  const Instr& instr = section_.body[x];
  if (instr.kind != Kind::kOp) return false;
  if (instr.op == Op::kCast) return TypeOf(instr.operands[0]) == narrow;
  // Operands are looked at one level deep, which keeps a long chain linear.
  return Info(instr.op).op_class == OpClass::kExact &&
         std::ranges::all_of(instr.operands, [&](int32_t operand) {
           const Instr& inner = section_.body[operand];
           return (inner.kind != Kind::kOp || inner.op == Op::kCast) && IsExactIn(operand, narrow);
         });
}

int32_t BodyBuilder::Cast(int32_t x, DType dtype) {
  const DType from = TypeOf(x);
  if (from == dtype) return x;
  if (const auto literal = LiteralOf(x)) return Constant(literal->CastTo(dtype));
  if (const auto index = IndexOf(x); index && dtype == DType::kI32) return Index(*index, dtype);
  if (const Instr& inner = section_.body[x];
      inner.kind == Kind::kOp && inner.op == Op::kCast && IsInteger(from)) {
    const int32_t original = inner.operands[0];
    if (IsInteger(TypeOf(original)) && ranges_[original].FitsIn(from)) return Cast(original, dtype);
  }
  const bool narrow = ComputeType(from) != from || ComputeType(dtype) != dtype;
  if (narrow && from != DType::kF32 && dtype != DType::kF32)
    return Cast(Cast(x, DType::kF32), dtype);
  // A cast undoes another only if the first lost nothing.
  if (const Instr& inner = section_.body[x];
      narrow && inner.kind == Kind::kOp && inner.op == Op::kCast) {
    const int32_t original = inner.operands[0];
    if (TypeOf(original) == dtype && (from == DType::kF32 || IsExactIn(original, from))) {
      return original;
    }
  }
  return Add({.kind = Kind::kOp, .dtype = dtype, .op = Op::kCast, .operands = {x}});
}

// Only rewrites that hold for NaN, infinities and signed zeros.
std::optional<int32_t> BodyBuilder::Fold(Op op, const std::vector<int32_t>& operands, DType dtype) {
  const std::optional<Literal> right = operands.size() > 1 ? LiteralOf(operands[1]) : std::nullopt;
  if (op == Op::kSelect) {
    if (const auto condition = LiteralOf(operands[0])) return operands[condition->bits ? 1 : 2];
    const bool repeats =
        right == Literal{DType::kBool, 1} && LiteralOf(operands[2]) == Literal{DType::kBool, 0};
    return repeats ? std::optional(operands[0]) : std::nullopt;
  }
  if (!IsFloat(dtype) && (op == Op::kAdd || op == Op::kOr || op == Op::kXor)) {
    if (right == Literal{dtype, 0}) return operands[0];
    if (LiteralOf(operands[0]) == Literal{dtype, 0}) return operands[1];
  }
  if (!right || (op != Op::kMul && op != Op::kDiv)) return std::nullopt;
  if (*right == Literal::FromInt(dtype, 1)) return operands[0];
  int exponent = 0;
  if (op == Op::kDiv && IsFloat(dtype) &&
      std::abs(std::frexp(right->AsDouble(), &exponent)) == 0.5 && std::abs(exponent) < 100) {
    const int32_t reciprocal = Constant(Literal::FromDouble(dtype, 1 / right->AsDouble()));
    return Apply(Op::kMul, {operands[0], reciprocal}, dtype);
  }
  return std::nullopt;
}

// Arithmetic on positions becomes an index expression, which can then address memory unchecked.
std::optional<int32_t> BodyBuilder::FoldIndices(const Instr& instr) {
  const std::optional<Expr> a = IndexOf(instr.operands[0]), b = IndexOf(instr.operands.back());
  auto fits = [&](int32_t x) { return ranges_[x].FitsIn(DType::kI32); };
  if (!a || !b || !std::ranges::all_of(instr.operands, fits)) return std::nullopt;
  const std::optional<Expr> result = Calculate(instr.op, *a, *b);
  if (!result || result->complexity() > kMaxFoldedComplexity) return std::nullopt;
  return Index(*result);
}

// Most devices have no 64-bit vector arithmetic to speak of, and divide very slowly in it. Work on
// small numbers starts in 32 bits at a division, and stays there.
std::optional<int32_t> BodyBuilder::Narrow(const Instr& instr) {
  const bool compares = IsComparison(instr.op);
  const bool calculates = Info(instr.op).op_class == OpClass::kArithmetic ||
                          instr.op == Op::kSelect || instr.op == Op::kMin || instr.op == Op::kMax;
  if (TypeOf(instr.operands.back()) != DType::kI64 || (!compares && !calculates) ||
      !RangeOf(instr, section_, ranges_).FitsIn(DType::kI32)) {
    return std::nullopt;
  }
  bool gains = CanFault(instr.op, instr.dtype);
  for (int32_t x : instr.operands) {
    if (!ranges_[x].FitsIn(DType::kI32)) return std::nullopt;
    const Instr& operand = section_.body[x];
    gains |= operand.dtype == DType::kI64 && operand.kind == Kind::kOp && operand.op == Op::kCast;
  }
  if (!gains) return std::nullopt;
  std::vector<int32_t> operands;
  for (int32_t x : instr.operands)
    operands.push_back(TypeOf(x) == DType::kI64 ? Cast(x, DType::kI32) : x);
  return Apply(instr.op, operands, compares ? DType::kBool : DType::kI32, instr.guard);
}

int32_t BodyBuilder::Apply(Op op, std::vector<int32_t> operands, DType dtype, const Guard& guard) {
  if (op == Op::kCast) return Cast(operands[0], dtype);
  const bool moves = Info(op).op_class == OpClass::kMove;
  const DType computed = moves ? dtype : ComputeType(dtype);
  if (!moves)
    std::ranges::transform(operands, operands.begin(), [&](int32_t x) { return Widen(x); });
  if (const std::optional<int32_t> folded = Fold(op, operands, computed))
    return Cast(*folded, dtype);
  Instr instr{.kind = Kind::kOp, .dtype = computed, .op = op, .operands = std::move(operands)};
  if (CanFault(op, dtype) && LiteralOf(instr.operands[1]).value_or(Literal{}).bits == 0) {
    instr.guard = guard;
  }
  std::optional<int32_t> cheaper = FoldIndices(instr);
  if (!cheaper) cheaper = Narrow(instr);
  return Cast(cheaper ? *cheaper : Add(std::move(instr)), dtype);
}

std::array<int32_t, 2> BodyBuilder::Combine(Combiner combiner, absl::Span<const int32_t> terms) {
  const DType dtype = TypeOf(terms[0]);
  int32_t total = terms[0], position = Index(0, DType::kI32);
  // A sum starts from +0, so that a sum of negative zeros is positive.
  if (combiner == Combiner::kSum) total = Apply(Op::kAdd, {Constant({dtype, 0}), total}, dtype);
  for (int64_t i = 1; i < std::ssize(terms); ++i) {
    if (const std::optional<Op> op = Info(combiner).op) {
      total = Apply(*op, {total, terms[i]}, dtype);
      continue;
    }
    std::vector<int32_t> pair = {total, terms[i]};
    if (combiner == Combiner::kArgMax) std::ranges::reverse(pair);
    int32_t stays = Apply(Op::kLe, pair, DType::kBool);
    if (IsFloat(dtype))
      stays = Apply(Op::kOr, {stays, Apply(Op::kNe, {total, total}, DType::kBool)}, DType::kBool);
    total = Apply(Op::kSelect, {stays, total, terms[i]}, dtype);
    position = Apply(Op::kSelect, {stays, position, Index(i, DType::kI32)}, DType::kI32);
  }
  return {total, position};
}

int32_t BodyBuilder::Result(const Stage& stage, int32_t result, const Expr& rank) {
  std::vector<Stage>& stages = section_.stages;
  const int32_t number =
      std::ranges::find_if(stages,
                           [&](const Stage& other) {
                             return other.kind == stage.kind && other.combiner == stage.combiner &&
                                    other.operands == stage.operands && other.axes == stage.axes &&
                                    other.guard == stage.guard;
                           }) -
      stages.begin();
  if (number == std::ssize(stages)) stages.push_back(stage);
  return Add({.kind = Kind::kResult,
              .dtype = ResultType(section_, stage, result),
              .ref = number,
              .result = result,
              .index = rank});
}

uint64_t BodyBuilder::AxesOf(const Expr& e) const {
  uint64_t axes = e.axes();
  ForEachInput(Instr{.index = e}, [&](int32_t input) { axes |= axes_[input]; });
  return axes;
}

bool BodyBuilder::DependsOn(int32_t user, int32_t x) const {
  const std::vector<int32_t> needed = Slice(section_, {user}, [&](int32_t id) { return id < x; });
  return !needed.empty() && needed.front() == x;
}

}  // namespace crossfuse
