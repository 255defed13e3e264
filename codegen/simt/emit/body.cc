#include "simt/emit/body.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace crossfuse::simt {
namespace {

// The vendor's compiler turns a division by such a constant into one multiplication.
bool IsPowerOfTwo(const Instr& instr) {
  int exponent = 0;
  return instr.kind == Instr::Kind::kConstant &&
         std::abs(std::frexp(instr.literal.AsDouble(), &exponent)) == 0.5;
}

bool IsNeverZero(const Instr& instr) {
  return (instr.kind == Instr::Kind::kConstant && instr.literal.bits != 0) ||
         (instr.kind == Instr::Kind::kIndex && instr.dtype == DType::kI64 && instr.index.min() > 0);
}

// Of a chain of multiply-adds, up to this one.
int CountTerms(const Section& section, int32_t id) {
  int terms = 0;
  for (; section.body[id].kind == Instr::Kind::kOp && section.body[id].op == Op::kFma; ++terms) {
    id = section.body[id].operands[2];
  }
  return terms;
}

}  // namespace

Expr BodyEmitter::VectorCount(uint64_t axes, int lanes) const {
  if (!(axes & AxisBit(layout.axis))) return facts.Count(axes);
  return facts.Count(axes & ~AxisBit(layout.axis)) * FloorDiv(section.extents[layout.axis], lanes);
}

Place BodyEmitter::NewPlace(uint64_t axes, Value valid, int vector_axis, int lanes) {
  const bool has_lanes = axes & AxisBit(vector_axis);
  return {axes,
          ++places_,
          absl::InlinedVector<Value, 4>(section.rank()),
          std::move(valid),
          has_lanes ? vector_axis : -1,
          has_lanes ? lanes : 1};
}

Place BodyEmitter::Locate(uint64_t axes, Value flat, Value valid, int lanes, int tile_axis,
                          int tile) {
  Place place = NewPlace(axes, std::move(valid), layout.axis, lanes);
  Value within_tile;
  const auto take = [&](int axis, int step) {
    if (!(axes & AxisBit(axis))) return;
    axes &= ~AxisBit(axis);
    Value count = flat;
    if (axes != 0) std::tie(flat, count) = code.DivMod(flat, FloorDiv(section.extents[axis], step));
    place.first[axis] = code.LetIndex(count * step);
    if (axis == tile_axis) place.first[axis] = code.Let(place.first[axis] + within_tile);
  };
  take(layout.axis, lanes);
  if (tile_axis >= 0) std::tie(flat, within_tile) = code.DivMod(flat, tile);
  for (int axis = section.rank() - 1; axis >= 0; --axis) take(axis, axis == tile_axis ? tile : 1);
  return place;
}

BodyEmitter::Key BodyEmitter::KeyOf(int32_t instr, const Position& position) const {
  const Dependence& dependence = facts.dependence(instr);
  const uint64_t axes = dependence.after_scan ? kAllAxes : dependence.axes;
  return {instr, axes & position.kept.axes ? position.kept.id : 0,
          axes & position.swept.axes ? position.swept.id : 0};
}

bool BodyEmitter::IsKnown(int32_t instr, const Position& position) const {
  const auto found = values_.find(KeyOf(instr, position));
  return found != values_.end() && code.IsOpen(found->second.scope);
}

void BodyEmitter::Compute(absl::Span<const int32_t> roots, const Position& position) {
  for (int32_t instr : Slice(section, roots, [&](int32_t i) { return IsKnown(i, position); })) {
    Define(instr, position, Emit(instr, position));
  }
}

Lanes BodyEmitter::Get(int32_t instr, const Position& position) {
  if (!IsKnown(instr, position)) Compute({instr}, position);
  return values_[KeyOf(instr, position)].value;
}

void BodyEmitter::Define(int32_t instr, const Position& position, Lanes lanes) {
  values_[KeyOf(instr, position)] = {std::move(lanes), code.scope()};
}

