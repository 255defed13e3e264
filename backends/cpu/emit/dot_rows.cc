#include "emit/dot_rows.h"

#include <algorithm>
#include <numeric>

#include "emit/access.h"
#include "emit/dot_operands.h"
#include "emit/loops.h"
#include "emit/ops.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {
namespace {

class DotRowsEmitter {
 public:
  explicit DotRowsEmitter(Frame& frame)
      : frame_(frame),
        ir_(frame.ir()),
        section_(frame.section()),
        schedule_(frame.nest().schedule),
        operands_(frame),
        row_axis_(section_.parallel - 1),
        chains_(std::clamp<int>(
            ir_.target().registers() / 4 / schedule_.rows / std::ssize(section_.stages), 1,
            schedule_.lanes / schedule_.tail_lanes)) {}

  void Emit(const Point& start) {
    ScalarLoops(start, absl::MakeConstSpan(schedule_.order).first(row_axis_), operands_.work(),
                [&](Point& outer) {
                  Value* begin = outer.Begin(row_axis_);
                  Value* count = ir_.CreateSub(outer.End(row_axis_), begin);
                  Value* share = ir_.CreateUDiv(ir_.RoundUp(count, schedule_.rows),
                                                ir_.getInt64(schedule_.rows));
                  ir_.For(begin, ir_.CreateAdd(begin, share), 1,
                          [&](Value* first) { RegisterTile(outer, first, share); });
                });
  }

 private:
  using Rows = std::vector<Point>;
  // How much further on a load is prefetched.
  struct Lead {
    const Instr* load;
    Value* elements;
    int rows = 0;
  };

  // Each row of the tile works through a share of its own, so that memory is read in a few long
  // streams. Rows beyond the end repeat the last one, and are not stored.
  void RegisterTile(const Point& outer, Value* first, Value* share) {
    Value* last = ir_.CreateSub(outer.End(row_axis_), ir_.getInt64(1));
    const auto row = [&](int i) {
      return ir_.CreateAdd(first, ir_.CreateMul(share, ir_.getInt64(i)));
    };
    Rows rows;
    for (int i = 0; i < schedule_.rows; ++i) {
      rows.push_back(
          outer.At(row_axis_, ir_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, row(i), last)));
    }
    Type* type = Ir::Vector(ir_.RegisterType(operands_.multiply().sum),
                            schedule_.tail_lanes / operands_.multiply().group);
    for (std::vector<llvm::AllocaInst*>& chain : chains_) {
      chain.resize(rows.size() * section_.stages.size());
      for (llvm::AllocaInst*& sum : chain) sum = ir_.Variable(llvm::Constant::getNullValue(type));
    }
    Loops(rows, section_.parallel);

    std::vector<Value*> totals(chains_[0].size());
    for (const std::vector<llvm::AllocaInst*>& chain : chains_) {
      for (size_t i = 0; i < totals.size(); ++i) {
        totals[i] = totals[i] ? Add(totals[i], ir_.Get(chain[i])) : ir_.Get(chain[i]);
      }
    }
    totals = FoldEach(std::move(totals));
    std::vector<int> stores(section_.stores.size());
    std::iota(stores.begin(), stores.end(), 0);
    for (int i = 0; i < schedule_.rows; ++i) {
      ir_.If(i == 0 ? nullptr : ir_.CreateICmpSLE(row(i), last), [&] {
        for (int stage : stores) rows[i].SetResults(stage, {totals[i * stores.size() + stage]});
        EmitStores(rows[i], stores);
      });
    }
  }

  Value* Add(Value* x, Value* y) {
    return EmitOp(ir_, Op::kAdd, operands_.multiply().sum, operands_.multiply().sum, {x, y});
  }

  // The sum of each vector's lanes. Two vectors at a time fold into one, which halves the shuffles.
  std::vector<Value*> FoldEach(std::vector<Value*> vectors) {
    const int lanes = LaneCount(vectors[0]), count = static_cast<int>(vectors.size());
    for (int size = lanes; size > 1; size /= 2) {
      if (vectors.size() % 2 != 0) vectors.push_back(vectors.back());
      std::vector<int> low(lanes), high(lanes);
      for (int i = 0; i < lanes; ++i) {
        low[i] = i / (size / 2) * size + i % (size / 2);
        high[i] = low[i] + size / 2;
      }
      for (size_t i = 0; i < vectors.size(); i += 2) {
        vectors[i / 2] = Add(ir_.CreateShuffleVector(vectors[i], vectors[i + 1], low),
                             ir_.CreateShuffleVector(vectors[i], vectors[i + 1], high));
      }
      vectors.resize(vectors.size() / 2);
    }
    std::vector<Value*> totals(count);
    for (int i = 0; i < count; ++i) totals[i] = ir_.Extract(vectors[i / lanes], i % lanes, 1);
    return totals;
  }

  template <typename Where>
  static Rows At(Rows rows, const Where& where, Value* position) {
    for (Point& row : rows) row = row.At(where, position);
    return rows;
  }

  void Loops(Rows rows, int axis) {
    for (Point& row : rows) row.Hoist(operands_.work());
    Value* begin = rows[0].Begin(axis);
    Value* end = rows[0].End(axis);
    if (axis == schedule_.axis()) return Steps(rows, axis, begin, end);
    if (section_.extents[axis] != 2) {
      return ir_.For(begin, end, 1, [&](Value* i) { Loops(At(rows, axis, i), axis + 1); });
    }
    // Written out, a choice between two halves of a byte is no choice.
    for (Value* i : {ir_.getInt64(0), ir_.getInt64(1)}) {
      ir_.If(ir_.CreateAnd(ir_.CreateICmpSLE(begin, i), ir_.CreateICmpSLT(i, end)),
             [&] { Loops(At(rows, axis, i), axis + 1); });
    }
  }

