#include "tile/loops.h"

#include <algorithm>
#include <set>

#include "crossfuse/internal/sweeps.h"
#include "tile/compute.h"
#include "tile/tiling.h"
#include "tile/transfer.h"

namespace crossfuse::tile {
namespace {

// The work on one tile.
struct Step {
  std::vector<int32_t> kept;  // Instructions that stay known afterwards.
  std::vector<int> stages;    // Those that accumulate this tile.
  std::vector<int> stores;
};

class LoopEmitter {
 public:
  LoopEmitter(const LoopNest& nest, const Context& context)
      : b_(nest, context),
        context_(context),
        section_(nest.section),
        split_(nest.split),
        tile_(b_.LayoutOf(kAllAxes)),
        row_loops_(section_.parallel_axes() & ~nest.tiling.covered),
        column_loops_(section_.inner_axes() & ~nest.tiling.covered),
        result_of_(section_.stages.size()) {
    for (int32_t id = 0; id < std::ssize(section_.body); ++id) {
      if (section_.body[id].kind == Instr::Kind::kResult) result_of_[section_.body[id].ref] = id;
    }
  }

  LoopCode Run() {
    Step whole, columns;
    for (int i = 0; i < std::ssize(section_.stores); ++i) {
      const Store& store = section_.stores[i];
      (store.scope == Store::Scope::kColumn ? columns : whole).stores.push_back(i);
      if (store.scope == Store::Scope::kColumn)
        whole.stages.push_back(section_.body[store.value].ref);
    }
    for (int axis = 0; axis < section_.rank(); ++axis) {
      if (b_.tiling.covered & AxisBit(axis)) Enter(axis, 0, SizeValue(section_.extents[axis]));
    }
    if (row_loops_ != 0) Hoist(whole, row_loops_ | column_loops_, /*before_stages=*/true);

    for (int i : whole.stages) accumulators_[i] = NewAccumulator(b_, section_.stages[i], tile_);
    const bool serial = IsSerial(section_, context_);
    const Expr blocks = Tiles(row_loops_);
    const Value stride = serial ? 1 : Call(Primitive::kCores);
    ForTiles("block", row_loops_, Turn(), SizeValue(blocks), stride, [&](const Value&) {
      StartScans();
      column_loops_ == 0 && !split_ ? Run(whole) : RunSweeps();
    });
    for (size_t i = 0; i < columns.stores.size(); ++i) {
      const Store& store = section_.stores[columns.stores[i]];
      const int stage = whole.stages[i];
      const Tile& partial = b_.known[store.value] =
          Fold(b_, section_.stages[stage], accumulators_[stage], section_.inner_axes());
      Value& buffer = b_.buffers[store.buffer];
      buffer = buffer + Turn() * SizeValue(section_.columns() * ByteSize(partial.dtype));
    }
    if (!columns.stores.empty()) Run(columns);
    return {b_.Finish(), serial ? Expr(1) : blocks, b_.scratch_bytes(), b_.scalar_loops};
  }

 private:
  Expr Tiles(uint64_t axes) const { return CountTiles(section_, b_.tiling, axes); }

  // Declares where the present tile lies along an axis.
  void Enter(int axis, const Value& start, const Value& extent) {
    b_.code.Let(c::Cast(c::kI64, start), TileStart(axis)->name);
    if (tile_.axes() & AxisBit(axis)) b_.code.Let(c::Cast(c::kI32, extent), TileExtent(axis)->name);
  }

  // A loop over the tiles along these axes, in row-major order. Every iteration starts and ends on
  // the vector unit, so that the waits between units hold around the loop too.
  void ForTiles(const char* name, uint64_t axes, const Value& begin, const Value& end,
                const Value& stride, absl::FunctionRef<void(const Value&)> body) {
    const auto iteration = [&](const Value& number) {
      Value rest = number;
      for (int axis = section_.rank() - 1; axis >= 0; --axis) {
        if (!(axes & AxisBit(axis))) continue;
        axes &= ~AxisBit(axis);
        const Value tiles = SizeValue(Tiles(AxisBit(axis)));
        const Value left = SizeValue(section_.extents[axis]) - TileStart(axis);
        const int step = b_.tiling.step(axis);
        Enter(axis, (axes == 0 ? rest : rest % tiles) * step,
              c::Call({Op::kMin, DType::kI64}, {left, step}));
        if (axes != 0) rest = b_.code.Let(rest / tiles);
      }
      body(number);
      b_.Use(Unit::kVector);
    };
    b_.Use(Unit::kVector);
    b_.code.For(begin, end, stride, iteration, name);
  }

