#include "tile/compute.h"

#include <optional>
#include <utility>

#include "c/scalar_ops.h"

namespace crossfuse::tile {
namespace {

// The scalar unit may have no doubles, so none is written as a literal.
Value Constant(const Literal& literal) {
  if (literal.dtype != DType::kF64) return c::Constant(literal);
  return c::FromBits(DType::kF64, c::Constant(c::kU64, literal.bits));
}

Tile Uniform(DType dtype, Value scalar) { return {.dtype = dtype, .scalar = std::move(scalar)}; }

// Brings an i32 back into the range of a narrower integer.
Tile Wrap(TileBuilder& b, const Tile& x, DType dtype, Region region) {
  const Tile wrapped = b.New(dtype, x.layout, region);
  b.Vector(NarrowFunction("wrap", dtype), {wrapped.storage->address, x.storage->address}, x.layout);
  return wrapped;
}

bool Wraps(DType dtype) { return IsInteger(dtype) && Held(dtype) != dtype; }

// Whether the op's result on narrow integers, computed as i32, always fits their type.
bool KeepsRange(Op op) {
  return op == Op::kSelect || op == Op::kMin || op == Op::kMax || op == Op::kAnd || op == Op::kOr ||
         op == Op::kXor || op == Op::kShr;
}

std::optional<Tile> OnVectors(TileBuilder& b, Op op, DType dtype, std::vector<Tile> operands,
                              const Layout& layout, Region region) {
  const DType from = operands.back().dtype;
  if ((op == Op::kCast && dtype == DType::kBool) || (op == Op::kNot && from == DType::kBool)) {
    operands.push_back(Uniform(from, Constant(Literal::FromInt(from, 0))));
    op = op == Op::kCast ? Op::kNe : Op::kEq;
  }
  const bool converts = op == Op::kCast || op == Op::kBitcast;
  if (converts && Wraps(dtype) && Held(from) == DType::kI32) {
    return Wrap(b, b.Expand(operands[0], layout), dtype, region);
  }
  if (converts &&
      (op == Op::kCast ? Held(from) == Held(dtype) : Held(from) == from && Held(dtype) == dtype)) {
    Tile same = operands[0];
    same.dtype = dtype;
    if (b.Expand(operands[0], layout).storage != same.storage) return std::nullopt;
    return same;
  }
  // The cast to u8 goes through i64, and the other narrow ones through i32.
  if (op == Op::kBitcast || (op == Op::kCast && dtype == DType::kU8)) return std::nullopt;

  const bool commutes = op == Op::kAdd || op == Op::kMul || op == Op::kMin || op == Op::kMax;
  if (commutes && !operands[0].storage) std::swap(operands[0], operands[1]);
  const bool takes_scalar =
      operands.size() == 2 && !operands[1].storage && b.Has(VectorFunction("vs", op, from));
  const std::string function = VectorFunction(takes_scalar ? "vs" : "v", op, from, dtype);
  if (!b.Has(function)) return std::nullopt;

  const bool wraps = Wraps(dtype) && !KeepsRange(op);
  std::vector<Value> arguments(1);
  for (Tile& x : operands) {
    const bool scalar = takes_scalar && &x == &operands.back();
    if (!scalar) x = b.Expand(x, layout);
    arguments.push_back(scalar ? x.scalar : x.storage->address);
  }
  const Tile result = b.New(dtype, layout, wraps ? Region::kTemporary : region);
  arguments[0] = result.storage->address;
  b.Vector(function, std::move(arguments), layout);
  return wraps ? Wrap(b, result, dtype, region) : result;
}

// The instruction at the present element.
Value OnScalars(TileBuilder& b, const Instr& instr, const Layout& layout) {
  if (instr.kind == Instr::Kind::kIndex) {
    return c::Cast(c::TypeOf(instr.dtype), b.Index(instr.index, layout.axes()));
  }
  if (instr.kind == Instr::Kind::kTest) return b.Holds(instr.guard, layout.axes());
  std::vector<Value> operands;
  for (const int32_t id : instr.operands) operands.push_back(b.code.Let(b.Read(b.known.at(id))));
  const auto flag = [&](int word, const Value& bad) {
    b.code.Do(Call(Primitive::kWrite, {FaultWords() + 8 * word, Ticket()}),
              b.Holds(instr.guard, layout.axes()) & bad);
  };
  if (instr.kind == Instr::Kind::kCheckIndex) {
    const Value bad =
        b.code.Let(c::Cast(c::kU64, operands[0]) >= c::Cast(c::kU64, SizeValue(instr.index)));
    flag(kIndexFaultWord, bad);
    return c::Select(bad, 0, operands[0]);
  }
  if (CanFault(instr.op, instr.dtype)) flag(kDivisionFaultWord, operands[1] == 0);
  DType from = b.known.at(instr.operands.back()).dtype;
  // The scalar unit may convert only signed integers to floats.
  if (instr.op == Op::kCast && IsFloat(instr.dtype) && !IsFloat(from) && !IsSignedInteger(from)) {
    operands[0] = c::Cast(c::kI32, operands[0]);
    from = DType::kI32;
  }
  return c::Apply(instr.op, from, instr.dtype, operands);
}

DType TypeOf(const TileBuilder& b, const Stage& stage) {
  return b.section.body[stage.operands[0]].dtype;
}

Value IdentityOf(const TileBuilder& b, const Stage& stage) {
  return Constant(Identity(stage.combiner, TypeOf(b, stage)));
}

// Narrow integers are combined as the i32 that holds them, and wrap at the end.
Tile AsHeld(Tile x) {
  x.dtype = Held(x.dtype);
  return x;
}

// Combines runs of elements in place, on whichever unit can.
class RunCombiner {
 public:
  RunCombiner(TileBuilder& b, const Stage& stage)
      : b_(b),
        combiner_(stage.combiner),
        function_(VectorFunction("v", Info(combiner_).op.value(), TypeOf(b, stage))) {
    b.Use(on_vectors() ? Unit::kVector : Unit::kScalar);
    b.scalar_loops += !on_vectors();
  }