  void Steps(const Rows& rows, int axis, Value* begin, Value* end) {
    const Lanes whole{axis, schedule_.tail_lanes};
    Value* rest = ir_.CreateSub(
        end, ir_.CreateURem(ir_.CreateSub(end, begin), ir_.getInt64(schedule_.lanes)));
    const std::vector<const Instr*> loads = operands_.Streams(rows[0].At(whole, begin), row_axis_);
    // Where a cache line takes only a few instructions, the processor runs far enough ahead by
    // itself, unless the line has to come from memory.
    const bool busy = operands_.work().size() > 1 || section_.stages.size() > 2;
    const auto cached = [&] {
      const int ahead = std::max<int>(schedule_.rows_ahead, busy);
      std::vector<Lead> leads;
      for (const Instr* load : loads) {
        if (ahead > 0) leads.push_back({load, ir_.getInt64(0), ahead});
      }
      WholeSteps(rows, begin, rest, leads, 1);
    };
    if (schedule_.rows_ahead > 0 || loads.empty()) {
      cached();
    } else {
      ir_.IfStreaming(
          frame_.Field(offsetof(Task, run_input_bytes)),
          [&] { StreamedSteps(rows, begin, rest, end, loads); }, cached);
    }
    ir_.For(rest, end, whole.count, [&](Value* position) {
      Lanes some = whole;
      Value* left = ir_.CreateTrunc(ir_.CreateSub(end, position), ir_.getInt32Ty());
      some.mask = ir_.CreateICmpSLT(ir_.Lanewise(ir_.getInt32Ty(), some.Offsets()),
                                    ir_.Splat(left, some.count));
      operands_.Step(At(rows, some, position), chains_[0]);
    });
  }

  Point Later(const Point& row, int rows) {
    if (rows == 0) return row;
    return row.At(row_axis_, ir_.CreateAdd(row.position(row_axis_), ir_.getInt64(rows)));
  }

  // This loop decides nothing, and is fastest where each distance is a constant.
  void WholeSteps(const Rows& rows, Value* begin, Value* end, absl::Span<const Lead> leads,
                  int level) {
    const Lanes whole{schedule_.axis(), schedule_.tail_lanes};
    ir_.For(begin, end, schedule_.lanes, [&](Value* position) {
      for (const Point& row : At(rows, whole, position)) {
        for (const Lead& lead : leads) {
          ir_.Prefetch(operands_.Address(Later(row, lead.rows), *lead.load, lead.elements), level);
        }
      }
      for (int lane = 0; lane < schedule_.lanes; lane += whole.count) {
        ir_.KeepLoadsBelow();
        operands_.Step(At(rows, whole, ir_.CreateAdd(position, ir_.getInt64(lane))),
                       chains_[lane / whole.count % chains_.size()]);
      }
    });
  }

  // A stream leaves a row at the end of the block of k, and goes on at its start in the next row.
  // If there is a gap between the two, the last steps are a second leg that prefetches beyond it.
  void StreamedSteps(const Rows& rows, Value* begin, Value* rest, Value* end,
                     absl::Span<const Instr* const> loads) {
    const Lanes whole{schedule_.axis(), schedule_.tail_lanes};
    std::vector<Value*> gaps;
    Value* turns = ir_.getFalse();
    int width = 1;
    for (const Instr* load : loads) {
      width = std::max(width, ByteSize(load->dtype));
      gaps.push_back(
          whole.axis != section_.parallel
              ? ir_.getInt64(0)
              : ir_.CreateSub(Later(rows[0], 1).At(whole, begin).EvaluateFirst(load->index),
                              rows[0].At(whole, end).EvaluateFirst(load->index)));
      turns = ir_.CreateOr(ir_.CreateIsNotNull(gaps.back()), turns);
    }
    const int bytes = StreamLeadBytes(ir_.target(), schedule_.rows);
    Value* far = ir_.getInt64(llvm::alignTo(bytes / width, schedule_.lanes));
    Value* last_leg = ir_.CreateSelect(
        turns, ir_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, far, ir_.CreateSub(rest, begin)),
        ir_.getInt64(0));
    std::vector<Lead> before, after;
    for (size_t i = 0; i < loads.size(); ++i) {
      before.push_back({loads[i], far});
      after.push_back({loads[i], ir_.CreateAdd(last_leg, gaps[i])});
    }
    const int level = ir_.target().needs_deep_prefetch() ? 1 : Ir::kNonTemporal;
    Value* turn = ir_.CreateSub(rest, last_leg);
    WholeSteps(rows, begin, turn, before, level);
    if (whole.axis == section_.parallel) WholeSteps(rows, turn, rest, after, level);
  }

  Frame& frame_;
  Ir& ir_;
  const Section& section_;
  const Schedule& schedule_;
  const DotOperands operands_;
  const int row_axis_;
  // Each has a sum for each row and stage. A small tile would wait for its own results, so the
  // vectors of a step take turns among several.
  std::vector<std::vector<llvm::AllocaInst*>> chains_;
};

}  // namespace

void EmitDotRows(Frame& frame) { DotRowsEmitter(frame).Emit(Point(frame)); }

}  // namespace crossfuse::cpu
