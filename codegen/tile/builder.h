// Writes the code of one loop nest, and keeps track of the scratchpad, the values in it, and which
// unit used it last. The scratchpad holds, in order:
//
//   temporaries | tables of offsets | inputs, sides 0 and 1 | outputs, sides 0 and 1
#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "c/code.h"
#include "crossfuse/device_api/analysis.h"
#include "tile/library.h"
#include "tile/schedule.h"

namespace crossfuse::tile {

// In the code, the present tile starts at position `a0` of axis 0 and has `n0` positions, over
// which a scalar loop runs as `j0`. Along axis -1 there is one position.
inline Value TileStart(int axis) { return c::Name(c::kI64, absl::StrCat("a", axis)); }
inline Value TileExtent(int axis) {
  return axis < 0 ? 1 : c::Name(c::kI32, absl::StrCat("n", axis));
}
inline Value Counter(int axis) { return axis < 0 ? 0 : c::Name(c::kI32, absl::StrCat("j", axis)); }

// An i64. `variable` gives the axes and values, if there are any.
Value IndexValue(const Expr& e, absl::FunctionRef<Value(Var)> variable);
Value SizeValue(const Expr& e);

// How a value lies in the scratchpad. It has only the tile's axes along which it varies, and with
// one axis it is a single line, whichever axis that is.
struct Layout {
  int line_axis = -1, lane_axis = -1;
  int lines = 1, pitch = 1;

  uint64_t axes() const { return AxisBit(line_axis) | AxisBit(lane_axis); }
  int size() const { return lines * pitch; }
  int stride(int axis) const {
    return axis < 0 ? 0 : axis == lane_axis ? 1 : axis == line_axis ? pitch : 0;
  }
  // Of the present tile.
  Value Lines() const { return TileExtent(line_axis); }
  Value Lanes() const { return TileExtent(lane_axis); }
  Value Elements() const { return line_axis < 0 ? Lanes() : Lines() * pitch; }
};

// Inputs and outputs belong to one step. A temporary is free again when its last Storage goes.
enum class Region : uint8_t { kTemporary, kInput, kOutput };
struct Allocation {
  Value address;
  Region region;

  Value At(const Value& bytes) const { return address + c::Cast(c::kU32, bytes); }
};
using Storage = std::shared_ptr<const Allocation>;

// An instruction's values over the present tile.
struct Tile {
  DType dtype = DType::kF32;
  Layout layout;
  Storage storage;
  Value scalar;  // With no storage, every element has this value.
};

enum class Unit : uint8_t { kVector, kScalar };

class TileBuilder {
 public:
  TileBuilder(const LoopNest& nest, const Context& context);

  Layout LayoutOf(uint64_t axes) const;
  // The elements of the present tile, in whole granules.
  Value Granules(const Layout& layout) const;

  Storage Allocate(int64_t elements, int element_bytes, Region region = Region::kTemporary);
  Tile New(DType dtype, const Layout& layout, Region region = Region::kTemporary);
  // A constant array of i32, in which lane w of line l is l * line_step + w * lane_step.
  Value Table(int lines, int pitch, int line_step, int lane_step);

  void Do(Primitive primitive, absl::Span<const Value> arguments = {}, DType element = DType::kI64);
  // Makes the next statements of that unit wait for the other one.
  void Use(Unit unit);
  // Runs the three parts of a step on one side of the buffers, and then changes sides.
  void Step(c::Code::Body load, c::Code::Body compute, c::Code::Body store);

  bool Has(const std::string& function) const { return library_.parameters.contains(function); }
  // Calls a function of the vector unit, with the count and the temporaries that it asks for.
  void Vector(const std::string& function, std::vector<Value> arguments, const Layout& layout);
  // Loops over the present tile along one axis; or on the scalar unit, over each element.
  void ForEach(int axis, c::Code::Body body);
  void ForEach(const Layout& layout, c::Code::Body body);

  // The element at `position`, or with none, the one at the loops' counters.
  Value Read(const Tile& tile, const Value& position = {}) const;
  void Write(const Tile& tile, const Value& scalar, const Value& position = {});
  // An index or guard, at the counters along the axes `looped` and the tile's start along the rest.
  Value Index(const Expr& e, uint64_t looped) const;
  Value Holds(const Guard& guard, uint64_t looped) const;

  void Fill(const Tile& tile, const Value& scalar, const Value& count);
  // The tile in storage of that layout, which has all of its axes. Expand copies only if it must.
  Tile Expand(const Tile& tile, const Layout& layout);
  Tile Copy(const Tile& tile, const Layout& layout, Region region = Region::kTemporary);

  // All the code, after the statements that lay out the scratchpad and fill the tables.
  c::Block Finish();
  int64_t scratch_bytes() const { return peak_[0] + table_bytes_ + 2 * (peak_[1] + peak_[2]); }

  const Section& section;
  const Tiling& tiling;
  const MachineModel& machine;
  const std::vector<Dependence> dependence;
  std::vector<Value> buffers;
  c::Code code;
  int scalar_loops = 0;

 private:
  const Dialect::Library& library_;
  Unit unit_ = Unit::kVector;
  std::map<int64_t, int64_t> taken_;              // The temporaries, from start to end.
  std::array<int64_t, 3> used_ = {}, peak_ = {};  // By region.
  std::map<std::array<int, 4>, int64_t> tables_;
  int64_t table_bytes_ = 0;

 public:
  // The instructions that have a value now. It is last, since its storage returns to `taken_`.
  std::map<int32_t, Tile> known;
};

// The parameters of a device kernel, and the variable that counts from the core whose turn it is to
// take the first unit of work.
inline Value BufferPointer(int i) { return c::Name(c::Global(c::kU8), absl::StrCat("b", i)); }
inline Value ScalarBits(int i) { return c::Name(c::kU64, absl::StrCat("k", i)); }
inline Value SymbolValue(int i) { return c::Name(c::kI64, absl::StrCat("s", i)); }
inline Value FaultWords() { return c::Name(c::Global(c::kU8), "faults"); }
inline Value Ticket() { return c::Name(c::kU64, "ticket"); }
inline Value Turn() { return c::Name(c::kI64, "turn", /*is_variable=*/true); }

}  // namespace crossfuse::tile