  void ForEachOperand(int32_t id, absl::FunctionRef<void(int32_t)> visit) const {
    const Instr& instr = section_.body[id];
    if (instr.kind == Instr::Kind::kResult) return visit(section_.stages[instr.ref].operands[0]);
    ForEachInput(instr, visit);
  }

  std::vector<int32_t> Roots(const Step& step) const {
    std::vector<int32_t> roots = step.kept;
    for (int i : step.stages) roots.push_back(section_.stages[i].operands[0]);
    std::ranges::copy(StoreInputs(section_, step.stores), std::back_inserter(roots));
    return roots;
  }

  // What a step has to compute, depth first, which keeps few values alive at once.
  std::vector<int32_t> Needed(const Step& step) const {
    std::vector<int32_t> order;
    std::vector<bool> seen(section_.body.size());
    const auto visit = [&](const auto& self, int32_t id) -> void {
      if (seen[id] || b_.known.contains(id)) return;
      seen[id] = true;
      ForEachOperand(id, [&](int32_t input) { self(self, input); });
      order.push_back(id);
    };
    for (const int32_t root : Roots(step)) visit(visit, root);
    return order;
  }

  // Computes once what a step needs that is the same along `axes`, and gives those instructions.
  std::vector<int32_t> Hoist(const Step& step, uint64_t axes, bool before_stages) {
    const auto invariant = [&](int32_t id) {
      const Dependence& on = b_.dependence[id];
      return !(on.axes & axes) && !on.after_scan && !(before_stages && on.sweep > 0);
    };
    std::set<int32_t> frontier;
    const auto consider = [&](int32_t id) {
      const Instr::Kind kind = section_.body[id].kind;
      const bool is_free = kind == Instr::Kind::kConstant || kind == Instr::Kind::kScalar;
      if (invariant(id) && !b_.known.contains(id) && !is_free) frontier.insert(id);
    };
    std::ranges::for_each(Roots(step), consider);
    for (const int32_t id : Needed(step)) {
      if (!invariant(id)) ForEachOperand(id, consider);
    }
    const Step once{.kept = {frontier.begin(), frontier.end()}};
    if (!frontier.empty()) Run(once);
    return once.kept;
  }

  void StartScans() {
    for (int i = 0; i < std::ssize(section_.stages); ++i) {
      const Stage& stage = section_.stages[i];
      if (stage.kind != Stage::Kind::kScan) continue;
      accumulators_[i] = NewAccumulator(b_, stage, b_.LayoutOf(section_.parallel_axes()));
    }
  }

  // All element stores share the last sweep, so that the others need no output buffers.
  void RunSweeps() {
    for (const Sweep& sweep :
         AssignSweeps(section_, context_.buffers, b_.dependence, {.stores_last = true})) {
      RunSweep({.stages = sweep.row_stages, .stores = sweep.stores});
    }
    Step rows;
    for (int i = 0; i < std::ssize(section_.stores); ++i) {
      if (section_.stores[i].scope == Store::Scope::kRow) rows.stores.push_back(i);
    }
    if (!rows.stores.empty()) Run(rows);
  }

  void RunSweep(const Step& step) {
    const std::vector<int32_t> hoisted = Hoist(step, column_loops_, /*before_stages=*/false);
    std::map<int, Tile> totals;  // The second accumulators of blocked sums.
    for (int i : step.stages) {
      const Stage& stage = section_.stages[i];
      accumulators_[i] = NewAccumulator(b_, stage, tile_);
      if (b_.tiling.blocked_sum && stage.combiner == Combiner::kSum &&
          IsFloat(accumulators_[i].dtype)) {
        totals[i] = NewAccumulator(b_, stage, tile_);
      }
    }
    const auto drain = [&] {
      for (const auto& [i, total] : totals) Drain(b_, section_.stages[i], total, accumulators_[i]);
    };
    Value begin = SizeValue(0), end = SizeValue(Tiles(column_loops_));
    if (split_) {
      const int axis = section_.parallel - 1;
      const Value parts = SizeValue(section_.extents[axis]);
      begin = TileStart(axis) * end / parts;
      end = (TileStart(axis) + 1) * end / parts;
    }
    ForTiles("step", column_loops_, begin, end, 1, [&](const Value& number) {
      Run(step);
      if (totals.empty()) return;
      b_.code.If(number % b_.machine.kSumBlockTiles == b_.machine.kSumBlockTiles - 1, [&] {
        drain();
        b_.Use(Unit::kVector);
      });
    });
    drain();
    for (const int32_t id : hoisted) b_.known.erase(id);
    for (int i : step.stages) {
      const Tile& total = totals.contains(i) ? totals[i] : accumulators_[i];
      b_.known[result_of_[i]] = Fold(b_, section_.stages[i], total, section_.parallel_axes());
      accumulators_.erase(i);
    }
  }

