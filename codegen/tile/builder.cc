#include "tile/builder.h"

#include <algorithm>
#include <utility>

#include "c/scalar_ops.h"

namespace crossfuse::tile {
namespace {

using enum Primitive;

Value Address(int64_t bytes) { return c::Constant(c::kU32, bytes); }

// What Finish declares. The last three change with every step.
Value Tables() { return c::Name(c::kU32, "tables"); }
Value Side() { return c::Name(c::kI32, "side", /*is_variable=*/true); }
Value Inputs() { return c::Name(c::kU32, "in", /*is_variable=*/true); }
Value Outputs() { return c::Name(c::kU32, "out", /*is_variable=*/true); }

Value PositionIn(const Layout& layout, const Value& given) {
  if (given.has_value()) return given;
  const Value lane = Counter(layout.lane_axis);
  return layout.line_axis < 0 ? lane : Counter(layout.line_axis) * layout.pitch + lane;
}

Value HeldBits(const Tile& tile, const Value& scalar) {
  return c::Cast(c::Unsigned(BitWidth(Held(tile.dtype))), c::ToBits(Held(tile.dtype), scalar));
}

}  // namespace

Value IndexValue(const Expr& e, absl::FunctionRef<Value(Var)> variable) {
  const auto sides = [&] {
    return std::array{IndexValue(e.lhs(), variable), IndexValue(e.rhs(), variable)};
  };
  switch (e.kind()) {
    case Expr::Kind::kVar:
      return e.var().kind == VarKind::kSymbol ? SymbolValue(e.var().index) : variable(e.var());
    case Expr::Kind::kFloorDiv: return c::CallText(c::kI64, "xf_floor_div", sides());
    case Expr::Kind::kMod: return c::CallText(c::kI64, "xf_floor_mod", sides());
    case Expr::Kind::kMin: return c::Call({Op::kMin, DType::kI64}, sides());
    case Expr::Kind::kMax: return c::Call({Op::kMax, DType::kI64}, sides());
    case Expr::Kind::kConstant: return c::Constant(c::kI64, e.constant());
    case Expr::Kind::kSum: break;
  }
  Value sum = 0;
  for (const Term& term : e.terms()) {
    Value product = IndexValue(term.factors[0], variable);
    for (const Expr& factor : absl::MakeSpan(term.factors).subspan(1)) {
      product = product * IndexValue(factor, variable);
    }
    sum = sum + product * term.coefficient;
  }
  return e.constant() == 0 ? sum : sum + e.constant();
}

Value SizeValue(const Expr& e) {
  return IndexValue(e, [](Var) { return Value(); });
}

TileBuilder::TileBuilder(const LoopNest& nest, const Context& context)
    : section(nest.section),
      tiling(nest.tiling),
      machine(context.machine),
      dependence(AnalyzeDependence(section)),
      library_(context.dialect.library()) {
  for (int i = 0; i < std::ssize(context.buffers); ++i) buffers.push_back(BufferPointer(i));
}

Layout TileBuilder::LayoutOf(uint64_t axes) const {
  const bool lines = axes & AxisBit(tiling.line_axis), lanes = axes & AxisBit(tiling.lane_axis);
  if (lines && lanes) return {tiling.line_axis, tiling.lane_axis, tiling.lines, tiling.lanes};
  if (lanes) return {.lane_axis = tiling.lane_axis, .pitch = tiling.lanes};
  return {.lane_axis = lines ? tiling.line_axis : -1,
          .pitch = static_cast<int>(RoundUp(lines ? tiling.lines : 1, machine.block_words))};
}

Value TileBuilder::Granules(const Layout& layout) const {
  const int granule = machine.granule;
  if (layout.size() <= granule) return granule;
  if (layout.line_axis >= 0 && layout.pitch % granule == 0) return layout.Elements();
  return (layout.Elements() + (granule - 1)) / granule * granule;
}

Storage TileBuilder::Allocate(int64_t elements, int element_bytes, Region region) {
  const int64_t bytes = RoundUp(elements, machine.granule) * element_bytes;
  const int r = static_cast<int>(region);
  if (region != Region::kTemporary) {
    const int64_t start = std::exchange(used_[r], used_[r] + bytes);
    peak_[r] = std::max(peak_[r], used_[r]);
    const Value base = region == Region::kInput ? Inputs() : Outputs();
    return Storage(new Allocation{base + Address(start), region});
  }
  int64_t start = 0;
  for (const auto& [begin, end] : taken_) {
    if (begin - start >= bytes) break;
    start = end;
  }
  taken_[start] = start + bytes;
  peak_[r] = std::max(peak_[r], start + bytes);
  return Storage(new Allocation{Address(start), region}, [this, start](const Allocation* freed) {
    taken_.erase(start);
    delete freed;
  });
}

Tile TileBuilder::New(DType dtype, const Layout& layout, Region region) {
  return {dtype, layout, Allocate(layout.size(), ByteSize(Held(dtype)), region)};
}

Value TileBuilder::Table(int lines, int pitch, int line_step, int lane_step) {
  const auto [entry, is_new] =
      tables_.try_emplace({lines, pitch, lines == 1 ? 0 : line_step, lane_step}, table_bytes_);
  if (is_new) table_bytes_ += RoundUp(int64_t{lines} * pitch, machine.granule) * 4;
  return Tables() + Address(entry->second);
}

void TileBuilder::Do(Primitive primitive, absl::Span<const Value> arguments, DType element) {
  code.Do(Call(primitive, arguments, element));
}

void TileBuilder::Use(Unit unit) {
  if (std::exchange(unit_, unit) == unit) return;
  Do(unit == Unit::kScalar ? kVectorToScalar : kScalarToVector);
}

void TileBuilder::Step(c::Code::Body load, c::Code::Body compute, c::Code::Body store) {
  used_ = {};
  Use(Unit::kVector);
  Do(kBeforeLoads, {Side()});
  load();
  Do(kBeforeCompute, {Side()});
  compute();
  Use(Unit::kVector);
  Do(kBeforeStores, {Side()});
  store();
  Do(kAfterStores, {Side()});
  code.Assign(Side(), Side() ^ 1);
  code.Assign(Inputs(), Inputs() ^ c::Name(c::kU32, "other_in"));
  code.Assign(Outputs(), Outputs() ^ c::Name(c::kU32, "other_out"));
}

c::Block TileBuilder::Finish() {
  const auto [temporaries, input, output] = peak_;
  const int64_t inputs = temporaries + table_bytes_, outputs = inputs + 2 * input;
  c::Code all;
  all.Let(Address(temporaries), Tables()->name);
  all.Variable(0, Side()->name);
  all.Variable(Address(inputs), Inputs()->name);
  all.Variable(Address(outputs), Outputs()->name);
  // The bits in which the two sides' addresses differ.
  all.Let(Address(inputs ^ (inputs + input)), "other_in");
  all.Let(Address(outputs ^ (outputs + output)), "other_out");
  all.Do(Call(kBegin));
  for (const auto& [table, offset] : tables_) {
    const auto [lines, pitch, line_step, lane_step] = table;
    all.Do(c::CallText(
        c::kVoid, "xf_ramp",
        {Tables() + Address(offset), lines, pitch, line_step, lane_step, machine.block_words}));
  }
  for (c::Statement& statement : code.Finish()) all.Append(std::move(statement));
  all.Do(Call(kEnd));
  return all.Finish();
}

void TileBuilder::Vector(const std::string& function, std::vector<Value> arguments,
                         const Layout& layout) {
  Use(Unit::kVector);
  arguments.push_back(Granules(layout));
  std::vector<Storage> temporaries;
  while (std::ssize(arguments) < library_.parameters.at(function)) {
    arguments.push_back(temporaries.emplace_back(Allocate(layout.size(), 4))->address);
  }
  code.Do(c::CallText(c::kVoid, function, arguments));
}

void TileBuilder::ForEach(int axis, c::Code::Body body) {
  if (axis < 0) return body();
  code.For(0, TileExtent(axis), 1, [&](const Value&) { body(); }, Counter(axis)->name);
}

void TileBuilder::ForEach(const Layout& layout, c::Code::Body body) {
  Use(Unit::kScalar);
  scalar_loops += layout.lane_axis >= 0;
  ForEach(layout.line_axis, [&] { ForEach(layout.lane_axis, body); });
}

Value TileBuilder::Read(const Tile& tile, const Value& position) const {
  if (!tile.storage) return tile.scalar;
  return c::FromBits(
      tile.dtype,
      Call(kGet, {tile.storage->address, PositionIn(tile.layout, position)}, Held(tile.dtype)));
}

void TileBuilder::Write(const Tile& tile, const Value& scalar, const Value& position) {
  Do(kSet, {tile.storage->address, PositionIn(tile.layout, position), HeldBits(tile, scalar)},
     Held(tile.dtype));
}

Value TileBuilder::Index(const Expr& e, uint64_t looped) const {
  return IndexValue(e, [&](Var var) {
    const int i = var.index;
    if (var.kind == VarKind::kValue) return Read(known.at(i));
    return looped & AxisBit(i) ? TileStart(i) + Counter(i) : TileStart(i);
  });
}

Value TileBuilder::Holds(const Guard& guard, uint64_t looped) const {
  Value all = true;
  for (const Expr& condition : guard) all = all & (Index(condition, looped) >= 0);
  return all;
}

void TileBuilder::Fill(const Tile& tile, const Value& scalar, const Value& count) {
  if (ByteSize(tile.dtype) == 8) {
    Use(Unit::kScalar);
    return code.For(0, count, 1, [&](const Value& i) { Write(tile, scalar, i); });
  }
  Use(Unit::kVector);
  Do(kFill, {tile.storage->address, HeldBits(tile, scalar), count}, Held(tile.dtype));
}

Tile TileBuilder::Expand(const Tile& tile, const Layout& layout) {
  return tile.storage && tile.layout.axes() == layout.axes() ? tile : Copy(tile, layout);
}

Tile TileBuilder::Copy(const Tile& tile, const Layout& layout, Region region) {
  const Tile copy = New(tile.dtype, layout, region);
  const int bytes = ByteSize(Held(tile.dtype));
  if (!tile.storage) {
    Fill(copy, tile.scalar, layout.Elements());
  } else if (tile.layout.axes() == layout.axes()) {
    Use(Unit::kVector);
    Do(kCopy, {copy.storage->address, tile.storage->address, Granules(layout) * bytes});
  } else if (bytes == 8) {
    ForEach(layout, [&] { Write(copy, Read(tile)); });
  } else {
    const Value offsets =
        Table(layout.lines, layout.pitch, tile.layout.stride(layout.line_axis) * bytes,
              tile.layout.stride(layout.lane_axis) * bytes);
    Use(Unit::kVector);
    Do(kGather, {copy.storage->address, tile.storage->address, offsets, layout.Elements()},
       Held(tile.dtype));
  }
  return copy;
}

}  // namespace crossfuse::tile
