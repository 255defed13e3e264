#include "emit/point.h"

#include <cstdlib>
#include <limits>

#include "emit/access.h"
#include "emit/ops.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {

std::vector<int64_t> Lanes::Offsets() const {
  std::vector<int64_t> offsets(count);
  for (int lane = 0; lane < count; ++lane) {
    offsets[lane] = lane;
    if (pair_width == 0) continue;
    const int within = lane % (2 * pair_width);
    offsets[lane] += within % pair_width * 2 + within / pair_width - within;
  }
  return offsets;
}

Point::Point(Frame& frame)
    : frame_(&frame), positions_(frame.section().rank()), values_(frame.section().body.size()) {}

Point Point::At(int axis, Value* position) const {
  Point point = *this;
  point.positions_[axis] = position;
  point.bound_axes_ |= uint64_t{1} << axis;
  return point;
}

Point Point::At(const Lanes& lanes, Value* position) const {
  Point point = At(lanes.axis, position);
  point.lanes_ = lanes;
  return point;
}

Value* Point::Begin(int axis) const {
  if (frame_->Spans(axis)) return ir().getInt64(0);
  return frame_->Field(offsetof(Task, begin) + axis * sizeof(int64_t));
}

Value* Point::End(int axis) const {
  if (frame_->Spans(axis)) return EvaluateFirst(frame_->section().extents[axis]);
  return frame_->Field(offsetof(Task, end) + axis * sizeof(int64_t));
}

void Point::Compute(absl::Span<const int32_t> roots) {
  const Section& section = frame_->section();
  const std::vector<int32_t> work = Slice(section, roots, [&](int32_t i) { return values_[i]; });
  // An arm of a pad or concatenation is named by its select and its position. What only one arm
  // needs is left to that arm, and everything else belongs to kAll.
  constexpr int kNone = -2, kAll = -1;
  std::vector<int> owner(section.body.size(), kNone);
  for (int32_t root : roots) owner[root] = kAll;
  for (int32_t i : llvm::reverse(work)) {
    int position = 0;
    const bool has_arms = owner[i] == kAll && IsChoice(section.body[i]);
    ForEachInput(section.body[i], [&](int32_t input) {
      const int user = has_arms && position > 0 ? 2 * i + position - 1 : owner[i];
      owner[input] = owner[input] == kNone || owner[input] == user ? user : kAll;
      ++position;
    });
  }
  for (int32_t i : work) {
    if (values_[i] || owner[i] != kAll) continue;
    values_[i] = IsChoice(section.body[i]) ? EmitChoice(section.body[i]) : Emit(i);
  }
}

bool Point::IsChoice(const Instr& instr) const {
  return lanes_.count > 1 && instr.kind == Instr::Kind::kOp && instr.op == Op::kSelect &&
         frame_->section().body[instr.operands[0]].kind == Instr::Kind::kTest;
}

// Most steps lie wholly within one part of a concatenation, and skip the work of the others.
Value* Point::EmitChoice(const Instr& select) {
  Ir& ir = this->ir();
  const Section& section = frame_->section();
  Value* condition = values_[select.operands[0]];
  const auto arm = [&](int32_t value, Value* chosen) {
    int cost = 0;
    bool faults = false;
    for (int32_t i : Slice(section, {value}, [&](int32_t x) { return values_[x]; })) {
      const Instr& instr = section.body[i];
      cost += Cost(instr) + static_cast<int>(instr.guard.size());
      faults |= IsCheck(instr);
    }
    const auto compute = [&](Point& point) {
      point.Compute({value});
      return point.Get(value);
    };
    if (cost < kBranchCost || faults) return compute(*this);
    Point inner = *this;
    Type* type = Ir::Vector(ir.RegisterType(select.dtype), lanes_.count);
    return ir.IfElse(
        ir.Any(chosen), [&] { return ir.Splat(compute(inner), lanes_.count); },
        [&] { return llvm::Constant::getNullValue(type); });
  };
  Value* inside = arm(select.operands[1], condition);
  Value* outside = arm(select.operands[2], ir.CreateNot(condition));
  return EmitOp(ir, Op::kSelect, select.dtype, select.dtype, {condition, inside, outside});
}

void Point::Hoist(absl::Span<const int32_t> instrs) {
  for (int32_t i : instrs) {
    const Instr& instr = frame_->section().body[i];
    bool ready = !values_[i] && instr.kind != Instr::Kind::kResult &&
                 (frame_->nest().dependence[i].axes & ~bound_axes_) == 0;
    ForEachInput(instr, [&](int32_t input) { ready &= values_[input] != nullptr; });
    if (ready) values_[i] = Emit(i);
  }
}

