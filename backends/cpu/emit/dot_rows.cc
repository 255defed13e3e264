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
        row_axis_(section_.parallel - 1) {}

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
  // How many elements ahead a load is prefetched, before and after one position along k.
  struct Lead {
    const Instr* load;
    Value *turn, *before, *after;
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
    sums_.resize(rows.size() * section_.stages.size());
    for (llvm::AllocaInst*& sum : sums_) sum = ir_.Variable(llvm::Constant::getNullValue(type));
    Loops(rows, section_.parallel);

    std::vector<Value*> totals;
    for (llvm::AllocaInst* sum : sums_) totals.push_back(ir_.Get(sum));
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
        vectors[i / 2] = EmitOp(ir_, Op::kAdd, operands_.multiply().sum, operands_.multiply().sum,
                                {ir_.CreateShuffleVector(vectors[i], vectors[i + 1], low),
                                 ir_.CreateShuffleVector(vectors[i], vectors[i + 1], high)});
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
    const std::vector<Lead> leads = Leads(rows[0], whole, begin, end);
    ir_.For(begin, rest, schedule_.lanes, [&](Value* position) {
      Prefetch(At(rows, whole, position), leads);
      for (int lane = 0; lane < schedule_.lanes; lane += whole.count) {
        operands_.Step(At(rows, whole, ir_.CreateAdd(position, ir_.getInt64(lane))), sums_);
      }
    });
    ir_.For(rest, end, whole.count, [&](Value* position) {
      Lanes some = whole;
      Value* left = ir_.CreateTrunc(ir_.CreateSub(end, position), ir_.getInt32Ty());
      some.mask = ir_.CreateICmpSLT(ir_.Lanewise(ir_.getInt32Ty(), some.Offsets()),
                                    ir_.Splat(left, some.count));
      operands_.Step(At(rows, some, position), sums_);
    });
  }

  Point Later(const Point& row, int rows) {
    return row.At(row_axis_, ir_.CreateAdd(row.position(row_axis_), ir_.getInt64(rows)));
  }

  // A stream leaves a row at the end of the block of k, and goes on at its start in the next row.
  std::vector<Lead> Leads(const Point& row, const Lanes& lanes, Value* begin, Value* end) {
    std::vector<Lead> leads;
    for (const Instr* load : operands_.Streams(row.At(lanes, begin), row_axis_)) {
      // The fewer products a byte has, the further the processor runs ahead of a stream by itself.
      const int width = ByteSize(load->dtype), columns = static_cast<int>(section_.stages.size());
      const int bytes = ir_.target().needs_deep_prefetch()
                            ? kDeepPrefetchBytes / std::clamp(width / columns, 1, 4)
                            : kStreamingPrefetchBytes;
      Value* distance = ir_.getInt64(bytes / width);
      Value* gap = ir_.getInt64(0);
      if (lanes.axis == section_.parallel) {
        gap = ir_.CreateSub(Later(row, 1).At(lanes, begin).EvaluateFirst(load->index),
                            row.At(lanes, end).EvaluateFirst(load->index));
      }
      Value* within_row =
          ir_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, distance, ir_.CreateSub(end, begin));
      distance = ir_.CreateSelect(ir_.CreateIsNull(gap), distance, within_row);
      leads.push_back({load, ir_.CreateSub(end, distance), distance, ir_.CreateAdd(distance, gap)});
    }
    return leads;
  }

  // Unless the weights stream, the next row is fetched. Where a cache line takes only a few
  // instructions, the processor runs far enough ahead by itself.
  void Prefetch(const Rows& rows, absl::Span<const Lead> leads) {
    const auto later_row = [&](int distance) {
      for (const Point& row : rows) {
        for (const Lead& lead : leads) {
          ir_.Prefetch(operands_.Address(Later(row, distance), *lead.load, ir_.getInt64(0)), 1);
        }
      }
    };
    if (schedule_.rows_ahead > 0) return later_row(schedule_.rows_ahead);
    const int level = ir_.target().needs_deep_prefetch() ? 1 : Ir::kNonTemporal;
    const auto stream = [&] {
      for (const Lead& lead : leads) {
        Value* turned = ir_.CreateICmpSGE(rows[0].position(schedule_.axis()), lead.turn);
        Value* distance = ir_.CreateSelect(turned, lead.after, lead.before);
        for (const Point& row : rows)
          ir_.Prefetch(operands_.Address(row, *lead.load, distance), level);
      }
    };
    ir_.IfStreaming(frame_.Field(offsetof(Task, run_input_bytes)), stream, [&] {
      if (operands_.work().size() > 1 || section_.stages.size() > 2) later_row(1);
    });
  }

  Frame& frame_;
  Ir& ir_;
  const Section& section_;
  const Schedule& schedule_;
  const DotOperands operands_;
  const int row_axis_;
  std::vector<llvm::AllocaInst*> sums_;  // For each row and stage.
};

}  // namespace

void EmitDotRows(Frame& frame) { DotRowsEmitter(frame).Emit(Point(frame)); }

}  // namespace crossfuse::cpu
