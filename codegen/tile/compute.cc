#include "tile/compute.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "simt/scalar_ops.h"

namespace crossfuse::tile {
namespace {

using absl::StrCat;
using simt::Call;
using Region = Frame::Region;
using Unit = Frame::Unit;

// The scalar unit may have no doubles, so none is written as a literal.
std::string Constant(const Literal& literal) {
  if (literal.dtype != DType::kF64) return simt::Constant(literal);
  return simt::FromBits(DType::kF64, StrCat(literal.bits, "u"));
}

Value Uniform(DType dtype, std::string scalar) {
  return {.dtype = dtype, .scalar = std::move(scalar)};
}

std::string Function(absl::string_view form, absl::string_view op, DType dtype) {
  return StrCat("xf_", form, "_", op, "_", Name(Held(dtype)));
}

// Brings an i32 back into the range of a narrower integer.
Value Wrap(Frame& frame, const Value& x, DType dtype, Region region) {
  const Value wrapped = frame.New(dtype, x.shape, region);
  frame.Vector(StrCat("xf_v_wrap_", Name(dtype)), {*wrapped.slot, *x.slot}, x.shape);
  return wrapped;
}

bool Wraps(DType dtype) { return IsInteger(dtype) && Held(dtype) != dtype; }

std::optional<Value> OnVectors(Frame& frame, Op op, DType dtype, std::vector<Value> operands,
                               const Shape& shape, Region region) {
  const DType from = operands.back().dtype;
  if ((op == Op::kCast && dtype == DType::kBool) || (op == Op::kNot && from == DType::kBool)) {
    operands.push_back(Uniform(from, Constant(Literal::FromInt(from, 0))));
    op = op == Op::kCast ? Op::kNe : Op::kEq;
  }
  const bool converts = op == Op::kCast || op == Op::kBitcast;
  if (converts && Wraps(dtype) && Held(from) == DType::kI32) {
    return Wrap(frame, frame.Expand(operands[0], shape), dtype, region);
  }
  if (converts &&
      (op == Op::kCast ? Held(from) == Held(dtype) : Held(from) == from && Held(dtype) == dtype)) {
    Value same = operands[0];
    same.dtype = dtype;
    return frame.Expand(operands[0], shape).slot == same.slot ? std::optional(same) : std::nullopt;
  }
  // The cast to u8 goes through i64, and the other narrow ones through i32.
  if (op == Op::kBitcast || (op == Op::kCast && dtype == DType::kU8)) return std::nullopt;

  const bool commutes = op == Op::kAdd || op == Op::kMul || op == Op::kMin || op == Op::kMax;
  if (commutes && !operands[0].slot) std::swap(operands[0], operands[1]);
  std::string function = Function("vs", Info(op).name, from);
  const bool takes_scalar = operands.size() == 2 && !operands[1].slot && frame.Has(function);
  if (!takes_scalar) function = Function("v", Info(op).name, from);
  if (op == Op::kCast) absl::StrAppend(&function, "_", Name(Held(dtype)));
  if (!frame.Has(function)) return std::nullopt;

  const bool keeps_range = op == Op::kSelect || op == Op::kMin || op == Op::kMax ||
                           (op >= Op::kAnd && op <= Op::kXor) || op == Op::kShr;
  const bool wraps = Wraps(dtype) && !keeps_range;
  std::vector<std::string> arguments(1);
  for (Value& x : operands) {
    const bool scalar = takes_scalar && &x == &operands.back();
    if (!scalar) x = frame.Expand(x, shape);
    arguments.push_back(scalar ? x.scalar : *x.slot);
  }
  const Value result = frame.New(dtype, shape, wraps ? Region::kTemporary : region);
  arguments[0] = *result.slot;
  frame.Vector(function, std::move(arguments), shape);
  return wraps ? Wrap(frame, result, dtype, region) : result;
}

void Flag(Frame& frame, const Instr& instr, const Shape& shape, const std::string& bad, int word) {
  frame.code.When(simt::Both(frame.Holds(instr.guard, shape.axes()), bad),
                  StrCat("xf_write<u64>(faults + ", 8 * word, ", ticket);"));
}

// The instruction at the present element.
std::string OnScalars(Frame& frame, const Instr& instr, const Shape& shape) {
  if (instr.kind == Instr::Kind::kIndex) {
    return StrCat("(", Name(instr.dtype), ")", frame.Index(instr.index, shape.axes()));
  }
  if (instr.kind == Instr::Kind::kTest) {
    return instr.guard.empty() ? "true" : frame.Holds(instr.guard, shape.axes());
  }
  std::vector<std::string> operands;
  for (const int32_t id : instr.operands) {
    const Value& x = frame.known.at(id);
    operands.push_back(frame.code.Read(simt::TypeName(x.dtype), frame.Read(x)));
  }
  if (instr.kind == Instr::Kind::kCheckIndex) {
    const std::string bad = frame.code.Read(
        "bool", StrCat("(u64)", operands[0], " >= (u64)", frame.Index(instr.index, 0)));
    Flag(frame, instr, shape, bad, kIndexFaultWord);
    return simt::Choose(bad, "0", operands[0]);
  }
  if (CanFault(instr.op, instr.dtype)) {
    Flag(frame, instr, shape, StrCat("(", operands[1], " == 0)"), kDivisionFaultWord);
  }
  DType from = frame.known.at(instr.operands.back()).dtype;
  // The scalar unit may convert only signed integers to floats.
  if (instr.op == Op::kCast && IsFloat(instr.dtype) && !IsFloat(from) && !IsSignedInteger(from)) {
    operands[0] = simt::Apply(frame.scalar_dialect, Op::kCast, from, DType::kI32, operands);
    from = DType::kI32;
  }
  return simt::Apply(frame.scalar_dialect, instr.op, from, instr.dtype, operands);
}

absl::string_view OpName(Combiner combiner) {
  return combiner == Combiner::kSum ? "add" : combiner == Combiner::kProd ? "mul" : Name(combiner);
}

DType TypeOf(const Frame& frame, const Stage& stage) {
  return frame.section.body[stage.operands[0]].dtype;
}

// Combines runs of elements in place. Narrow integers are left to wrap at the end.
class Combining {
 public:
  Combining(Frame& frame, const Stage& stage)
      : frame_(frame),
        combiner_(stage.combiner),
        dtype_(Held(TypeOf(frame, stage))),
        function_(Function("v", OpName(combiner_), dtype_)),
        vector_(frame.Has(function_)) {
    frame.Use(vector_ ? Unit::kVector : Unit::kScalar);
    frame.scalar_loops += !vector_;
  }