void Point::SetResults(int stage, llvm::ArrayRef<Value*> results) {
  const std::vector<Instr>& body = frame_->section().body;
  for (size_t i = 0; i < body.size(); ++i) {
    if (body[i].kind == Instr::Kind::kResult && body[i].ref == stage) {
      values_[i] = results[body[i].result];
    }
  }
}

Value* Point::Emit(int32_t index) {
  Ir& ir = this->ir();
  const Instr& instr = frame_->section().body[index];
  const auto flag = [&](Value* condition, Value* value, Value* size) {
    if (const auto* known = llvm::dyn_cast<llvm::Constant>(condition);
        known && known->isNullValue()) {
      return;
    }
    frame_->Flag(instr.tag, ir.Both(ir.Both(condition, Test(instr.guard)), lanes_.mask), value,
                 size);
  };
  switch (instr.kind) {
    case Instr::Kind::kConstant: return ir.Constant(instr.literal);
    case Instr::Kind::kScalar: return frame_->Scalar(instr.ref);
    case Instr::Kind::kIndex: {
      Value* value = Evaluate(instr.index);
      return ir.CreateTrunc(value, Ir::Like(ir.RegisterType(instr.dtype), value));
    }
    case Instr::Kind::kTest: {
      Value* holds = Test(instr.guard);
      return holds ? holds : ir.getTrue();
    }
    case Instr::Kind::kLoad: return EmitLoad(*this, instr);
    case Instr::Kind::kCheckIndex: {
      Value* value = values_[instr.operands[0]];
      Value* limit = Evaluate(instr.index);
      const int lanes = std::max(LaneCount(value), LaneCount(limit));
      value = ir.Splat(value, lanes);
      Value* outside = ir.CreateICmpUGE(value, ir.Splat(limit, lanes));
      Value* checked = ir.CreateSelect(outside, Ir::Int(value, 0), value);
      flag(outside, value, limit);
      return checked;
    }
    default: {
      if (IsPhiloxRun(instr)) {
        const Expr& position = frame_->section().body[instr.operands[1]].index;
        return EmitPhiloxRun(ir, values_[instr.operands[0]], EvaluateFirst(position),
                             lanes_.Offsets());
      }
      if (std::optional<std::vector<Value*>> narrow = NarrowOperands(instr)) {
        return EmitOp(ir, instr.op, DType::kI32, instr.dtype, *std::move(narrow));
      }
      if (Value* same = BeforeRoundTrip(instr)) return same;
      std::vector<Value*> operands;
      for (int32_t operand : instr.operands) operands.push_back(values_[operand]);
      const int32_t last = instr.operands.back();
      if (CanFault(instr.op, instr.dtype)) {
        flag(ir.CreateIsNull(operands[1]), ir.getInt64(0), ir.getInt64(0));
      }
      return EmitOp(ir, instr.op, frame_->section().body[last].dtype, instr.dtype,
                    std::move(operands), frame_->facts(last));
    }
  }
}

// The f32 that this instruction gets back from an f16 unchanged, if that is known and at hand.
Value* Point::BeforeRoundTrip(const Instr& instr) const {
  const std::vector<Instr>& body = frame_->section().body;
  const auto is_cast = [](const Instr& x, DType to) {
    return x.kind == Instr::Kind::kOp && x.op == Op::kCast && x.dtype == to;
  };
  if (!is_cast(instr, DType::kF32) || !is_cast(body[instr.operands[0]], DType::kF16))
    return nullptr;
  const int32_t source = body[instr.operands[0]].operands[0];
  return body[source].dtype == DType::kF32 && frame_->facts(source).fits_f16() ? values_[source]
                                                                               : nullptr;
}

bool Point::IsPhiloxRun(const Instr& instr) const {
  if (instr.op != Op::kPhilox || lanes_.count < 8 || !frame_->nest().schedule.has_aligned_steps() ||
      LaneCount(values_[instr.operands[0]]) > 1) {
    return false;
  }
  const Section& section = frame_->section();
  const Instr& position = section.body[instr.operands[1]];
  return position.kind == Instr::Kind::kIndex && position.index.min() >= 0 &&
         !position.index.Contains(VarKind::kValue) && Stride(position.index) == Expr(1) &&
         (position.index - section.axis(lanes_.axis)).divisor() % 4 == 0;
}

