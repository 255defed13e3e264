#include "tile/matrix_loops.h"

#include <algorithm>
#include <array>
#include <bit>

#include "tile/builder.h"

namespace crossfuse::tile {
namespace {

using enum Primitive;

// Something of a matrix's rows, and the same of its columns.
template <typename T>
using Pair = std::array<T, 2>;

enum Level : uint8_t { kStaging, kOperands, kSums };

// Every side of a tile is a multiple of this.
int Square(const MatrixUnit& unit) { return std::max(unit.a.rows, unit.a.columns); }
DType SumType(const MatrixUnit& unit) { return DotType(unit.operands, unit.operands).value(); }
// The dimension along which neighbours are adjacent.
int Dense(Order order) { return order == Order::kRowMajor ? 1 : 0; }

Expr CeilDiv(const Expr& a, const Expr& b) { return FloorDiv(a + b - 1, b); }

Expr CountTiles(const MatrixNest& nest) {
  return CountPositions(nest.grid, nest.matrix_axes) * CeilDiv(nest.rows, nest.tiling.rows) *
         CeilDiv(nest.columns, nest.tiling.columns);
}

Expr CountStages(const MatrixNest& nest) {
  return CountPositions(nest.grid, nest.term_axes) * CeilDiv(nest.terms, nest.tiling.stage());
}

Expr StagesPerPart(const MatrixNest& nest) {
  const Expr even = CeilDiv(CountStages(nest), nest.tiling.parts);
  return nest.unit.most_terms == INT64_MAX ? even
                                           : Min(even, nest.unit.most_terms / nest.tiling.stage());
}

class MatrixEmitter {
 public:
  MatrixEmitter(const MatrixNest& nest, const Context& context)
      : nest_(nest),
        tiling_(nest.tiling),
        unit_(nest.unit),
        cores_(context.machine.matrix),
        square_(Square(unit_)),
        positions_(nest.grid.rank(), Wide(0)) {}

  LoopCode Run() {
    code_.Do(Call(kMatrixBegin));
    for (Value& side : sides_) side = code_.Variable(0);
    const Expr units = CountTiles(nest_) * CountParts(nest_);
    code_.For(
        Turn(), SizeValue(units), Call(kCores), [&](const Value& number) { EmitTile(number); },
        "block");
    code_.Do(Call(kMatrixEnd));
    return {code_.Finish(), units};
  }

 private:
  // A range of rows, columns or terms.
  struct Span {
    Value first, count;
    int most = 0;
  };

  static Value Wide(int64_t n) { return c::Constant(c::kI64, n); }
  static Value Address(const Value& bytes) { return c::Cast(c::kU32, bytes); }
  Value Padded(const Value& n) { return code_.Let((n + (square_ - 1)) / square_ * square_); }

  // Takes the fastest digit off a number.
  Value Digit(Value& number, const Expr& base) {
    if (base == 1) return Wide(0);
    const Value digit = code_.Let(number % SizeValue(base));
    number = code_.Let(number / SizeValue(base));
    return digit;
  }
  Span TakeSpan(Value& number, const Expr& extent, int step) {
    const Value first = code_.Let(Digit(number, CeilDiv(extent, step)) * step);
    const Value count = c::Call({Op::kMin, DType::kI64}, {SizeValue(extent) - first, step});
    return {first, code_.Let(c::Cast(c::kI32, count)), step};
  }
  void TakePositions(Value& number, uint64_t axes) {
    for (int axis = nest_.grid.rank() - 1; axis >= 0; --axis) {
      if (axes & AxisBit(axis)) positions_[axis] = Digit(number, nest_.grid.extents[axis]);
    }
  }

  // The address of a matrix's element, at the present positions along the other axes.
  Value Locate(const StridedMatrix& matrix, const Pair<Span>& at) const {
    const Value index = IndexValue(matrix.index, [&](Var axis) { return positions_[axis.index]; }) +
                        at[0].first * SizeValue(matrix.strides[0]) +
                        at[1].first * SizeValue(matrix.strides[1]);
    return BufferPointer(matrix.buffer) + index * ByteSize(matrix.dtype);
  }