  bool on_vectors() const { return vector_; }

  void Run(const Value& to, const std::string& to_start, const Value& from,
           const std::string& from_start, const std::string& count) const {
    simt::Code& code = frame_.code;
    if (vector_) {
      const std::string target = StrCat(*to.slot, " + (", to_start, ") * 4");
      return code.Line(
          Call(function_, target, target, StrCat(*from.slot, " + (", from_start, ") * 4"), count),
          ";");
    }
    code.Open(StrCat("for (i32 e = 0; e < ", count, "; ++e)"));
    frame_.Write(Wide(to),
                 Both(frame_.Read(Wide(to), to_start + " + e"),
                      frame_.Read(Wide(from), from_start + " + e")),
                 to_start + " + e");
    code.Close();
  }

  std::string Both(const std::string& a, const std::string& b) const {
    return simt::Combine(frame_.scalar_dialect, combiner_, dtype_, a, b);
  }

  Value Wide(Value x) const {
    x.dtype = dtype_;
    return x;
  }

 private:
  Frame& frame_;
  const Combiner combiner_;
  const DType dtype_;
  const std::string function_;
  const bool vector_;
};

std::string IdentityOf(const Frame& frame, const Stage& stage) {
  return Constant(Identity(stage.combiner, TypeOf(frame, stage)));
}

// The most positions that any tile has along an axis.
std::string Span(const Frame& frame, int axis) {
  return Call("(i32)xf_min_i64", frame.Index(frame.section.extents[axis], 0),
              frame.tiling.step(axis));
}

}  // namespace

Value Compute(Frame& frame, int32_t id, Region region) {
  const Instr& instr = frame.section.body[id];
  if (instr.kind == Instr::Kind::kConstant) return Uniform(instr.dtype, Constant(instr.literal));
  if (instr.kind == Instr::Kind::kScalar) {
    return Uniform(instr.dtype, simt::FromBits(instr.dtype, StrCat("k", instr.ref)));
  }
  const Shape shape = frame.ShapeOf(frame.dependence[id].axes);
  bool uniform = shape.lane_axis < 0;
  ForEachInput(instr, [&](int32_t input) { uniform &= !frame.known.at(input).slot; });
  // The two units may round these differently, and a value that is computed twice must not differ.
  const bool inexact = instr.kind == Instr::Kind::kOp &&
                       (Info(instr.op).ulp > 0 || instr.op == Op::kDiv || instr.op == Op::kSqrt);
  if (instr.kind == Instr::Kind::kOp && (!uniform || inexact)) {
    std::vector<Value> operands;
    for (const int32_t operand : instr.operands) operands.push_back(frame.known.at(operand));
    if (auto result = OnVectors(frame, instr.op, instr.dtype, std::move(operands), shape, region)) {
      return *result;
    }
  }
  if (uniform) {
    return Uniform(instr.dtype,
                   frame.code.Read(simt::TypeName(instr.dtype), OnScalars(frame, instr, shape)));
  }
  const Value result = frame.New(instr.dtype, shape, region);
  if (instr.kind == Instr::Kind::kIndex && instr.dtype == DType::kI32 && shape.lane_axis >= 0 &&
      instr.index == frame.section.axis(shape.lane_axis)) {
    frame.Vector(
        "xf_vs_add_i32",
        {*result.slot, frame.Table(1, shape.pitch, 0, 1), StrCat("(i32)a", shape.lane_axis)},
        shape);
  } else {
    frame.ForEach(shape, [&] { frame.Write(result, OnScalars(frame, instr, shape)); });
  }
  return result;
}

Value NewAccumulator(Frame& frame, const Stage& stage, const Shape& shape) {
  const Value accumulator = frame.New(TypeOf(frame, stage), shape);
  frame.Fill(accumulator, IdentityOf(frame, stage), StrCat(shape.size()));
  return accumulator;
}

void Accumulate(Frame& frame, const Stage& stage, const Value& accumulator, const Value& x) {
  const Combining combining(frame, stage);
  const Shape& shape = x.shape;
  if (shape.line_axis < 0) return combining.Run(accumulator, "0", x, "0", shape.Lanes());
  const std::string whole = StrCat(shape.Lanes(), " == ", shape.pitch);
  frame.code.Open(StrCat("for (i32 at = 0, end = ", shape.Elements(), "; at < end; at += ", whole,
                         " ? end : ", shape.pitch, ")"));
  combining.Run(accumulator, "at", x, "at", StrCat("(", whole, " ? end : ", shape.Lanes(), ")"));
  frame.code.Close();
}

void Drain(Frame& frame, const Stage& stage, const Value& to, const Value& from) {
  const std::string count = StrCat(from.shape.size());
  Combining(frame, stage).Run(to, "0", from, "0", count);
  frame.Fill(from, IdentityOf(frame, stage), count);
}

Value Fold(Frame& frame, const Stage& stage, const Value& tile) {
  simt::Code& code = frame.code;
  const Shape& shape = tile.shape;
  const uint64_t kept = stage.kind == Stage::Kind::kColumn ? frame.section.inner_axes()
                                                           : frame.section.parallel_axes();
  const auto folds = [&](int axis) { return (Bit(axis) & ~kept) != 0; };
  const Shape row = frame.ShapeOf(kept);
  const Combining combining(frame, stage);
  const std::string pitch = StrCat(shape.pitch);
  if (folds(shape.line_axis)) {
    code.Open(StrCat("for (i32 n = ", Span(frame, shape.line_axis), ", kept; n > 1; n = kept)"));
    code.Line("kept = (n + 1) / 2;");
    if (combining.on_vectors()) {
      combining.Run(tile, "0", tile, "kept * " + pitch, "(n - kept) * " + pitch);
    } else {  // The ends of lines may be unwritten, and the scalar unit pays for each element.
      code.Open(StrCat("for (i32 at = 0; at < (n - kept) * ", pitch, "; at += ", pitch, ")"));
      combining.Run(tile, "at", tile, "at + kept * " + pitch,
                    folds(shape.lane_axis) ? Span(frame, shape.lane_axis) : shape.Lanes());
      code.Close();
    }
    code.Close();
  }
  Value result = tile;
  if (folds(shape.lane_axis)) {
    // Halves must start aligned, so the last few lanes are left to a horizontal fold.
    const std::string fold = Function("v_fold", OpName(stage.combiner), tile.dtype);
    const int words = frame.context.device.alignment / 4;
    const std::string lanes = code.Variable("i32", Span(frame, shape.lane_axis));
    const std::string lines = folds(shape.line_axis) ? "1" : shape.Lines();
    code.Open(StrCat("for (i32 kept; ", lanes, " > ",
                     frame.Has(fold) ? frame.context.device.granule : words, "; ", lanes,
                     " = kept)"));
    code.Line("kept = (", lanes, " + ", 2 * words - 1, ") / ", 2 * words, " * ", words, ";");
    code.Open(StrCat("for (i32 at = 0; at < ", lines, " * ", pitch, "; at += ", pitch, ")"));
    combining.Run(tile, "at", tile, "at + kept", lanes + " - kept");
    code.Close();
    code.Close();
    result = frame.New(Held(tile.dtype), row);
    if (frame.Has(fold)) {
      frame.Use(Unit::kVector);
      code.Line(Call(fold, *result.slot, *tile.slot, shape.pitch * 4, lines, lanes), ";");
    } else {
      frame.Use(Unit::kScalar);
      const Value wide = combining.Wide(tile);
      code.Open(StrCat("for (i32 line = 0; line < ", lines, "; ++line)"));
      const std::string total =
          code.Variable(Name(wide.dtype), frame.Read(wide, "line * " + pitch));
      code.Line("for (i32 e = 1; e < ", lanes, "; ++e) ", total, " = ",
                combining.Both(total, frame.Read(wide, "line * " + pitch + " + e")), ";");
      frame.Write(result, total, "line");
      code.Close();
    }
  } else if (folds(shape.line_axis)) {
    result.shape = row;
    result = frame.Copy(result, row);
  }
  result.dtype = tile.dtype;
  return Wraps(tile.dtype) ? Wrap(frame, result, tile.dtype, Region::kTemporary) : result;
}

Value Scan(Frame& frame, const Stage& stage, const Value& x, const Value& carry) {
  const Value result = frame.New(x.dtype, frame.ShapeOf(~uint64_t{0}));
  frame.ForEach(result.shape, [&] {
    const std::string next = frame.code.Read(
        simt::TypeName(x.dtype), simt::Combine(frame.scalar_dialect, stage.combiner, x.dtype,
                                               frame.Read(carry), frame.Read(x)));
    frame.Write(carry, next);
    frame.Write(result, next);
  });
  return result;
}

}  // namespace crossfuse::tile