// Positions are compared and converted in 32 bits where that gives the same result.
std::optional<std::vector<Value*>> Point::NarrowOperands(const Instr& instr) const {
  const auto fits = [&](int32_t i) { return frame_->facts(i).fits_i32; };
  const bool compares = IsComparison(instr.op);
  if ((!compares && instr.op != Op::kCast) || llvm::none_of(instr.operands, fits))
    return std::nullopt;
  std::vector<Value*> operands;
  for (int32_t i : instr.operands) {
    Value* x = values_[i];
    if (!fits(i)) {
      if (LaneCount(x) > 1) return std::nullopt;
      using Limits = std::numeric_limits<int32_t>;
      x = ir().CreateBinaryIntrinsic(llvm::Intrinsic::smin, x, Ir::Int(x, Limits::max()));
      x = ir().CreateBinaryIntrinsic(llvm::Intrinsic::smax, x, Ir::Int(x, Limits::min()));
    }
    operands.push_back(ir().CreateTrunc(x, Ir::Like(ir().getInt32Ty(), x)));
  }
  return operands;
}

bool Point::HasVaryingValue(const Expr& e) const {
  if (!e.Contains(VarKind::kValue)) return false;
  bool varies = false;
  Walk(e, [&](const Expr& part) {
    if (part.kind() == Expr::Kind::kVar && part.var().kind == VarKind::kValue) {
      varies |= LaneCount(values_[part.var().index]) > 1;
    }
  });
  return varies;
}

bool Point::Varies(const Expr& e) const {
  return lanes_.count > 1 && ((e.axes() >> lanes_.axis & 1) || HasVaryingValue(e));
}

Value* Point::Evaluate(const Expr& e) const { return EmitExpr(e, true); }
Value* Point::EvaluateFirst(const Expr& e) const { return EmitExpr(e, false); }

Value* Point::EmitExpr(const Expr& e, bool all_lanes) const {
  Ir& ir = this->ir();
  all_lanes = all_lanes && Varies(e);
  const int lanes = all_lanes ? lanes_.count : 1;
  const auto operand = [&](const Expr& x) { return ir.Splat(EmitExpr(x, all_lanes), lanes); };
  if (const std::optional<Expr> stride = all_lanes ? Stride(e) : std::nullopt) {
    Value* offsets = ir.Lanewise(ir.getInt64Ty(), lanes_.Offsets());
    return ir.CreateAdd(ir.Splat(EvaluateFirst(e), lanes), ir.CreateMul(offsets, operand(*stride)));
  }
  switch (e.kind()) {
    case Expr::Kind::kConstant: return ir.getInt64(e.constant());
    case Expr::Kind::kVar:
      if (e.var().kind == VarKind::kSymbol) return frame_->Symbol(e.var().index);
      return (e.var().kind == VarKind::kAxis ? positions_ : values_)[e.var().index];
    case Expr::Kind::kSum: {
      // What is the same in all lanes is added up as a scalar. The constant comes last, so that
      // neighbouring accesses share the rest.
      Value* uniform = ir.getInt64(0);
      Value* varying = ir.Splat(ir.getInt64(0), lanes);
      for (const Term& term : e.terms()) {
        Value* product = ir.getInt64(term.coefficient);
        for (const Expr& factor : term.factors) {
          product = EmitOp(ir, Op::kMul, DType::kI64, DType::kI64,
                           {EmitExpr(factor, all_lanes), product});
        }
        Value*& sum = LaneCount(product) == 1 ? uniform : varying;
        sum = ir.CreateAdd(sum, product);
      }
      uniform = ir.CreateAdd(uniform, ir.getInt64(e.constant()));
      return all_lanes ? ir.CreateAdd(varying, ir.Splat(uniform, lanes)) : uniform;
    }
    case Expr::Kind::kMin:
    case Expr::Kind::kMax: {
      Value* a = operand(e.lhs());
      return ir.CreateBinaryIntrinsic(
          e.kind() == Expr::Kind::kMin ? llvm::Intrinsic::smin : llvm::Intrinsic::smax, a,
          operand(e.rhs()));
    }
    default: {
      Value* a = operand(e.lhs());
      return EmitDivision(e, a, operand(e.rhs()));
    }
  }
}

Value* Point::EmitDivision(const Expr& e, Value* a, Value* b) const {
  Ir& ir = this->ir();
  const bool natural = e.lhs().min() >= 0;
  // Inactive lanes and empty extents can give any divisor.
  if (!e.rhs().is_constant()) b = ir.CreateBinaryIntrinsic(llvm::Intrinsic::smax, b, Ir::Int(b, 1));
  Value* flip = natural ? Ir::Int(a, 0) : ir.CreateAShr(a, 63);
  Value* quotient = ir.CreateXor(ir.CreateUDiv(ir.CreateXor(a, flip), b), flip);
  return e.kind() == Expr::Kind::kFloorDiv ? quotient : ir.CreateSub(a, ir.CreateMul(quotient, b));
}

