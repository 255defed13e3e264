// The state of a phase while its code is written: the scratchpad, the values in it, and which unit
// used it last.
//
// In that code, axis i of the present tile starts at `ai` and has `ni` positions, and a scalar loop
// runs over them as `ji`.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "crossfuse/codegen/simt/dialect.h"
#include "crossfuse/device_api/analysis.h"
#include "simt/code.h"
#include "tile/phase.h"

namespace crossfuse::tile {

// Scalar code is what the SIMT emitter writes for one thread, with this dialect's functions.
class ScalarDialect final : public simt::Dialect {
 public:
  explicit ScalarDialect(const tile::Dialect& dialect) : dialect_(dialect) {}

  std::string Preamble() const override { return dialect_.preamble(); }
  std::string MathFunction(absl::string_view name, DType dtype) const override;
  std::optional<std::string> Function(absl::string_view name) const override;

 private:
  // These speak of threads, so nothing here asks for them.
  std::string KernelPrefix(absl::string_view, int, int) const override { return ""; }
  std::string DeclareShared(absl::string_view, int64_t) const override { return ""; }
  std::string DeclareDynamicShared(absl::string_view) const override { return ""; }

  const tile::Dialect& dialect_;
};

// An i64 expression. `variable` names axes and values.
std::string IndexText(const Expr& e, absl::FunctionRef<std::string(Var)> variable);

// The layout of a value, which has only the tile's axes along which it varies. With one axis it is
// a single line, whichever axis that is.
struct Shape {
  int line_axis = -1, lane_axis = -1;
  int lines = 1, pitch = 1;

  uint64_t axes() const { return Bit(line_axis) | Bit(lane_axis); }
  int size() const { return lines * pitch; }
  int stride(int axis) const {
    return axis < 0 ? 0 : axis == lane_axis ? 1 : axis == line_axis ? pitch : 0;
  }
  // Of the present tile.
  std::string Lines() const { return line_axis < 0 ? "1" : absl::StrCat("n", line_axis); }
  std::string Lanes() const { return lane_axis < 0 ? "1" : absl::StrCat("n", lane_axis); }
  std::string Elements() const {
    return line_axis < 0 ? Lanes() : absl::StrCat(Lines(), " * ", pitch);
  }
};

// An address in the scratchpad. A temporary is free again when the last copy of this goes.
using Slot = std::shared_ptr<const std::string>;

struct Value {
  DType dtype = DType::kF32;
  Shape shape;
  Slot slot;
  std::string scalar;      // With no slot, an expression for all its elements.
  bool transient = false;  // It is in a step's input buffer.
};

// The type that a value has in the scratchpad.
inline DType Held(DType dtype) { return dtype <= DType::kI32 ? DType::kI32 : dtype; }
inline std::string Unsigned(DType dtype) { return absl::StrCat("u", BitWidth(dtype)); }

class Frame {
 public:
  enum class Unit : uint8_t { kVector, kScalar };
  enum class Region : uint8_t { kTemporary, kInput, kOutput };

  Frame(const Phase& phase, const Context& context);

  Shape ShapeOf(uint64_t axes) const;
  // The elements of the present tile, in whole granules.
  std::string Granules(const Shape& shape) const;

  Slot Allocate(int64_t elements, int element_bytes, Region region = Region::kTemporary);
  Value New(DType dtype, const Shape& shape, Region region = Region::kTemporary);
  // A constant array of i32, in which lane w of line l is l * line_step + w * lane_step.
  std::string Table(int lines, int pitch, int line_step, int lane_step);

  // Makes the next statements of that unit wait for the other one.
  void Use(Unit unit);
  // Between the two, the input and output regions belong to one step.
  void BeginStep();
  void EndStep();

  bool Has(const std::string& function) const;
  // Calls a function of the vector unit, with the temporaries that it asks for.
  void Vector(const std::string& function, std::vector<std::string> arguments, const Shape& shape);
  // Runs the statements of `body` on the scalar unit for each element.
  void ForEach(const Shape& shape, absl::FunctionRef<void()> body);

  // Within ForEach: the present element of a value, or the one at `position`.
  std::string Read(const Value& value, std::string position = "") const;
  void Write(const Value& value, const std::string& scalar, std::string position = "");
  // An index or guard, at the present element along `looped` and the tile's first along the rest.
  std::string Index(const Expr& e, uint64_t looped) const;
  std::string Holds(const Guard& guard, uint64_t looped) const;

  void Fill(const Value& value, const std::string& scalar, const std::string& count);
  // The value in a slot of that shape, which has all of its axes. Expand may return the same slot.
  Value Expand(const Value& value, const Shape& shape);
  Value Copy(const Value& value, const Shape& shape, Region region = Region::kTemporary);

  // The statements that go before all others.
  std::string Declarations() const;
  int64_t scratch_bytes() const;

  const Section& section;
  const Tiling& tiling;
  const Context& context;
  const ScalarDialect scalar_dialect;
  const std::vector<Dependence> dependence;
  simt::Code code;
  int scalar_loops = 0;

 private:
  Unit unit_ = Unit::kVector;
  std::map<int64_t, int64_t> taken_;  // The temporaries, from start to end.
  std::array<int64_t, 3> used_ = {}, peak_ = {};
  std::map<std::array<int, 4>, int64_t> tables_;
  int64_t table_bytes_ = 0;

 public:
  // The instructions that have a value now. It is last, since its slots return to `taken_`.
  std::map<int32_t, Value> known;
};

}  // namespace crossfuse::tile