void BodyEmitter::DefineResult(int stage, int result, const Position& position,
                               const Lanes& lanes) {
  for (int32_t i = 0; i < section.body.size(); ++i) {
    const Instr& instr = section.body[i];
    if (instr.kind == Instr::Kind::kResult && instr.ref == stage && instr.result == result) {
      Define(i, position, lanes);
    }
  }
}

Value BodyEmitter::Index(const Expr& e, const Position& position, int lane) {
  return code.Index(e, [&](Var var) {
    if (var.kind == VarKind::kValue) return code.LetIndex(At(Get(var.index, position), lane));
    const Place& place = position.kept.axes & AxisBit(var.index) ? position.kept : position.swept;
    const bool moves = lane != 0 && place.lanes > 1 && var.index == place.vector_axis;
    return moves ? code.Let(place.first[var.index] + lane) : place.first[var.index];
  });
}

// The index is signed here. NVRTC makes one address by adding a constant to another, or to a part
// of its sum, as though the index could not wrap; and that other may be below zero.
Value BodyEmitter::Address(const MemoryAccess& access, const Position& position, int lane) {
  return code.resources.Parameter(plugin::Parameter::Kind::kBuffer, access.buffer) +
         code.AsSigned(Index(access.index, position, lane));
}

Value BodyEmitter::Holds(const Guard& guard, const Position& position, int lane) {
  Value holds = true;
  for (const Expr& e : guard)
    holds = holds & code.Let(code.AsSigned(Index(e, position, lane)) >= 0);
  return holds;
}

Value BodyEmitter::MayAccess(const MemoryAccess& access, const Position& position, int lane) {
  Guard guard = access.guard;
  // A bad index becomes 0, and in an empty dimension even that does not exist.
  Walk(access.index, [&](const Expr& e) {
    if (e.kind() == Expr::Kind::kVar && e.var().kind == VarKind::kValue && e.limit().min() < 1) {
      guard.push_back(e.limit() - 1);
    }
  });
  return Holds(guard, position, lane);
}

int BodyEmitter::WidthOf(int32_t instr, const Position& position) const {
  const bool varies = position.LanesAlong(facts.dependence(instr).axes) > 1;
  return varies ? layout.widths[facts.AccessOf(instr)] : 0;
}

Lanes BodyEmitter::Emit(int32_t number, const Position& position) {
  const Instr& instr = section.body[number];
  const auto for_lanes = [&](int count, auto value_of) {
    Lanes lanes;
    for (int i = 0; i < count; ++i)
      lanes.push_back(code.Let(Cast(c::TypeOf(instr.dtype), value_of(i))));
    return lanes;
  };
  const int lanes = position.LanesAlong(facts.dependence(number).axes);
  switch (instr.kind) {
    case Instr::Kind::kConstant: return {code.Let(c::Constant(instr.literal))};
    case Instr::Kind::kScalar:
      return for_lanes(1, [&](int) {
        return code.resources.Parameter(plugin::Parameter::Kind::kScalar, instr.ref);
      });
    case Instr::Kind::kIndex:
      return for_lanes(WidthOf(number, position) == 0 ? 1 : lanes,
                       [&](int lane) { return code.AsSigned(Index(instr.index, position, lane)); });
    case Instr::Kind::kTest:
      return for_lanes(lanes, [&](int lane) { return Holds(instr.guard, position, lane); });
    case Instr::Kind::kLoad: return EmitLoad(number, position);
    case Instr::Kind::kOp: return EmitOp(number, position);
    case Instr::Kind::kCheckIndex:
      return for_lanes(lanes, [&](int lane) {
        const Value x = At(Get(instr.operands[0], position), lane);
        const Value bad =
            code.Let(c::Cast(c::kU64, x) >= code.resources.Uniform(instr.index, c::kU64));
        EmitCheck(instr, bad, x, position, lane);
        return c::Select(bad, 0, x);
      });
    case Instr::Kind::kResult: break;
  }
  if (facts.Contracts()) {
    code.resources.status = absl::UnimplementedError("it needs a stage's result where it has none");
    return {code.Let(c::Constant(c::TypeOf(instr.dtype), 0))};
  }
  // This device kernel did not compute the result. An earlier one did, or else the rows are empty.
  if (const auto saved = arrays.results.find(instr.ref); saved != arrays.results.end()) {
    const uint64_t axes = section.parallel_axes();
    return ReadArray(saved->second[instr.result], instr.dtype, axes, position,
                     position.ValidAlong(axes));
  }
  const Accumulator accumulator = AccumulatorOf(instr.ref);
  return {code.Let(accumulator.Finish(accumulator.Identity())[instr.result])};
}