Value* Point::Test(const Guard& guard) const {
  Value* holds = nullptr;
  for (const Expr& term : guard) {
    if (term.min() < 0) holds = ir().Both(holds, TestTerm(term));
  }
  return holds;
}

Value* Point::TestTerm(const Expr& term) const {
  Ir& ir = this->ir();
  const std::optional<Expr> stride = Varies(term) ? Stride(term) : std::nullopt;
  if (!stride || !stride->is_constant() || std::abs(stride->constant()) >= 1 << 20) {
    return ir.CreateIsNotNeg(Evaluate(term));
  }
  const int64_t slope = stride->constant();
  Value* first = EvaluateFirst(term);
  const Expr edge = term - slope * frame_->section().axis(lanes_.axis) + (slope < 0 ? 1 : 0);
  if (std::abs(slope) == 1 && edge.divisor() % lanes_.count == 0 &&
      frame_->nest().schedule.has_aligned_steps()) {
    return ir.CreateIsNotNeg(first);  // The edge lies between steps.
  }
  first = ir.CreateBinaryIntrinsic(llvm::Intrinsic::smin, first, ir.getInt64(1 << 30));
  first = ir.CreateBinaryIntrinsic(llvm::Intrinsic::smax, first, ir.getInt64(-(1 << 30)));
  std::vector<int64_t> least = lanes_.Offsets();
  for (int64_t& offset : least) offset *= -slope;
  return ir.CreateICmpSGE(ir.Splat(ir.CreateTrunc(first, ir.getInt32Ty()), lanes_.count),
                          ir.Lanewise(ir.getInt32Ty(), least));
}

std::optional<Expr> Point::Stride(const Expr& e) const {
  if (HasVaryingValue(e)) return std::nullopt;
  return StrideOf(e, lanes_.axis);
}

std::optional<std::vector<int64_t>> Point::Pattern(const Expr& e) const {
  if (HasVaryingValue(e)) return std::nullopt;
  std::vector<int64_t> offsets = lanes_.Offsets();
  if (const std::optional<Expr> stride = Stride(e)) {
    if (!stride->is_constant()) return std::nullopt;
    for (int64_t& offset : offsets) offset *= stride->constant();
    return offsets;
  }
  if (!frame_->nest().schedule.has_aligned_steps()) return std::nullopt;
  // Divisions by a factor or a multiple of the step simplify once its alignment is spelled out.
  const Expr& extent = frame_->section().extents[lanes_.axis];
  const Expr step = Expr::Axis(lanes_.axis, FloorDiv(extent + (lanes_.count - 1), lanes_.count));
  const auto at = [&](int64_t offset) {
    return Substitute(e, [&](const Expr& variable) {
      const bool is_axis = variable.var() == Var{VarKind::kAxis, lanes_.axis};
      return is_axis ? step * lanes_.count + offset : variable;
    });
  };
  const Expr first = at(0);
  for (int64_t& offset : offsets) {
    const Expr difference = at(offset) - first;
    if (!difference.is_constant()) return std::nullopt;
    offset = difference.constant();
  }
  return offsets;
}

namespace {

Type* ElementType(Ir& ir, const Array& array) {
  return array.dtype == DType::kBool ? ir.getInt8Ty() : ir.RegisterType(array.dtype);
}

}  // namespace

Value* Point::ArrayAddress(int index, Value* part) const {
  Ir& ir = this->ir();
  const Array& array = frame_->nest().arrays[index];
  Value* at = part ? part : ir.getInt64(0);
  for (int axis : array.axes) {
    Value* begin = array.is_local() ? Begin(axis) : ir.getInt64(0);
    Value* end = array.is_local() ? End(axis) : EvaluateFirst(frame_->section().extents[axis]);
    Value* pitch = ir.RoundUp(ir.CreateSub(end, begin), frame_->nest().schedule.Unit(axis));
    at = ir.CreateAdd(ir.CreateMul(at, pitch), ir.CreateSub(positions_[axis], begin));
  }
  return ir.CreateGEP(ElementType(ir, array), frame_->ArrayBase(index), at);
}

Value* Point::ReadArray(int index, Value* part) const {
  const Array& array = frame_->nest().arrays[index];
  Value* value =
      ir().Read(Ir::Vector(ElementType(ir(), array), lanes_.count), ArrayAddress(index, part));
  return array.dtype == DType::kBool ? ir().FromMemory(value, DType::kBool) : value;
}

void Point::WriteArray(int index, Value* value, Value* part) const {
  value = ir().Splat(value, lanes_.count);
  if (frame_->nest().arrays[index].dtype == DType::kBool)
    value = ir().ToMemory(value, DType::kBool);
  ir().Write(value, ArrayAddress(index, part));
}

}  // namespace crossfuse::cpu