  // One unit fills a side of a level's buffer, and the next one then uses it.
  void HandOver(Level level, bool has_two_sides, c::Code::Body fill, c::Code::Body use) {
    const Value arguments[] = {static_cast<int>(level), sides_[level]};
    code_.Do(Call(kAcquire, arguments));
    fill();
    code_.Do(Call(kPublish, arguments));
    use();
    code_.Do(Call(kRelease, arguments));
    if (has_two_sides) code_.Assign(sides_[level], sides_[level] ^ 1);
  }

  // The bytes from one fractal to the next, down and across.
  Pair<Value> FractalSteps(const FractalLayout& layout, DType dtype, const Pair<Value>& size) {
    const int dense = Dense(layout.fractals),
              bytes = layout.rows * layout.columns * ByteSize(dtype);
    Pair<Value> steps;
    steps[dense] = bytes;
    steps[1 - dense] = code_.Let(Padded(size[dense]) * (bytes / Shape(layout)[dense]));
    return steps;
  }
  static Pair<int> Shape(const FractalLayout& layout) { return {layout.rows, layout.columns}; }

  void EmitTile(Value number) {
    const Span columns = TakeSpan(number, nest_.columns, tiling_.columns);
    const Span rows = TakeSpan(number, nest_.rows, tiling_.rows);
    TakePositions(number, nest_.matrix_axes);
    Value first = Wide(0), end = SizeValue(CountStages(nest_)), part = Wide(0);
    if (tiling_.parts > 1) {
      const Value length = code_.Let(SizeValue(StagesPerPart(nest_)));
      first = code_.Let(number * length);
      end = code_.Let(c::Call({Op::kMin, DType::kI64}, {first + length, end}));
      part = number * SizeValue(nest_.CountSums());
    }
    const DType dtype = SumType(unit_);
    const int bytes = tiling_.rows * tiling_.columns * ByteSize(dtype);
    const Value sums = code_.Let(Address(sides_[kSums] * bytes), "sums");
    const auto multiply = [&] {
      code_.For(
          first, end, 1,
          [&](const Value& stage) { EmitStage(stage, stage == first, rows, columns, sums); },
          "stage");
    };
    HandOver(kSums, 2 * bytes <= cores_.sum_bytes, multiply, [&] {
      const StridedMatrix& to = nest_.matrices[2];
      const auto [down, across] = FractalSteps(unit_.sums, dtype, {rows.count, columns.count});
      const int size = ByteSize(to.dtype);
      code_.Do(c::CallText(c::kVoid, StoreSumsFunction(dtype, to.dtype),
                           {sums, down, across, Locate(to, {rows, columns}) + part * size,
                            SizeValue(to.strides[0] * size), rows.count, columns.count}));
    });
  }

  void EmitStage(Value number, const Value& is_first, const Span& rows, const Span& columns,
                 const Value& sums) {
    const Span terms = TakeSpan(number, nest_.terms, tiling_.stage());
    TakePositions(number, nest_.term_axes);
    const int line_bytes = tiling_.stage() * ByteSize(unit_.operands);
    const Value start = code_.Let(sides_[kStaging] * ((rows.most + columns.most) * line_bytes));
    const Staged staged[] = {LayOut(0, start, {rows, terms}),
                             LayOut(1, start + rows.most * line_bytes, {terms, columns})};
    const auto step = [&](const Value& term) {
      const Value depth =
          code_.Let(c::Call({Op::kMin, DType::kI32}, {terms.count - term, tiling_.depth}));
      const Value operands = code_.Let(sides_[kOperands] * (cores_.operand_bytes / 2));
      const auto feed = [&] {
        Feed(staged[0], operands, term, depth);
        Feed(staged[1], operands, term, depth);
      };
      HandOver(kOperands, true, feed, [&] {
        // The unit finds its fractals from these sizes, so they must count any that only pad.
        const auto size = [&](const Value& n) { return square_ > unit_.sums.rows ? Padded(n) : n; };
        code_.Do(c::CallText(c::kVoid, MultiplyFunction(unit_.operands),
                             {sums, Address(operands), Address(operands), size(rows.count),
                              size(columns.count), depth, is_first & (term == 0)}));
      });
    };
    HandOver(
        kStaging, true, [&] { Copy(staged[0]), Copy(staged[1]); },
        [&] { code_.For(0, terms.count, tiling_.depth, step, "term"); });
  }

