// Writes loads: plain and wide ones, those of rows in shared memory, and those through windows.
//
// A load whose vectors are strided or misaligned can still make 16-byte accesses. It reads its
// window, the aligned pieces of memory that hold its vector, and cuts the elements out. Here two
// loads of four floats share two accesses:
//
//   a = x[2 i];  b = x[2 i + 1]        pieces:  [a0 b0 a1 b1] [a2 b2 a3 b3]
#include <algorithm>

#include "simt/emit/body.h"

namespace crossfuse::simt {
namespace {

// The access's index at the first or the last position at which it is sure to load.
Expr EndOf(const MemoryAccess& access, int axis, bool last) {
  return Substitute(access.index, [&](const Expr& variable) -> Expr {
    const Var var = variable.var();
    if (var.kind != VarKind::kAxis || (var.index != axis && !IsPlain(access))) return variable;
    return last ? variable.limit() - 1 : 0;
  });
}

Value InSharedRow(const Value& array, const Position& position, int lane) {
  return array + (position.swept.shared_vector * position.lanes() + lane);
}

}  // namespace

void BodyEmitter::IssueLoads(absl::Span<const int32_t> roots, const Position& position) {
  for (int32_t instr : Slice(section, roots, [&](int32_t i) { return IsKnown(i, position); })) {
    if (section.body[instr].kind != Instr::Kind::kLoad) continue;
    bool ready = true;
    ForEachInput(section.body[instr], [&](int32_t input) { ready &= IsKnown(input, position); });
    if (ready) Issue(instr, position);
  }
}

const BodyEmitter::SharedRow* BodyEmitter::SharedRowOf(int32_t instr,
                                                       const Position& position) const {
  const bool has = position.swept.shared_vector.has_value() && shared_rows.contains(instr);
  return has ? &shared_rows.at(instr) : nullptr;
}

bool BodyEmitter::HasWindow(int32_t instr, const Position& position) const {
  const SharedRow* row = SharedRowOf(instr, position);
  return WidthOf(instr, position) > 1 && (row == nullptr || !row->filled) &&
         std::ranges::count(layout.windowed, facts.AccessOf(instr)) != 0;
}

BodyEmitter::Issued BodyEmitter::Issue(int32_t instr, const Position& position) {
  const bool windowed = HasWindow(instr, position);
  int number = facts.AccessOf(instr);
  if (windowed) number = facts.WindowOf(number, layout.axis).leader;
  const MemoryAccess& access = facts.accesses()[number];
  auto& table = windowed ? windows_ : loads_;
  const Key key = KeyOf(access.instr, position);
  if (code.IsOpen(table[key].scope)) return table[key].value;

  Issued issued;
  Value inside = position.ValidAlong(facts.dependence(instr).axes);
  // With a single row, a block's idle teams would read it too, while its own team overwrites it.
  if (facts.kernel().buffers[access.buffer].access == Access::kReadWrite &&
      (facts.dependence(instr).axes & position.kept.axes) == 0 &&
      facts.Count(position.kept.axes) == 1) {
    inside = inside & position.kept.valid;
  }
  if (windowed) {
    issued = IssueWindow(number, position, inside & MayAccess(access, position));
  } else {
    const SharedRow* row = SharedRowOf(instr, position);
    const int lanes = WidthOf(instr, position) == 0 ? 1 : position.lanes();
    const int width = std::max(WidthOf(instr, position), 1);
    for (int lane = 0; lane < lanes; lane += width * layout.RepeatsOf(number)) {
      const Value wanted = inside & MayAccess(access, position, lane);
      const Value from = row != nullptr && row->filled ? InSharedRow(row->array, position, lane)
                                                       : Address(access, position, lane);
      issued.packed.push_back(LoadIf(code, wanted, PackedAt(from, access.dtype, width)));
    }
  }
  table[key] = {issued, code.scope()};
  return issued;
}

Lanes BodyEmitter::EmitLoad(int32_t instr, const Position& position) {
  const DType dtype = section.body[instr].dtype;
  const int width = std::max(WidthOf(instr, position), 1);
  const SharedRow* row = SharedRowOf(instr, position);
  Issued issued = Issue(instr, position);
  if (HasWindow(instr, position)) {
    issued.packed = {CutFromWindow(facts.AccessOf(instr), position, issued)};
  }
  Lanes lanes;
  for (const Value& packed : issued.packed) {
    if (row != nullptr && !row->filled) {
      const Value to = InSharedRow(row->array, position, static_cast<int>(lanes.size()));
      code.Assign(PackedAt(to, dtype, width), packed, position.swept.valid);
    }
    const int repeats = width > 1 ? layout.RepeatsOf(facts.AccessOf(instr)) : 1;
    for (int i = 0; i < width; ++i)
      lanes.insert(lanes.end(), repeats, code.Let(Unpack(dtype, width, packed, i)));
  }
  return lanes;
}

std::optional<std::pair<Value, int>> BodyEmitter::FindInWord(int32_t load, const Position& position,
                                                             int lane) {
  const int width = WidthOf(load, position), bits = BitWidth(section.body[load].dtype);
  if (width * bits < 32 || HasWindow(load, position)) return std::nullopt;
  const int element = lane / layout.RepeatsOf(facts.AccessOf(load)), bit = element % width * bits;
  const Value packed = Issue(load, position).packed[element / width];
  return std::pair(packed.type().is_scalar() ? c::Cast(c::kU32, packed) : c::Lane(packed, bit / 32),
                   bit % 32);
}

BodyEmitter::Issued BodyEmitter::IssueWindow(int leader, const Position& position,
                                             const Value& wanted) {
  const MemoryAccess& access = facts.accesses()[leader];
  const int bytes = ElementBytes(access);
  const bool realigns = std::ranges::count(layout.realigned, leader) != 0;
  const int margin = realigns ? kMaxAccessBytes / bytes : 0;
  const int elements = position.lanes() * facts.WindowOf(leader, layout.axis).stride + margin;

  // Memory is known to exist only between two elements that the access loads.
  const Value start = Index(access.index, position);
  const Value before = code.Let(start - Index(EndOf(access, layout.axis, false), position));
  const Value after = code.Let(Index(EndOf(access, layout.axis, true), position) - start);
  const Value inside =
      code.Let((code.AsSigned(before) >= margin) & (code.AsSigned(after) >= elements - 1));

  Issued window = {.skipped = wanted & ~inside};
  Value address = c::Reinterpret(c::kU8, Address(access, position));
  if (realigns) {
    window.shift =
        code.Let(c::Cast(c::kU32, c::Cast(c::kU64, address)) & (kMaxAccessBytes - bytes));
    address = address - window.shift;
  }
  for (int i = 0; i < elements * bytes / kMaxAccessBytes; ++i) {
    const Value piece = c::Load(c::Reinterpret(c::kU32x4, address) + i);
    window.packed.push_back(LoadIf(code, wanted & inside, piece));
  }
  return window;
}

// The vector, packed as an ordinary access would give it.
Value BodyEmitter::CutFromWindow(int number, const Position& position, const Issued& issued) {
  const MemoryAccess& access = facts.accesses()[number];
  const Window window = facts.WindowOf(number, layout.axis);
  const int width = kMaxAccessBytes / ElementBytes(access), lanes = position.lanes();
  Lanes cut, single;
  for (int lane = 0; lane < lanes; ++lane) {
    const int element = window.offset + lane * window.stride;
    Value piece = issued.packed[element / width];
    if (issued.shift.has_value()) {
      const Value& next = issued.packed[element / width + 1];
      piece = code.Let(c::Call({Intrinsic::kRealign}, {piece, next, issued.shift}));
    }
    cut.push_back(Unpack(access.dtype, width, piece, element % width));
    single.push_back(c::Load(Address(access, position) + lane * window.stride));
  }
  return code.LetIf(issued.skipped, Pack(access.dtype, single, 0, lanes),
                    Pack(access.dtype, cut, 0, lanes));
}

int BodyEmitter::ArrayWidth(DType dtype, uint64_t axes, const Position& position) const {
  if (layout.peeled()) return 1;
  return std::min(position.LanesAlong(axes), kMaxAccessBytes / ByteSize(dtype));
}

Value BodyEmitter::ArrayIndex(uint64_t axes, const Position& position, int lane) {
  const uint64_t fastest = axes & AxisBit(layout.axis);
  const Expr others = LinearPosition(section, axes & ~fastest);
  return Index(others * facts.Count(fastest) + LinearPosition(section, fastest), position, lane);
}

Lanes BodyEmitter::ReadArray(const Value& array, DType dtype, uint64_t axes,
                             const Position& position, const Value& condition) {
  const int width = ArrayWidth(dtype, axes, position);
  Lanes lanes;
  for (int lane = 0; lane < position.LanesAlong(axes); lane += width) {
    const Value from = array + ArrayIndex(axes, position, lane);
    const Value packed = LoadIf(code, condition, PackedAt(from, dtype, width));
    for (int i = 0; i < width; ++i) lanes.push_back(code.Let(Unpack(dtype, width, packed, i)));
  }
  return lanes;
}

void BodyEmitter::WriteArray(const Value& array, DType dtype, uint64_t axes,
                             const Position& position, const Value& condition,
                             const Lanes& values) {
  const int width = ArrayWidth(dtype, axes, position);
  for (int lane = 0; lane < position.LanesAlong(axes); lane += width) {
    const Value to = array + ArrayIndex(axes, position, lane);
    code.Assign(PackedAt(to, dtype, width), Pack(dtype, values, lane, width), condition);
  }
}

}  // namespace crossfuse::simt