  bool on_vectors() const { return b_.Has(function_); }

  void Run(const Tile& to, const Value& to_start, const Tile& from, const Value& from_start,
           const Value& count) const {
    const int bytes = ByteSize(Held(to.dtype));
    if (on_vectors()) {
      const Value target = to.storage->At(to_start * bytes);
      return b_.code.Do(c::CallText(c::kVoid, function_,
                                    {target, target, from.storage->At(from_start * bytes), count}));
    }
    b_.code.For(0, count, 1, [&](const Value& i) {
      const Value both = c::Combine(combiner_, Held(to.dtype), b_.Read(AsHeld(to), to_start + i),
                                    b_.Read(AsHeld(from), from_start + i));
      b_.Write(to, both, to_start + i);
    });
  }

 private:
  TileBuilder& b_;
  const Combiner combiner_;
  const std::string function_;
};

// The most positions that any tile has along an axis.
Value Span(const TileBuilder& b, int axis) {
  return c::Cast(c::kI32, SizeValue(Min(b.section.extents[axis], b.tiling.step(axis))));
}

// Adds the second half of the lines to the first, until one is left.
void FoldLines(TileBuilder& b, const RunCombiner& combiner, const Tile& tile, const Value& lanes) {
  const int pitch = tile.layout.pitch;
  const Value lines = b.code.Variable(Span(b, tile.layout.line_axis));
  b.code.While(lines > 1, [&] {
    const Value kept = b.code.Let((lines + 1) / 2), count = (lines - kept) * pitch;
    if (combiner.on_vectors()) {
      combiner.Run(tile, 0, tile, kept * pitch, count);
    } else {  // The ends of lines may be unwritten, and the scalar unit pays for each element.
      b.code.For(0, count, pitch,
                 [&](const Value& at) { combiner.Run(tile, at, tile, at + kept * pitch, lanes); });
    }
    b.code.Assign(lines, kept);
  });
}

// The same for the lanes of each line. Halves must start aligned, so the last few lanes are left to
// the dialect's horizontal fold, or else to the scalar unit.
Tile FoldLanes(TileBuilder& b, const Stage& stage, const RunCombiner& combiner, const Tile& tile,
               const Value& lines, const Layout& row) {
  const std::string fold = VectorFunction("v_fold", Info(stage.combiner).op.value(), tile.dtype);
  const int words = b.machine.block_words, pitch = tile.layout.pitch;
  const Value lanes = b.code.Variable(Span(b, tile.layout.lane_axis));
  b.code.While(lanes > (b.Has(fold) ? b.machine.granule : words), [&] {
    const Value kept = b.code.Let((lanes + (2 * words - 1)) / (2 * words) * words);
    b.code.For(0, lines * pitch, pitch,
               [&](const Value& at) { combiner.Run(tile, at, tile, at + kept, lanes - kept); });
    b.code.Assign(lanes, kept);
  });
  const Tile held = AsHeld(tile), result = b.New(held.dtype, row);
  b.Use(b.Has(fold) ? Unit::kVector : Unit::kScalar);
  if (b.Has(fold)) {
    b.code.Do(c::CallText(c::kVoid, fold,
                          {result.storage->address, tile.storage->address,
                           pitch * ByteSize(held.dtype), lines, lanes}));
    return result;
  }
  b.code.For(0, lines, 1, [&](const Value& line) {
    const Value total = b.code.Variable(b.Read(held, line * pitch));
    b.code.For(1, lanes, 1, [&](const Value& i) {
      b.code.Assign(total,
                    c::Combine(stage.combiner, held.dtype, total, b.Read(held, line * pitch + i)));
    });
    b.Write(result, total, line);
  });
  return result;
}

}  // namespace

Tile Compute(TileBuilder& b, int32_t id, Region region) {
  const Instr& instr = b.section.body[id];
  if (instr.kind == Instr::Kind::kConstant) return Uniform(instr.dtype, Constant(instr.literal));
  if (instr.kind == Instr::Kind::kScalar) {
    return Uniform(instr.dtype, c::FromBits(instr.dtype, ScalarBits(instr.ref)));
  }
  const Layout layout = b.LayoutOf(b.dependence[id].axes);
  bool uniform = layout.lane_axis < 0;
  ForEachInput(instr, [&](int32_t input) { uniform &= !b.known.at(input).storage; });
  // The two units may round these differently, and a value that is computed twice must not differ.
  const bool inexact = instr.kind == Instr::Kind::kOp &&
                       (Info(instr.op).ulp > 0 || instr.op == Op::kDiv || instr.op == Op::kSqrt);
  if (instr.kind == Instr::Kind::kOp && (!uniform || inexact)) {
    std::vector<Tile> operands;
    for (const int32_t operand : instr.operands) operands.push_back(b.known.at(operand));
    if (auto result = OnVectors(b, instr.op, instr.dtype, std::move(operands), layout, region)) {
      return *result;
    }
  }
  if (uniform) return Uniform(instr.dtype, b.code.Let(OnScalars(b, instr, layout)));
  const Tile result = b.New(instr.dtype, layout, region);
  if (instr.kind == Instr::Kind::kIndex && instr.dtype == DType::kI32 && layout.lane_axis >= 0 &&
      instr.index == b.section.axis(layout.lane_axis)) {
    b.Use(Unit::kVector);
    b.Do(Primitive::kAddScalar,
         {result.storage->address, b.Table(1, layout.pitch, 0, 1),
          c::Cast(c::kI32, TileStart(layout.lane_axis)), b.Granules(layout)});
  } else {
    b.ForEach(layout, [&] { b.Write(result, OnScalars(b, instr, layout)); });
  }
  return result;
}

Tile NewAccumulator(TileBuilder& b, const Stage& stage, const Layout& layout) {
  const Tile accumulator = b.New(TypeOf(b, stage), layout);
  b.Fill(accumulator, IdentityOf(b, stage), layout.size());
  return accumulator;
}

void Accumulate(TileBuilder& b, const Stage& stage, const Tile& accumulator, const Tile& x) {
  const RunCombiner combiner(b, stage);
  const Layout& layout = x.layout;
  if (layout.line_axis < 0) return combiner.Run(accumulator, 0, x, 0, layout.Lanes());
  // Lines with no gaps between them make a single run.
  const Value dense = layout.Lanes() == layout.pitch, end = layout.Elements();
  b.code.For(0, end, c::Select(dense, end, layout.pitch), [&](const Value& at) {
    combiner.Run(accumulator, at, x, at, c::Select(dense, end, layout.Lanes()));
  });
}

void Drain(TileBuilder& b, const Stage& stage, const Tile& to, const Tile& from) {
  RunCombiner(b, stage).Run(to, 0, from, 0, from.layout.size());
  b.Fill(from, IdentityOf(b, stage), from.layout.size());
}

Tile Fold(TileBuilder& b, const Stage& stage, const Tile& tile, uint64_t kept) {
  const Layout &layout = tile.layout, row = b.LayoutOf(kept);
  const bool lines = AxisBit(layout.line_axis) & ~kept, lanes = AxisBit(layout.lane_axis) & ~kept;
  const RunCombiner combiner(b, stage);
  if (lines) FoldLines(b, combiner, tile, lanes ? Span(b, layout.lane_axis) : layout.Lanes());
  Tile result = tile;
  if (lanes) {
    result = FoldLanes(b, stage, combiner, tile, lines ? 1 : layout.Lines(), row);
  } else if (lines) {
    result.layout = row;
    result = b.Copy(result, row);
  }
  result.dtype = tile.dtype;
  return Wraps(tile.dtype) ? Wrap(b, result, tile.dtype, Region::kTemporary) : result;
}

Tile Scan(TileBuilder& b, const Stage& stage, const Tile& x, const Tile& carry) {
  const Tile result = b.New(x.dtype, b.LayoutOf(kAllAxes));
  b.ForEach(result.layout, [&] {
    const Value next = b.code.Let(c::Combine(stage.combiner, x.dtype, b.Read(carry), b.Read(x)));
    b.Write(carry, next);
    b.Write(result, next);
  });
  return result;
}

}  // namespace crossfuse::tile
