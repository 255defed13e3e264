#include "tile/transfer.h"

#include <algorithm>

#include "simt/scalar_ops.h"

namespace crossfuse::tile {
namespace {

using absl::StrCat;
using simt::Call;
using Region = Frame::Region;
using Unit = Frame::Unit;

std::string EachLine(const Shape& shape) {
  const int i = shape.line_axis;
  return i < 0 ? "" : StrCat("for (i32 j", i, " = 0; j", i, " < n", i, "; ++j", i, ")");
}

std::string LineAddress(const Slot& slot, const Shape& shape, int line_bytes) {
  return shape.line_axis < 0 ? *slot : StrCat(*slot, " + j", shape.line_axis, " * ", line_bytes);
}

// The function that converts between memory's form of a narrow integer and i32.
std::string Conversion(absl::string_view direction, DType dtype) {
  return StrCat("xf_v_", direction, "_", Name(dtype == DType::kBool ? DType::kU8 : dtype));
}

}  // namespace

Transfer::Transfer(Frame& frame, int buffer, const Expr& index, const Guard& guard,
                   const Shape& shape, const Store* store)
    : frame_(frame),
      buffer_(buffer),
      dtype_(frame.context.buffers[buffer].dtype),
      bytes_(ByteSize(dtype_)),
      index_(index),
      guard_(guard),
      shape_(shape),
      store_(store),
      path_(Classify()) {}

Transfer::Transfer(Frame& frame, const Instr& load, const Shape& shape)
    : Transfer(frame, load.ref, load.index, load.guard, shape, nullptr) {}

Transfer::Transfer(Frame& frame, const Store& store, const Shape& shape)
    : Transfer(frame, store.buffer, store.index, store.guard, shape, &store) {}

Transfer::Path Transfer::Classify() const {
  const int lane = shape_.lane_axis;
  const auto stride = [&](const Expr& e, int axis) -> std::optional<Expr> {
    if (axis < 0) return Expr(0);
    const std::optional<Expr> step = StrideOf(e, axis);
    if (!step || AxesOf(e - *step * frame_.section.axis(axis), frame_.dependence) & Bit(axis)) {
      return std::nullopt;
    }
    return step;
  };
  const bool indirect = crossfuse::Classify(index_, guard_) == AccessClass::kIndirect;
  if (store_ && (indirect || store_->mode == Store::Mode::kCombine)) return Path::kElements;
  const std::optional<Expr> along = stride(index_, lane), across = stride(index_, shape_.line_axis);
  if (along && across && !indirect && guard_.empty()) {
    if (lane < 0 || along == Expr(1)) return Path::kBlock;
    if (bytes_ != 2 && bytes_ != 4) return Path::kElements;
    const bool aligned = shape_.lines * bytes_ % frame_.context.device.alignment == 0;
    return across == Expr(1) && aligned ? Path::kTransposed : Path::kStrided;
  }
  // A guard must leave one run of lanes, and for a store all or none.
  const bool runs = std::ranges::all_of(guard_, [&](const Expr& condition) {
    const std::optional<Expr> slope = stride(condition, lane);
    return slope && (store_ ? *slope == 0 : slope->is_constant());
  });
  return along == Expr(1) && runs ? Path::kLines : Path::kElements;
}

std::string Transfer::Address(uint64_t looped) const {
  return StrCat("b", buffer_, " + ", frame_.Index(index_, looped), " * ", bytes_);
}

std::string Transfer::Bytes(int axis) const {
  return axis < 0 ? "0" : frame_.Index(*StrideOf(index_, axis) * bytes_, 0);
}

Slot Transfer::AllocateStaging(Region region) {
  if (path_ != Path::kStrided) return frame_.Allocate(shape_.size(), bytes_, region);
  return frame_.Allocate(int64_t{shape_.size()} * frame_.context.device.alignment / 4, 4, region);
}

void Transfer::Move(absl::string_view direction) {
  simt::Code& code = frame_.code;
  const std::string function = StrCat("xf_", direction, "<", Unsigned(dtype_), ">");
  const int line = shape_.line_axis, block = frame_.context.device.alignment;
  if (path_ == Path::kBlock) {
    return code.Line(Call(function, *staging_, shape_.pitch * bytes_, Address(0), Bytes(line),
                          shape_.Lines(), shape_.Lanes()),
                     ";");
  }
  if (path_ == Path::kTransposed) {
    return code.Line(Call(function, *staging_, shape_.lines * bytes_, Address(0),
                          Bytes(shape_.lane_axis), shape_.Lanes(), shape_.Lines()),
                     ";");
  }
  code.Open(EachLine(shape_));
  code.When(frame_.Holds(guard_, Bit(line)),
            path_ == Path::kStrided
                ? Call(function, LineAddress(staging_, shape_, shape_.pitch * block), block,
                       Address(Bit(line)), Bytes(shape_.lane_axis), shape_.Lanes(), 1) +
                      ";"
                : Call(function, LineAddress(staging_, shape_, shape_.pitch * bytes_), 0,
                       Address(Bit(line)), 0, 1, shape_.Lanes()) +
                      ";");
  code.Close();
}

void Transfer::Gather(const Slot& to, const Slot& from, const std::string& offsets,
                      const std::string& count) {
  frame_.Use(Unit::kVector);
  frame_.code.Line(Call(StrCat("xf_gather<", Unsigned(dtype_), ">"), *to, *from, offsets, count),
                   ";");
}

void Transfer::StartLoad() {
  if (path_ == Path::kLines || path_ == Path::kElements) return;
  staging_ = AllocateStaging(Region::kInput);
  Move("load");
}

// The addresses may come from this very step, so these copies are waited for at once.
void Transfer::LoadLines() {
  simt::Code& code = frame_.code;
  staging_ = AllocateStaging(Region::kTemporary);
  frame_.Use(Unit::kVector);
  if (!guard_.empty()) {
    code.Line(
        Call("xf_fill<u16>", *staging_, 0, StrCat(frame_.Granules(shape_), " * ", bytes_, " / 2")),
        ";");
  }
  code.Line("xf_vector_to_load();");
  if (crossfuse::Classify(index_, guard_) == AccessClass::kIndirect) frame_.Use(Unit::kScalar);
  const uint64_t line = Bit(shape_.line_axis);
  code.Open(EachLine(shape_));
  code.Line("i64 first = 0, end = ", shape_.Lanes(), ";");
  for (const Expr& condition : guard_) {
    code.Line(Call("xf_clip", "first", "end", frame_.Index(condition, line),
                   frame_.Index(*StrideOf(condition, shape_.lane_axis), 0)),
              ";");
  }
  code.When("first < end", Call(StrCat("xf_load_part<", Unsigned(dtype_), ">"),
                                LineAddress(staging_, shape_, shape_.pitch * bytes_), "first",
                                StrCat(Address(line), " + first * ", bytes_), "end - first") +
                               ";");
  code.Close();
  code.Line("xf_load_to_vector();");
  frame_.Use(Unit::kVector);
}

Value Transfer::FinishLoad() {
  if (path_ == Path::kElements) {
    const Value value = frame_.New(dtype_, shape_);
    frame_.ForEach(shape_, [&] {
      const std::string bits = simt::Choose(
          frame_.Holds(guard_, shape_.axes()),
          Call(StrCat("xf_read<", Unsigned(dtype_), ">"), Address(shape_.axes())), "0");
      frame_.Write(value, simt::FromBits(dtype_, bits));
    });
    return value;
  }
  if (path_ == Path::kLines) LoadLines();
  Slot packed = std::move(staging_);
  if (path_ == Path::kTransposed || path_ == Path::kStrided) {
    const int block = frame_.context.device.alignment;
    const Slot spread = std::exchange(packed, frame_.Allocate(shape_.size(), bytes_));
    Gather(packed, spread,
           path_ == Path::kStrided
               ? frame_.Table(shape_.lines, shape_.pitch, shape_.pitch * block, block)
               : frame_.Table(shape_.lines, shape_.pitch, bytes_, shape_.lines * bytes_),
           shape_.Elements());
  }
  if (Held(dtype_) == dtype_) {
    return {.dtype = dtype_, .shape = shape_, .slot = packed, .transient = path_ == Path::kBlock};
  }
  const Value value = frame_.New(dtype_, shape_);
  frame_.Vector(Conversion("widen", dtype_), {*value.slot, *packed}, shape_);
  return value;
}

bool Transfer::StoresInPlace() const {
  return (path_ == Path::kBlock || path_ == Path::kLines) && Held(dtype_) == dtype_;
}

void Transfer::StoreElements(const Value& value) {
  const std::string type = Unsigned(dtype_);
  frame_.ForEach(shape_, [&] {
    simt::Code& code = frame_.code;
    const std::string holds = frame_.Holds(guard_, shape_.axes());
    if (!holds.empty()) code.OpenIf(holds);
    code.Line("XF_GLOBAL u8* address = ", Address(shape_.axes()), ";");
    std::string result = code.Read(simt::TypeName(dtype_), frame_.Read(value));
    if (store_->mode == Store::Mode::kCombine) {
      const std::string old = code.Read(
          simt::TypeName(dtype_), simt::FromBits(dtype_, StrCat("xf_read<", type, ">(address)")));
      result = simt::Combine(frame_.scalar_dialect, store_->combiner, dtype_, old, result);
    }
    code.Line(Call(StrCat("xf_write<", type, ">"), "address", simt::ToBits(dtype_, result)), ";");
    if (!holds.empty()) code.Close();
  });
}

void Transfer::Stage(const Value& value) {
  if (path_ == Path::kElements) return StoreElements(value);
  if (StoresInPlace()) {
    const bool there =
        value.slot && value.slot->starts_with("out") && value.shape.axes() == shape_.axes();
    staging_ = there ? value.slot : frame_.Copy(value, shape_, Region::kOutput).slot;
    return;
  }
  const bool gathers = path_ == Path::kTransposed || path_ == Path::kStrided;
  staging_ = AllocateStaging(Region::kOutput);
  Slot packed = frame_.Expand(value, shape_).slot;
  if (Held(dtype_) != dtype_) {
    const Slot wide =
        std::exchange(packed, gathers ? frame_.Allocate(shape_.size(), bytes_) : staging_);
    frame_.Vector(Conversion("narrow", dtype_), {*packed, *wide}, shape_);
  }
  if (path_ == Path::kTransposed) {
    Gather(staging_, packed,
           frame_.Table(shape_.pitch, shape_.lines, bytes_, shape_.pitch * bytes_),
           StrCat(shape_.Lanes(), " * ", shape_.lines));
  } else if (path_ == Path::kStrided) {
    const int spread = frame_.context.device.alignment / bytes_;
    Gather(staging_, packed, frame_.Table(shape_.size(), spread, bytes_, 0),
           StrCat(shape_.Elements(), " * ", spread));
  }
}

void Transfer::Send() {
  if (path_ != Path::kElements) Move("store");
}

}  // namespace crossfuse::tile