// `value` is the index that is checked. A division has none.
void BodyEmitter::EmitCheck(const Instr& check, const Value& fails, const Value& value,
                            const Position& position, int lane) {
  Resources& resources = code.resources;
  const Value counts = position.valid() & Holds(check.guard, position, lane) & fails;
  const int word = value.has_value() ? kIndexFaultWord : kDivisionFaultWord;
  if (!resources.library.Has({Intrinsic::kAbort})) {
    return code.Assign(Load(resources.Parameter(plugin::Parameter::Kind::kFaults) + word), 1,
                       counts);
  }
  const int number = check.tag * kFaultWords + word;
  resources.check_sizes[number] = resources.Uniform(value.has_value() ? check.index : 0, c::kU64);
  code.If(counts & (check.tag == 0 ? true : number <= resources.failed), [&] {
    code.Assign(resources.failed, number);
    if (value.has_value()) code.Assign(resources.bad_value, value);
  });
}

Lanes BodyEmitter::EmitOp(int32_t number, const Position& position) {
  const Instr& instr = section.body[number];
  const Instr& last = section.body[instr.operands.back()];
  absl::InlinedVector<Lanes, 3> operands;
  size_t count = 1;
  for (int32_t operand : instr.operands) {
    count = std::max(count, operands.emplace_back(Get(operand, position)).size());
  }
  if (CanFault(instr.op, last.dtype) && !IsNeverZero(last)) {
    for (int lane = 0; lane < position.LanesAlong(facts.dependence(number).axes); ++lane) {
      EmitCheck(instr, At(operands[1], lane) == 0, Value(), position, lane);
    }
  }

  if (instr.op == Op::kCast && last.dtype == DType::kF32 && count > 1 &&
      ComputeType(instr.dtype) != instr.dtype) {
    return NarrowInPairs(code, instr.dtype, operands[0]);
  }
  if (instr.op == Op::kCast && instr.dtype == DType::kF32 && count > 1 && facts.Contracts() &&
      (last.dtype == DType::kI8 || last.dtype == DType::kU8)) {
    return WidenBytes(code, last.dtype, operands[0]);
  }
  if (instr.op == Op::kDiv && instr.dtype == DType::kF32 && count > 1 && operands[1].size() == 1 &&
      !IsPowerOfTwo(last)) {
    return DivideAllBy(code, facts.kernel().numerics, operands[0], operands[1][0]);
  }
  if (instr.op == Op::kPhilox && operands[0].size() == 1 && last.kind == Instr::Kind::kIndex &&
      WidthOf(instr.operands[1], position) >= 4) {
    return PhiloxInBlocks(code, operands[0][0], operands[1]);
  }
  const c::Function pin = {Intrinsic::kPin, instr.dtype};
  const bool pins = instr.op == Op::kFma && facts.accesses().size() > kMaxEarlyAccesses &&
                    CountTerms(section, number) % kTermsPerPin == 0 &&
                    code.resources.library.Has(pin);
  Lanes lanes;
  for (int lane = 0; lane < count; ++lane) {
    absl::InlinedVector<Value, 3> values;
    for (const Lanes& operand : operands) values.push_back(At(operand, lane));
    const Value result = c::Apply(instr.op, last.dtype, instr.dtype, values);
    lanes.push_back(code.Let(pins ? c::Call(pin, {result}) : result));
  }
  return lanes;
}

}  // namespace crossfuse::simt