  void Run(const Step& step) {
    // A value's storage is freed with its last use.
    const std::vector<int32_t> order = Needed(step);
    std::map<int32_t, int> uses;
    for (const int32_t id : order) uses[id] = 0;
    const auto count = [&](int32_t id) {
      if (uses.contains(id)) ++uses[id];
    };
    const auto release = [&](int32_t id) {
      if (uses.contains(id) && --uses[id] == 0) b_.known.erase(id);
    };
    for (const int32_t id : order) ForEachOperand(id, count);
    std::ranges::for_each(Roots(step), count);

    std::map<int32_t, Transfer> loads;
    std::map<int, Transfer> stores;
    std::set<int32_t> in_output;
    for (int i : step.stores) {
      const Store& store = section_.stores[i];
      const Layout layout = b_.LayoutOf(ScopeAxes(section_, store));
      stores.try_emplace(i, b_, DescribeStore(section_, b_.dependence, i), layout);
      if (stores.at(i).StoresDirectly() && LayoutOf(store.value).axes() == layout.axes()) {
        in_output.insert(store.value);
      }
    }
    const auto load = [&] {
      for (const int32_t id : order) {
        if (section_.body[id].kind != Instr::Kind::kLoad) continue;
        loads.try_emplace(id, b_, DescribeLoad(section_, b_.dependence, id), LayoutOf(id));
        loads.at(id).StartLoad();
      }
    };
    const auto compute = [&] {
      for (const int32_t id : order) {
        const Region region = in_output.contains(id) ? Region::kOutput : Region::kTemporary;
        b_.known[id] = loads.contains(id) ? loads.at(id).FinishLoad() : Evaluate(id, region);
        ForEachOperand(id, release);
      }
      for (int i : step.stages) {
        const Stage& stage = section_.stages[i];
        Accumulate(b_, stage, accumulators_[i], b_.Expand(b_.known.at(stage.operands[0]), tile_));
        release(stage.operands[0]);
      }
      for (auto& [i, transfer] : stores) {
        transfer.PrepareStore(b_.known.at(section_.stores[i].value));
        ForEachInput(section_.stores[i], release);
      }
      for (const int32_t id : step.kept) Keep(b_.known.at(id));
    };
    b_.Step(load, compute, [&] {
      for (auto& [i, transfer] : stores) transfer.SendStore();
    });
  }

  Layout LayoutOf(int32_t id) const { return b_.LayoutOf(b_.dependence[id].axes); }

  // A stage's result is computed here only if the tile has all that it combines, or it is a scan.
  Tile Evaluate(int32_t id, Region region) {
    const Instr& instr = section_.body[id];
    if (instr.kind != Instr::Kind::kResult) return Compute(b_, id, region);
    const Stage& stage = section_.stages[instr.ref];
    const Tile& x = b_.known.at(stage.operands[0]);
    switch (stage.kind) {
      case Stage::Kind::kScan: return Scan(b_, stage, x, accumulators_[instr.ref]);
      case Stage::Kind::kRow:
      case Stage::Kind::kColumn:
      case Stage::Kind::kDot:  // The scheduler has taken these two out.
      case Stage::Kind::kSoftmaxDot:
      case Stage::Kind::kSort: break;  // It is of a version that no tile plugin declares.
    }
    return Fold(b_, stage, b_.Copy(x, tile_), b_.dependence[id].axes);
  }

  // Moves a value out of the step's buffers, and into a variable if it is a single element.
  void Keep(Tile& tile) {
    if (tile.storage && tile.layout.lane_axis < 0) {
      b_.Use(Unit::kScalar);
      tile = {.dtype = tile.dtype, .scalar = b_.code.Let(b_.Read(tile))};
    } else if (tile.storage && tile.storage->region == Region::kInput) {
      tile = b_.Copy(tile, tile.layout);
    }
  }

  TileBuilder b_;
  const Context& context_;
  const Section& section_;
  const bool split_;
  const Layout tile_;
  const uint64_t row_loops_, column_loops_;
  std::vector<int32_t> result_of_;    // By stage.
  std::map<int, Tile> accumulators_;  // By stage. A scan's is its carry.
};

}  // namespace

LoopCode EmitLoops(const LoopNest& nest, const Context& context) {
  return LoopEmitter(nest, context).Run();
}

}  // namespace crossfuse::tile