  // An operand in the staging buffer. Its lines are those of memory, and lie in bands. A band is
  // cut into strips that are as wide as a fractal.
  struct Staged {
    int operand;
    Value address;
    Pair<Span> spans;
    int lanes;  // The dimension that is dense in memory.
    bool transposes;
    int band;         // Its lines.
    Pair<int> piece;  // What is fed at once: a fractal, or a square that is transposed.
    Pair<int> steps;  // The bytes from one piece to the next.
  };

  const FractalLayout& LayoutOf(int operand) const { return operand == 0 ? unit_.a : unit_.b; }

  Staged LayOut(int operand, const Value& address, const Pair<Span>& spans) const {
    const FractalLayout& layout = LayoutOf(operand);
    const int own = Dense(layout.elements), bytes = ByteSize(unit_.operands);
    const int width = Shape(layout)[own], height = Shape(layout)[1 - own];
    const Pair<Expr>& strides = nest_.matrices[operand].strides;
    const int lanes = strides[own] != 1 && strides[1 - own] == 1 ? 1 - own : own;
    Staged s{operand, address, spans, lanes, lanes != own, spans[1 - lanes].most, Shape(layout)};
    if (s.transposes) s.piece = {square_, square_};
    // A square must be contiguous, so one that spans several strips needs a band of its own height.
    const bool banded = s.transposes && width < height;
    if (banded) s.band = square_;
    s.steps[lanes] = s.piece[lanes] * s.band * bytes;
    s.steps[1 - lanes] = s.piece[1 - lanes] * (banded ? spans[lanes].most : width) * bytes;
    return s;
  }

  void Copy(const Staged& s) {
    const StridedMatrix& matrix = nest_.matrices[s.operand];
    const Span &lines = s.spans[1 - s.lanes], &lanes = s.spans[s.lanes];
    const int bytes = ByteSize(matrix.dtype);
    const Value from = code_.Let(Locate(matrix, s.spans));
    const Value stride = SizeValue(matrix.strides[1 - s.lanes] * bytes);
    const auto copy = [&](const Value& to, const Value& start, const Value& count) {
      code_.Do(
          Call(kStage, {Address(to), s.band, start, stride, count, lanes.count}, matrix.dtype));
    };
    if (s.band == lines.most) return copy(s.address, from, lines.count);
    code_.For(0, lines.count, s.band, [&](const Value& line) {
      copy(s.address + line * (lanes.most * bytes), from + stride * line,
           c::Call({Op::kMin, DType::kI32}, {lines.count - line, s.band}));
    });
  }

  // One call moves a row or a column of pieces, whichever is the longer.
  void Feed(const Staged& s, const Value& to, const Value& term, const Value& depth) {
    const int terms = 1 - s.operand;
    Pair<Value> size = {s.spans[0].count, s.spans[1].count};
    Pair<int> most = {s.spans[0].most, s.spans[1].most};
    size[terms] = depth;
    most[terms] = tiling_.depth;
    const int inner = most[0] / s.piece[0] > most[1] / s.piece[1] ? 0 : 1, outer = 1 - inner;
    const Pair<int> fractal = Shape(LayoutOf(s.operand));
    const Pair<Value> steps = FractalSteps(LayoutOf(s.operand), unit_.operands, size);
    const auto step = [&](int d) { return steps[d] * (s.piece[d] / fractal[d]); };
    const Value from = code_.Let(s.address + term / s.piece[terms] * s.steps[terms]);
    const Value count = code_.Let(Padded(size[inner]) / s.piece[inner]);
    code_.For(0, code_.Let(Padded(size[outer]) / s.piece[outer]), 1, [&](const Value& i) {
      std::vector<Value> arguments = {s.operand,      Address(to + i * step(outer)),
                                      step(inner),    Address(from + i * s.steps[outer]),
                                      s.steps[inner], count};
      if (s.transposes) arguments.push_back(steps[fractal[0] < fractal[1] ? 0 : 1]);
      code_.Do(Call(s.transposes ? kFeedTransposed : kFeed, arguments, unit_.operands));
    });
  }

