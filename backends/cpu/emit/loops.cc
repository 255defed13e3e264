#include "emit/loops.h"

#include <algorithm>

#include "schedule/machine_model.h"

namespace crossfuse::cpu {
namespace {

void Steps(const Point& outer, const Lanes& lanes, Value* begin, Value* end, Body body) {
  outer.ir().For(begin, end, lanes.count, [&](Value* position) {
    Point point = outer.At(lanes, position);
    body(point);
  });
}

void MaskedSteps(const Point& outer, Lanes lanes, Value* begin, Value* end, Body body) {
  Ir& ir = outer.ir();
  ir.For(begin, end, lanes.count, [&](Value* position) {
    Value* left = ir.CreateTrunc(ir.CreateSub(end, position), ir.getInt32Ty());
    lanes.mask = ir.CreateICmpSLT(ir.Lanewise(ir.getInt32Ty(), lanes.Offsets()),
                                  ir.Splat(left, lanes.count));
    Point point = outer.At(lanes, position);
    body(point);
  });
}

// Aligns the full steps of a line for non-temporal stores. The head's length follows from the index
// and not the address, so no result depends on addresses. Head and tail share their code.
//
//   y[1001:2002]     becomes     masked y[1001:1008], full steps to 2000, masked y[2000:2002]
void PeeledLoop(const Point& outer, const Lanes& full, Body body) {
  Ir& ir = outer.ir();
  const LoopNest& nest = outer.frame().nest();
  const Store& store = *LeadingStore(*nest.kernel, *nest.section, full.axis);
  const int unit =
      std::min(full.count, kCacheLineBytes / ByteSize(nest.kernel->buffers[store.buffer].dtype));
  Value* begin = outer.Begin(full.axis);
  Value* end = outer.End(full.axis);
  Value* head =
      ir.CreateAnd(ir.CreateNeg(outer.At(full.axis, begin).EvaluateFirst(store.index)), unit - 1);
  Value* aligned = ir.CreateBinaryIntrinsic(llvm::Intrinsic::smin, ir.CreateAdd(begin, head), end);
  Value* rest =
      ir.CreateSub(end, ir.CreateURem(ir.CreateSub(end, aligned), ir.getInt64(full.count)));
  ir.For(2, [&](Value* round) {
    Value* first = ir.CreateIsNull(round);
    MaskedSteps(outer, {full.axis, nest.schedule.tail_lanes}, ir.CreateSelect(first, begin, rest),
                ir.CreateSelect(first, aligned, end), body);
    Steps(outer, full, ir.CreateSelect(first, aligned, rest), rest, body);
  });
}

// Interleaves within groups of four lanes, and then swaps ever larger blocks: on x86 and NEON each
// of those shuffles is one instruction.
void TransposeSquare(Ir& ir, std::vector<Value*>& rows) {
  const int size = static_cast<int>(rows.size()), group = std::min(size, 4);
  std::vector<int> picks(size);
  for (int round = 1; round < group; round *= 2) {
    const std::vector<Value*> in = rows;
    for (int row = 0; row < size; ++row) {
      const int first = row - row % group + row % group / 2;
      for (int i = 0; i < size; ++i) {
        picks[i] = i - i % group + row % 2 * (group / 2) + i % group / 2 + i % 2 * size;
      }
      rows[row] = ir.CreateShuffleVector(in[first], in[first + group / 2], picks);
    }
  }
  for (int block = group; block < size; block *= 2) {
    const std::vector<Value*> in = rows;
    for (int row = 0; row < size; ++row) {
      for (int i = 0; i < size; ++i)
        picks[i] = (i & ~block) + (row & block) + (i & block ? size : 0);
      rows[row] = ir.CreateShuffleVector(in[row & ~block], in[row | block], picks);
    }
  }
}

}  // namespace

void ScalarLoops(const Point& outer, absl::Span<const int> axes, absl::Span<const int32_t> hoisted,
                 Body body) {
  Point point = outer;
  point.Hoist(hoisted);
  if (axes.empty()) return body(point);
  point.ir().For(point.Begin(axes[0]), point.End(axes[0]), 1, [&](Value* position) {
    ScalarLoops(point.At(axes[0], position), axes.subspan(1), hoisted, body);
  });
}

void VectorLoop(const Point& outer, int axis, Body body) {
  Ir& ir = outer.ir();
  const Schedule& schedule = outer.frame().nest().schedule;
  const Expr& extent = outer.frame().section().extents[axis];
  const Lanes full{axis, schedule.lanes, schedule.paired ? schedule.tail_lanes : 0};
  Value* begin = outer.Begin(axis);
  Value* end = outer.End(axis);
  if (schedule.peel) return PeeledLoop(outer, full, body);
  if (!schedule.has_aligned_steps() && !outer.frame().Spans(axis)) {
    Value* rest =
        ir.CreateSub(end, ir.CreateURem(ir.CreateSub(end, begin), ir.getInt64(full.count)));
    Steps(outer, full, begin, rest, body);
    return MaskedSteps(outer, {axis, schedule.tail_lanes}, rest, end, body);
  }
  if (extent.divisor() % full.count == 0) return Steps(outer, full, begin, end, body);
  Value* rest = begin;
  if (extent.max() >= full.count) {
    rest = ir.CreateSub(end, ir.CreateURem(end, ir.getInt64(full.count)));
    Steps(outer, full, begin, rest, body);
  }
  Lanes tail{axis, schedule.tail_lanes};
  if (extent.divisor() % tail.count == 0) return Steps(outer, tail, rest, end, body);
  if (extent.is_constant()) tail.active = static_cast<int>(extent.constant() % tail.count);
  MaskedSteps(outer, tail, rest, end, body);
}

void VectorLoops(const Point& outer, absl::Span<const int> axes, absl::Span<const int32_t> hoisted,
                 Body body) {
  ScalarLoops(outer, axes.first(axes.size() - 1), hoisted,
              [&](Point& point) { VectorLoop(point, axes.back(), body); });
}

void PaddedLoop(const Point& outer, int axis, Body body) {
  Steps(outer, {axis, outer.frame().nest().schedule.lanes}, outer.Begin(axis), outer.End(axis),
        body);
}

Value* HoldsSquares(const Point& outer) {
  Ir& ir = outer.ir();
  const Schedule& schedule = outer.frame().nest().schedule;
  const auto is_long = [&](int axis) {
    return ir.CreateICmpSGE(ir.CreateSub(outer.End(axis), outer.Begin(axis)),
                            ir.getInt64(schedule.tail_lanes));
  };
  return ir.CreateAnd(is_long(schedule.axis()), is_long(schedule.pack_order.back()));
}

void SquareLoops(const Point& outer, int32_t packed, absl::Span<const int32_t> hoisted, Body body) {
  Ir& ir = outer.ir();
  const Schedule& schedule = outer.frame().nest().schedule;
  const int size = schedule.tail_lanes;
  const Lanes read{schedule.pack_order.back(), size}, write{schedule.axis(), size};
  std::vector<int> others = schedule.order;
  std::erase_if(others, [&](int axis) { return axis == read.axis || axis == write.axis; });
  const auto cover = [&](int axis, absl::FunctionRef<void(Value*)> step) {
    Value* last = ir.CreateSub(outer.End(axis), ir.getInt64(size));
    ir.For(outer.Begin(axis), outer.End(axis), size, [&](Value* position) {
      step(ir.CreateBinaryIntrinsic(llvm::Intrinsic::smin, position, last));
    });
  };
  ScalarLoops(outer, others, hoisted, [&](Point& plane) {
    cover(write.axis, [&](Value* column) {
      cover(read.axis, [&](Value* row) {
        std::vector<Value*> lines(size);
        for (int i = 0; i < size; ++i) {
          Point point = plane.At(write.axis, ir.CreateAdd(column, ir.getInt64(i))).At(read, row);
          point.Compute({packed});
          lines[i] = ir.Splat(point.Get(packed), size);
        }
        TransposeSquare(ir, lines);
        for (int i = 0; i < size; ++i) {
          Point point = plane.At(read.axis, ir.CreateAdd(row, ir.getInt64(i))).At(write, column);
          point.Set(packed, lines[i]);
          body(point);
        }
      });
    });
  });
}

void Transpose(const Point& outer, int from, int to) {
  Ir& ir = outer.ir();
  const LoopNest& nest = outer.frame().nest();
  const int size = nest.schedule.tail_lanes;
  const Lanes read{nest.arrays[from].axes.back(), size}, write{nest.arrays[to].axes.back(), size};
  std::vector<int> others = nest.arrays[to].axes;
  std::erase_if(others, [&](int axis) { return axis == read.axis || axis == write.axis; });
  const auto square = [&](const Point& corner) {
    const auto line = [&](const Lanes& along, int across, int i) {
      return corner.At(along, corner.position(along.axis))
          .At(across, ir.CreateAdd(corner.position(across), ir.getInt64(i)));
    };
    std::vector<Value*> rows(size);
    for (int i = 0; i < size; ++i) rows[i] = line(read, write.axis, i).ReadArray(from);
    TransposeSquare(ir, rows);
    for (int i = 0; i < size; ++i) line(write, read.axis, i).WriteArray(to, rows[i]);
  };
  ScalarLoops(outer, others, {}, [&](Point& plane) {
    Steps(plane, read, plane.Begin(read.axis), plane.End(read.axis), [&](Point& strip) {
      Steps(strip, write, strip.Begin(write.axis), strip.End(write.axis), square);
    });
  });
}

}  // namespace crossfuse::cpu
