#include "emit/dot_across.h"

#include <numeric>

#include "emit/access.h"
#include "emit/dot_operands.h"
#include "emit/loops.h"
#include "schedule/machine_model.h"

namespace crossfuse::cpu {
namespace {

// The schedule's order has the summed axes first, and ends with the axis of the lanes. If its
// `rows` is 2, the axis before that one has two positions, which share the loads of a.
class DotAcrossEmitter {
 public:
  explicit DotAcrossEmitter(Frame& frame)
      : ir_(frame.ir()),
        section_(frame.section()),
        schedule_(frame.nest().schedule),
        operands_(frame),
        lines_(frame.nest().Loops(section_.parallel_axes())),
        axis_(schedule_.axis()),
        twin_axis_(schedule_.rows == 2 ? lines_[lines_.size() - 2] : -1) {}

  void Emit(const Point& start) {
    const auto outer = absl::MakeConstSpan(lines_).first(lines_.size() - schedule_.rows);
    ScalarLoops(start, outer, operands_.work(), [&](Point& point) { Tiles(point); });
  }

 private:
  using Vectors = std::vector<Point>;

  void Tiles(const Point& outer) {
    const Lanes whole{axis_, schedule_.tail_lanes};
    Value* begin = outer.Begin(axis_);
    Value* end = outer.End(axis_);
    Value* rest = ir_.CreateSub(
        end, ir_.CreateURem(ir_.CreateSub(end, begin), ir_.getInt64(schedule_.lanes)));
    ir_.For(begin, rest, schedule_.lanes, [&](Value* first) {
      RegisterTile(outer, whole, first, schedule_.lanes / whole.count);
    });
    ir_.For(rest, end, whole.count, [&](Value* first) {
      Lanes some = whole;
      Value* left = ir_.CreateTrunc(ir_.CreateSub(end, first), ir_.getInt32Ty());
      some.mask = ir_.CreateICmpSLT(ir_.Lanewise(ir_.getInt32Ty(), some.Offsets()),
                                    ir_.Splat(left, some.count));
      RegisterTile(outer, some, first, 1);
    });
  }

  void RegisterTile(const Point& outer, const Lanes& lanes, Value* first, int count) {
    Vectors vectors;
    for (int twin = 0; twin < schedule_.rows; ++twin) {
      const Point own = twin_axis_ < 0 ? outer : outer.At(twin_axis_, ir_.getInt64(twin));
      for (int i = 0; i < count; ++i) {
        vectors.push_back(own.At(lanes, ir_.CreateAdd(first, ir_.getInt64(i * lanes.count))));
      }
    }
    Type* type = Ir::Vector(ir_.RegisterType(operands_.multiply().sum), lanes.count);
    sums_.resize(vectors.size() * section_.stages.size());
    for (llvm::AllocaInst*& sum : sums_) sum = ir_.Variable(llvm::Constant::getNullValue(type));
    Loops(vectors, section_.parallel);

    std::vector<int> stores(section_.stores.size());
    std::iota(stores.begin(), stores.end(), 0);
    for (auto sum = sums_.begin(); Point & vector : vectors) {
      for (int stage : stores) vector.SetResults(stage, {ir_.Get(*sum++)});
      ir_.If(IsOwn(vector), [&] { EmitStores(vector, stores); });
    }
  }

  // Both twins are computed, but the other may be another task's.
  Value* IsOwn(const Point& vector) {
    if (twin_axis_ < 0) return nullptr;
    Value* twin = vector.position(twin_axis_);
    return ir_.CreateAnd(ir_.CreateICmpSLE(vector.Begin(twin_axis_), twin),
                         ir_.CreateICmpSLT(twin, vector.End(twin_axis_)));
  }

  void Loops(Vectors vectors, int axis) {
    if (axis == section_.rank()) {
      Prefetch(vectors[0], static_cast<int>(vectors.size()) / schedule_.rows);
      return operands_.Step(std::move(vectors), sums_);
    }
    for (Point& vector : vectors) vector.Hoist(operands_.work());
    ir_.For(vectors[0].Begin(axis), vectors[0].End(axis), 1, [&](Value* k) {
      Vectors inner;
      for (const Point& vector : vectors) inner.push_back(vector.At(axis, k));
      Loops(std::move(inner), axis + 1);
    });
  }

  void Prefetch(const Point& first, int count) {
    const int k = section_.rank() - 1;
    const Point later =
        first.At(k, ir_.CreateAdd(first.position(k), ir_.getInt64(schedule_.rows_ahead)));
    for (const Instr* load : operands_.Streams(first, k)) {
      const int line = kCacheLineBytes / ByteSize(load->dtype);
      for (int element = 0; element < count * first.lanes().count; element += line) {
        ir_.Prefetch(operands_.Address(later, *load, ir_.getInt64(element)), 2);
      }
    }
  }

  Ir& ir_;
  const Section& section_;
  const Schedule& schedule_;
  const DotOperands operands_;
  const std::vector<int> lines_;  // The loops over the batch and the lines of a.
  const int axis_, twin_axis_;
  std::vector<llvm::AllocaInst*> sums_;  // For each vector and stage.
};

}  // namespace

void EmitDotAcross(Frame& frame) { DotAcrossEmitter(frame).Emit(Point(frame)); }

}  // namespace crossfuse::cpu