  const MatrixNest& nest_;
  const MatrixTiling& tiling_;
  const MatrixUnit& unit_;
  const MatrixCores& cores_;
  const int square_;
  std::vector<Value> positions_;  // By axis. Those within a tile stay 0.
  std::array<Value, 3> sides_;    // By level.
  c::Code code_;
};

}  // namespace

MatrixTiling ChooseMatrixTiling(const MatrixNest& given, const Context& context,
                                absl::Span<const int64_t> symbols) {
  const Expr all_terms = CountPositions(given.grid, given.term_axes) * given.terms;
  if (Evaluate(given.CountSums() * all_terms, symbols) == 0) return {.empty = true};
  const MachineModel& machine = context.machine;
  const MatrixCores& cores = machine.matrix;
  const int square = Square(given.unit), bytes = ByteSize(given.unit.operands);
  // Sizes that vary are rounded up, so that a few variants serve all of them.
  const auto fit = [&](const Expr& extent, int64_t most, int64_t multiple) {
    const int64_t size = Evaluate(extent, symbols);
    const int64_t rounded = extent.is_constant() ? size : std::bit_ceil<uint64_t>(size);
    return static_cast<int>(
        std::min(RoundUp(rounded, multiple), std::max(most / multiple, int64_t{1}) * multiple));
  };
  MatrixNest nest = given;
  MatrixTiling& t = nest.tiling;
  const int64_t area = cores.sum_bytes / ByteSize(SumType(nest.unit));
  t.rows = fit(nest.rows, int64_t{1} << (std::bit_width<uint64_t>(area) - 1) / 2, square);
  const int64_t longest = std::min(area / t.rows, machine.kLongestSide);
  t.columns = fit(nest.columns,
                  std::min<int64_t>(longest, cores.operand_bytes / 2 / bytes / square), square);
  const auto tiles = [&] { return Evaluate(CountTiles(nest), symbols); };
  for (;;) {
    int& longer = t.rows > t.columns ? t.rows : t.columns;
    if (tiles() >= cores.count || longer <= machine.kLeastSharedSide) break;
    longer = static_cast<int>(RoundUp(longer / 2, square));
  }
  t.depth = fit(nest.terms, cores.operand_bytes / 2 / bytes / std::max(t.rows, t.columns), square);
  const int64_t room = cores.staging_bytes / 2 / bytes / (t.rows + t.columns);
  t.steps = fit(nest.terms, std::min(room, machine.kLongestStage), t.depth) / t.depth;

  const int64_t terms = Evaluate(all_terms, symbols);
  const int64_t for_cores = std::min(cores.count / tiles(), terms / machine.kTermsPerPart);
  const int64_t for_accuracy = IsFloat(nest.unit.operands) ? terms / machine.kLongSumTerms : 0;
  const bool overflows = (context.general ? all_terms.max() : terms) > nest.unit.most_terms;
  t.parts = static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(
      std::max(for_cores, for_accuracy), overflows ? 2 : 1, MatrixTiling::kMostParts)));
  return t;
}

bool IsValidMatrixTiling(const MatrixNest& nest, const Context& context) {
  const MatrixTiling& t = nest.tiling;
  const MatrixCores& cores = context.machine.matrix;
  const int square = Square(nest.unit);
  const int64_t bytes = ByteSize(nest.unit.operands);
  return t.rows % square == 0 && t.columns % square == 0 && t.depth % square == 0 &&
         int64_t{t.rows} * t.columns * ByteSize(SumType(nest.unit)) <= cores.sum_bytes &&
         2 * bytes * std::max(t.rows, t.columns) * t.depth <= cores.operand_bytes &&
         2 * bytes * (t.rows + t.columns) * t.stage() <= cores.staging_bytes &&
         t.stage() <= nest.unit.most_terms;
}

Expr CountParts(const MatrixNest& nest) {
  return nest.tiling.parts == 1 ? 1 : CeilDiv(CountStages(nest), Max(StagesPerPart(nest), 1));
}

LoopCode EmitMatrixLoops(const MatrixNest& nest, const Context& context) {
  return MatrixEmitter(nest, context).Run();
}

}  // namespace crossfuse::tile
