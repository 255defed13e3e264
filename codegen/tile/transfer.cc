#include "tile/transfer.h"

#include <algorithm>
#include <utility>

#include "c/scalar_ops.h"

namespace crossfuse::tile {

using enum Primitive;

Transfer::Transfer(TileBuilder& b, MemoryAccess access, const Layout& layout)
    : b_(b),
      access_(std::move(access)),
      dtype_(access_.dtype),
      bytes_(ByteSize(dtype_)),
      layout_(layout),
      path_(ChoosePath()) {}

Transfer::Path Transfer::ChoosePath() const {
  const int lane = layout_.lane_axis;
  const auto stride = [&](const Expr& e, int axis) -> std::optional<Expr> {
    if (axis < 0) return Expr(0);
    const std::optional<Expr> step = StrideOf(e, axis);
    if (!step || AxesOf(e - *step * b_.section.axis(axis), b_.dependence) & AxisBit(axis)) {
      return std::nullopt;
    }
    return step;
  };
  if (access_.is_store() &&
      (access_.indirect || b_.section.stores[access_.store].mode == Store::Mode::kCombine)) {
    return Path::kElements;
  }
  const std::optional<Expr> along = stride(access_.index, lane);
  const std::optional<Expr> across = stride(access_.index, layout_.line_axis);
  if (along && across && !access_.indirect && access_.guard.empty()) {
    if (lane < 0 || along == Expr(1)) return Path::kBlock;
    if (bytes_ != 2 && bytes_ != 4) return Path::kElements;
    const bool aligned = layout_.lines * bytes_ % b_.machine.alignment == 0;
    return across == Expr(1) && aligned ? Path::kTransposed : Path::kStrided;
  }
  // A guard must leave one run of lanes, and for a store all or none.
  const bool runs = std::ranges::all_of(access_.guard, [&](const Expr& condition) {
    const std::optional<Expr> slope = stride(condition, lane);
    return slope && (access_.is_store() ? *slope == 0 : slope->is_constant());
  });
  return along == Expr(1) && runs ? Path::kLines : Path::kElements;
}

Value Transfer::Address(uint64_t looped) const {
  return b_.buffers[access_.buffer] + b_.Index(access_.index, looped) * bytes_;
}

Value Transfer::StrideBytes(int axis) const {
  return axis < 0 ? 0 : SizeValue(*StrideOf(access_.index, axis) * bytes_);
}

Value Transfer::StagedLine(int line_bytes) const {
  return staging_->At(layout_.line_axis < 0 ? 0 : Counter(layout_.line_axis) * line_bytes);
}

void Transfer::AllocateStaging(Region region) {
  const bool spread = path_ == Path::kStrided;
  staging_ = b_.Allocate(int64_t{layout_.size()} * (spread ? b_.machine.block_words : 1),
                         spread ? 4 : bytes_, region);
}

void Transfer::Move(Primitive direction) {
  const int line = layout_.line_axis, lane = layout_.lane_axis, block = b_.machine.alignment;
  const Value lines = layout_.Lines(), lanes = layout_.Lanes();
  const auto copy = [&](absl::Span<const Value> arguments) {
    b_.code.Do(Call(direction, arguments, dtype_), b_.Holds(access_.guard, AxisBit(line)));
  };
  if (path_ == Path::kBlock) {
    copy({staging_->address, layout_.pitch * bytes_, Address(0), StrideBytes(line), lines, lanes});
  } else if (path_ == Path::kTransposed) {
    copy({staging_->address, layout_.lines * bytes_, Address(0), StrideBytes(lane), lanes, lines});
  } else {
    b_.ForEach(line, [&] {
      const Value memory = Address(AxisBit(line));
      if (path_ == Path::kStrided) {
        copy({StagedLine(layout_.pitch * block), block, memory, StrideBytes(lane), lanes, 1});
      } else {
        copy({StagedLine(layout_.pitch * bytes_), 0, memory, 0, 1, lanes});
      }
    });
  }
}

void Transfer::Gather(const Storage& to, const Storage& from, const Value& offsets,
                      const Value& count) {
  b_.Use(Unit::kVector);
  b_.Do(kGather, {to->address, from->address, offsets, count}, dtype_);
}

void Transfer::StartLoad() {
  if (path_ == Path::kLines || path_ == Path::kElements) return;
  AllocateStaging(Region::kInput);
  Move(kLoad);
}

// The addresses may come from this very step, so these copies are waited for at once.
void Transfer::LoadLines() {
  AllocateStaging(Region::kTemporary);
  b_.Use(Unit::kVector);
  if (!access_.guard.empty()) {
    b_.Do(kFill, {staging_->address, 0, b_.Granules(layout_) * bytes_ / 2}, DType::kI16);
  }
  b_.Do(kVectorToLoad);
  if (access_.indirect) b_.Use(Unit::kScalar);
  const uint64_t line = AxisBit(layout_.line_axis);
  b_.ForEach(layout_.line_axis, [&] {
    const Value first = b_.code.Variable(c::Constant(c::kI64, 0));
    const Value end = b_.code.Variable(c::Cast(c::kI64, layout_.Lanes()));
    for (const Expr& condition : access_.guard) {
      const Value slope = SizeValue(*StrideOf(condition, layout_.lane_axis));
      b_.code.Do(c::CallText(c::kVoid, "xf_clip", {first, end, b_.Index(condition, line), slope}));
    }
    const Value arguments[] = {StagedLine(layout_.pitch * bytes_), c::Cast(c::kI32, first),
                               Address(line) + first * bytes_, c::Cast(c::kI32, end - first)};
    b_.code.Do(Call(kLoadPart, arguments, dtype_), first < end);
  });
  b_.Do(kLoadToVector);
  b_.Use(Unit::kVector);
}

Tile Transfer::FinishLoad() {
  if (path_ == Path::kElements) {
    const Tile tile = b_.New(dtype_, layout_);
    b_.ForEach(layout_, [&] {
      const Value bits = Call(kRead, {Address(layout_.axes())}, dtype_);
      b_.Write(tile,
               c::FromBits(dtype_, c::Select(b_.Holds(access_.guard, layout_.axes()), bits, 0)));
    });
    return tile;
  }
  if (path_ == Path::kLines) LoadLines();
  Storage packed = std::move(staging_);
  if (Gathers()) {
    const int block = b_.machine.alignment, lines = layout_.lines, pitch = layout_.pitch;
    const Storage spread = std::exchange(packed, b_.Allocate(layout_.size(), bytes_));
    Gather(packed, spread,
           path_ == Path::kStrided ? b_.Table(lines, pitch, pitch * block, block)
                                   : b_.Table(lines, pitch, bytes_, lines * bytes_),
           layout_.Elements());
  }
  if (Held(dtype_) == dtype_) return {dtype_, layout_, packed};
  const Tile tile = b_.New(dtype_, layout_);
  b_.Vector(NarrowFunction("widen", dtype_), {tile.storage->address, packed->address}, layout_);
  return tile;
}

bool Transfer::StoresDirectly() const {
  return (path_ == Path::kBlock || path_ == Path::kLines) && Held(dtype_) == dtype_;
}

void Transfer::StoreElements(const Tile& tile) {
  const Store& store = b_.section.stores[access_.store];
  const auto write = [&] {
    const Value address = b_.code.Let(Address(layout_.axes()));
    Value x = b_.code.Let(b_.Read(tile));
    if (store.mode == Store::Mode::kCombine) {
      const Value old = b_.code.Let(c::FromBits(dtype_, Call(kRead, {address}, dtype_)));
      x = c::Combine(store.combiner, dtype_, old, x);
    }
    b_.Do(kWrite, {address, c::Cast(c::Unsigned(8 * bytes_), c::ToBits(dtype_, x))}, dtype_);
  };
  b_.ForEach(layout_, [&] { b_.code.If(b_.Holds(store.guard, layout_.axes()), write); });
}

void Transfer::PrepareStore(const Tile& tile) {
  if (path_ == Path::kElements) return StoreElements(tile);
  if (StoresDirectly()) {
    const bool there = tile.storage && tile.storage->region == Region::kOutput &&
                       tile.layout.axes() == layout_.axes();
    staging_ = there ? tile.storage : b_.Copy(tile, layout_, Region::kOutput).storage;
    return;
  }
  AllocateStaging(Region::kOutput);
  Storage packed = b_.Expand(tile, layout_).storage;
  if (Held(dtype_) != dtype_) {
    const Storage wide =
        std::exchange(packed, Gathers() ? b_.Allocate(layout_.size(), bytes_) : staging_);
    b_.Vector(NarrowFunction("narrow", dtype_), {packed->address, wide->address}, layout_);
  }
  if (path_ == Path::kTransposed) {
    Gather(staging_, packed, b_.Table(layout_.pitch, layout_.lines, bytes_, layout_.pitch * bytes_),
           layout_.Lanes() * layout_.lines);
  } else if (path_ == Path::kStrided) {
    const int spread = b_.machine.alignment / bytes_;
    Gather(staging_, packed, b_.Table(layout_.size(), spread, bytes_, 0),
           layout_.Elements() * spread);
  }
}

void Transfer::SendStore() {
  if (path_ != Path::kElements) Move(kStore);
}

}  // namespace crossfuse::tile
