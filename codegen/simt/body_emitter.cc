#include "simt/body_emitter.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "simt/accumulator.h"
#include "simt/checks.h"
#include "simt/packing.h"
#include "simt/scalar_ops.h"
#include "simt/vector_ops.h"
#include "simt/window_loads.h"
#include "simt/workspace_arrays.h"

namespace crossfuse::simt {
namespace {

using absl::StrCat;

// The vendor's compiler turns a division by such a constant into one multiplication.
bool IsPowerOfTwo(const Instr& instr) {
  int exponent = 0;
  return instr.kind == Instr::Kind::kConstant &&
         std::abs(std::frexp(instr.literal.AsDouble(), &exponent)) == 0.5;
}

}  // namespace

BodyEmitter::BodyEmitter(SectionContext& context)
    : context_(context),
      facts_(context.facts),
      section_(context.facts.section()),
      index_(code_, context.resources, context.schedule.wide_indices) {}

Expr BodyEmitter::VectorCount(uint64_t axes, int lanes) const {
  const int axis = context_.schedule.axis;
  if (!(axes & AxisBit(axis))) return facts_.Count(axes);
  return facts_.Count(axes & ~AxisBit(axis)) * FloorDiv(section_.extents[axis], lanes);
}

Coordinates BodyEmitter::Locate(uint64_t axes, const std::string& flat, std::string valid,
                                int lanes) {
  Coordinates place{.axes = axes, .id = code_.NewName(), .valid = std::move(valid)};
  const int fastest = context_.schedule.axis;
  std::vector<int> order;
  if (axes & AxisBit(fastest)) {
    order.push_back(fastest);
    place.vector_axis = fastest;
    place.lanes = lanes;
  }
  for (int axis = section_.rank() - 1; axis >= 0; --axis) {
    if ((axes & AxisBit(axis)) && axis != fastest) order.push_back(axis);
  }
  const int tile = context_.schedule.tile;
  const int tile_axis = tile > 1 ? context_.schedule.tile_axis : -1;
  std::string rest = flat, within_tile;
  for (int axis : order) {
    const int step = axis == fastest ? lanes : axis == tile_axis ? tile : 1;
    std::string name = rest;
    if (axis != order.back()) {
      std::tie(rest, name) = index_.DivMod(rest, FloorDiv(section_.extents[axis], step));
    }
    if (step != 1) name = index_.Let(name, " * ", step);
    if (axis == tile_axis) name = index_.Let(name, " + ", within_tile);
    if (axis == fastest && tile > 1) std::tie(rest, within_tile) = index_.DivMod(rest, tile);
    place.names[axis] = name;
  }
  return place;
}

std::string BodyEmitter::Key(int32_t instr, const Position& position) const {
  const Dependence& dependence = facts_.dependence(instr);
  std::string key = StrCat("v", instr);
  for (const Coordinates* place : {&position.kept, &position.swept}) {
    if ((dependence.axes & place->axes) || dependence.after_scan) {
      absl::StrAppend(&key, "@", place->id);
    }
  }
  return key;
}

std::string BodyEmitter::ValidAlong(uint64_t axes, const Position& position) const {
  return Both(axes & position.kept.axes ? position.kept.valid : "",
              axes & position.swept.axes ? position.swept.valid : "");
}

void BodyEmitter::Prefetch(const std::vector<int32_t>& roots, const Position& position) {
  const auto known = [&](int32_t i) { return code_.Find(Key(i, position)) != nullptr; };
  for (int32_t instr : Slice(section_, roots, known)) {
    if (section_.body[instr].kind != Instr::Kind::kLoad) continue;
    bool ready = true;
    ForEachInput(section_.body[instr], [&](int32_t input) { ready &= known(input); });
    if (ready) Fetch(instr, position);
  }
}

void BodyEmitter::Compute(const std::vector<int32_t>& roots, const Position& position) {
  const auto known = [&](int32_t i) { return code_.Find(Key(i, position)) != nullptr; };
  for (int32_t instr : Slice(section_, roots, known)) {
    Define(instr, position, Emit(instr, position));
  }
}

void BodyEmitter::Hoist(const std::vector<int32_t>& roots, uint64_t swept_axes,
                        const Position& position) {
  std::vector<int32_t> invariant = facts_.Needed(roots);
  std::erase_if(invariant, [&](int32_t instr) {
    return (facts_.dependence(instr).axes & swept_axes) || facts_.dependence(instr).after_scan;
  });
  Compute(invariant, position);
}

Lanes BodyEmitter::Value(int32_t instr, const Position& position) {
  const std::string key = Key(instr, position);
  if (code_.Find(key) == nullptr) Compute({instr}, position);
  return *code_.Find(key);
}

void BodyEmitter::Define(int32_t instr, const Position& position, Lanes lanes) {
  code_.Remember(Key(instr, position), std::move(lanes));
}

void BodyEmitter::DefineResult(int stage, int result, const Position& position,
                               const Lanes& lanes) {
  for (int32_t i = 0; i < section_.body.size(); ++i) {
    const Instr& instr = section_.body[i];
    if (instr.kind == Instr::Kind::kResult && instr.ref == stage && instr.result == result) {
      Define(i, position, lanes);
    }
  }
}

void BodyEmitter::KeepInShared(int32_t load, std::string array, bool filled) {
  kept_[load] = {std::move(array), filled};
}

const BodyEmitter::Kept* BodyEmitter::KeptAt(int32_t load, const Position& position) const {
  const auto found = kept_.find(load);
  return found == kept_.end() || position.swept.vector_number.empty() ? nullptr : &found->second;
}

std::string BodyEmitter::Index(const Expr& e, const Position& position, int lane) {
  return index_.Emit(e, [&](Var var) {
    if (var.kind == VarKind::kValue) {
      return index_.Let("(", index_.type(), ")", At(Value(var.index, position), lane));
    }
    const Coordinates& place =
        position.kept.axes & AxisBit(var.index) ? position.kept : position.swept;
    const std::string& first = place.names.at(var.index);
    const bool moves = lane != 0 && place.lanes > 1 && var.index == place.vector_axis;
    return moves ? index_.Let(first, " + ", lane) : first;
  });
}

// The index is signed here. NVRTC makes one address by adding a constant to another, or to a part
// of its sum, as though the index could not wrap; and that other may be below zero.
std::string BodyEmitter::Address(const Site& site, const Position& position, int lane) {
  return StrCat("b", site.buffer, " + ", index_.Signed(Index(site.index, position, lane)));
}

std::string BodyEmitter::Holds(const Guard& guard, const Position& position, int lane) {
  std::string condition;
  for (const Expr& e : guard) {
    condition =
        Both(condition, code_.Let("bool", index_.Signed(Index(e, position, lane)), " >= 0"));
  }
  return condition;
}

std::string BodyEmitter::MayAccess(const Site& site, const Position& position, int lane) {
  Guard guard = site.guard;
  // A bad index becomes 0, and in an empty dimension even that does not exist.
  Walk(site.index, [&](const Expr& e) {
    if (e.kind() == Expr::Kind::kVar && e.var().kind == VarKind::kValue && e.limit().min() < 1) {
      guard.push_back(e.limit() - 1);
    }
  });
  return Holds(guard, position, lane);
}

int BodyEmitter::WidthOf(int32_t instr, const Position& position) const {
  if (position.LanesAlong(facts_.dependence(instr).axes) == 1) return 0;
  return context_.schedule.widths[facts_.SiteOfInstr(instr)];
}

Lanes BodyEmitter::Emit(int32_t number, const Position& position) {
  const Instr& instr = section_.body[number];
  const absl::string_view type = TypeName(instr.dtype);
  Lanes lanes;
  switch (instr.kind) {
    case Instr::Kind::kConstant: return {code_.Let(type, Constant(instr.literal))};
    case Instr::Kind::kScalar: return {code_.Let(type, "(", type, ")s", instr.ref)};
    case Instr::Kind::kIndex:
      for (int lane = 0; lane < (WidthOf(number, position) == 0 ? 1 : position.lanes()); ++lane) {
        lanes.push_back(
            code_.Let(type, "(", type, ")", index_.Signed(Index(instr.index, position, lane))));
      }
      return lanes;
    case Instr::Kind::kTest:
      for (int lane = 0; lane < position.LanesAlong(facts_.dependence(number).axes); ++lane) {
        const std::string holds = Holds(instr.guard, position, lane);
        lanes.push_back(code_.Let(type, holds.empty() ? "true" : holds));
      }
      return lanes;
    case Instr::Kind::kLoad: return EmitLoad(number, position);
    case Instr::Kind::kOp: return EmitOp(number, position);
    case Instr::Kind::kCheckIndex: return EmitCheck(number, position);
    case Instr::Kind::kResult: return EmitSavedResult(number, position);
  }
  return lanes;
}

// The accesses of a load, still packed, so that nothing waits for one before the next is issued.
Lanes BodyEmitter::Fetch(int32_t number, const Position& position) {
  if (HasWindow(number, position)) {
    const int leader = facts_.WindowOf(facts_.SiteOfInstr(number), context_.schedule.axis).leader;
    const Site& site = facts_.sites()[leader];
    const std::string key = "window " + Key(site.instr, position);
    if (const Lanes* known = code_.Find(key)) return *known;
    const std::string wanted =
        Both(ValidAlong(facts_.dependence(number).axes, position), MayAccess(site, position, 0));
    return code_.Remember(key, FetchWindow(*this, leader, position, wanted));
  }
  const std::string key = "packed " + Key(number, position);
  if (const Lanes* known = code_.Find(key)) return *known;

  const Instr& instr = section_.body[number];
  const Site& site = facts_.sites()[facts_.SiteOfInstr(number)];
  const bool uniform = WidthOf(number, position) == 0;
  const int width = std::max(WidthOf(number, position), 1);
  const std::string type = ChunkType(instr.dtype, width);
  const std::string zero = width == 1 ? "0" : ZeroChunk(width * site.element_bytes);
  const std::string inside = ValidAlong(facts_.dependence(number).axes, position);
  const Kept* kept = KeptAt(number, position);

  Lanes chunks;
  for (int lane = 0; lane < (uniform ? 1 : position.lanes()); lane += width) {
    const std::string wanted = Both(inside, MayAccess(site, position, lane));
    std::string copy;
    if (kept != nullptr) {
      copy = StrCat("*(XF_SHARED ", type, "*)(", kept->array, " + (", position.swept.vector_number,
                    " * ", position.lanes(), " + ", lane, "))");
    }
    const std::string source =
        kept != nullptr && kept->filled
            ? copy
            : StrCat("*(XF_GLOBAL const ", type, "*)(", Address(site, position, lane), ")");
    if (wanted.empty()) {
      chunks.push_back(code_.Read(type, source));
    } else {
      chunks.push_back(code_.Variable(type, zero));
      code_.When(wanted, StrCat(chunks.back(), " = ", source, ";"));
    }
  }
  return code_.Remember(key, std::move(chunks));
}

bool BodyEmitter::HasWindow(int32_t instr, const Position& position) const {
  const Kept* kept = KeptAt(instr, position);
  return WidthOf(instr, position) > 1 && (kept == nullptr || !kept->filled) &&
         std::ranges::count(context_.schedule.windowed_sites, facts_.SiteOfInstr(instr)) != 0;
}

Lanes BodyEmitter::EmitLoad(int32_t number, const Position& position) {
  const DType dtype = section_.body[number].dtype;
  const int width = std::max(WidthOf(number, position), 1);
  const Kept* kept = KeptAt(number, position);
  const bool fills = kept != nullptr && !kept->filled;
  Lanes lanes;
  Lanes chunks = Fetch(number, position);
  if (HasWindow(number, position)) {
    chunks = {CutFromWindow(*this, facts_.SiteOfInstr(number), position, chunks)};
  }
  for (const std::string& chunk : chunks) {
    if (fills) {
      code_.When(position.swept.valid,
                 StrCat("*(XF_SHARED ", ChunkType(dtype, width), "*)(", kept->array, " + (",
                        position.swept.vector_number, " * ", position.lanes(), " + ", lanes.size(),
                        ")) = ", chunk, ";"));
    }
    for (int element = 0; element < width; ++element) {
      lanes.push_back(code_.Let(TypeName(dtype), Unpack(dtype, width, chunk, element)));
    }
  }
  return lanes;
}

void BodyEmitter::FlagFault(const Instr& check, const std::string& condition,
                            const std::string& value, const Position& position, int lane) {
  const std::string fails =
      Both(Both(position.valid(), Holds(check.guard, position, lane)), condition);
  const std::string statement =
      FailCheck(section_, check, fails, value, context_.dialect, context_.resources);
  if (!statement.empty()) code_.Line(statement);
}

Lanes BodyEmitter::EmitOp(int32_t number, const Position& position) {
  const Instr& instr = section_.body[number];
  const absl::string_view type = TypeName(instr.dtype);
  const DType operand_type = section_.body[instr.operands.back()].dtype;
  std::vector<Lanes> operands;
  size_t count = 1;
  for (int32_t operand : instr.operands) {
    operands.push_back(Value(operand, position));
    count = std::max(count, operands.back().size());
  }
  if (CanFault(instr.op, operand_type)) {
    for (int lane = 0; lane < position.LanesAlong(facts_.dependence(number).axes); ++lane) {
      FlagFault(instr, StrCat("(", At(operands[1], lane), " == 0)"), "", position, lane);
    }
  }

  if (instr.op == Op::kCast && operand_type == DType::kF32 && count > 1 &&
      ComputeType(instr.dtype) != instr.dtype) {
    return NarrowInPairs(code_, instr.dtype, operands[0]);
  }
  const Instr& last = section_.body[instr.operands.back()];
  if (instr.op == Op::kDiv && instr.dtype == DType::kF32 && count > 1 && operands[1].size() == 1 &&
      !IsPowerOfTwo(last)) {
    return DivideAllBy(code_, context_.dialect, facts_.kernel().numerics, operands[0],
                       operands[1][0]);
  }
  if (instr.op == Op::kPhilox && operands[0].size() == 1 && last.kind == Instr::Kind::kIndex &&
      WidthOf(instr.operands[1], position) >= 4) {
    return PhiloxInBlocks(code_, operands[0][0], operands[1]);
  }
  Lanes lanes;
  for (int lane = 0; lane < count; ++lane) {
    std::vector<std::string> names;
    for (const Lanes& operand : operands) names.push_back(At(operand, lane));
    lanes.push_back(
        code_.Let(type, Apply(context_.dialect, instr.op, operand_type, instr.dtype, names)));
  }
  return lanes;
}

Lanes BodyEmitter::EmitCheck(int32_t number, const Position& position) {
  const Instr& instr = section_.body[number];
  const Lanes operand = Value(instr.operands[0], position);
  const std::string limit = context_.resources.Value(instr.index, /*wide=*/true);
  Lanes lanes;
  for (int lane = 0; lane < position.LanesAlong(facts_.dependence(number).axes); ++lane) {
    const std::string bad = code_.Let("bool", "(u64)", At(operand, lane), " >= ", limit);
    FlagFault(instr, bad, At(operand, lane), position, lane);
    lanes.push_back(code_.Let("i64", Choose(bad, "0", At(operand, lane))));
  }
  return lanes;
}

// A result that this device kernel did not compute.
Lanes BodyEmitter::EmitSavedResult(int32_t number, const Position& position) {
  const Instr& instr = section_.body[number];
  const auto saved = context_.saved_results.find(instr.ref);
  if (saved == context_.saved_results.end()) {  // Then the rows are empty.
    const Accumulator accumulator(context_.dialect, section_, instr.ref);
    return {code_.Let(TypeName(instr.dtype),
                      accumulator.Finish(code_, accumulator.Identity())[instr.result])};
  }
  const uint64_t axes = section_.parallel_axes();
  return ReadArray(*this, {saved->second[instr.result], instr.dtype, axes, position},
                   ValidAlong(axes, position));
}

}  // namespace crossfuse::simt
