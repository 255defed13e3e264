// The loops of a phase. Cores take turns at its blocks of rows. If one tile spans the rows' whole
// length, a block is a single step; otherwise each pass is a loop of steps.
#include "tile/phase.h"

#include <algorithm>
#include <list>
#include <set>

#include "simt/scalar_ops.h"
#include "tile/compute.h"
#include "tile/frame.h"
#include "tile/transfer.h"

namespace crossfuse::tile {
namespace {

using absl::StrCat;
using Region = Frame::Region;
using Unit = Frame::Unit;

// The steps that a long sum takes before it moves to a second accumulator.
constexpr int kSumBlock = 128;

// Loads, then computation, then stores.
struct Step {
  std::vector<int32_t> kept;     // Instructions that stay known afterwards.
  std::vector<int32_t> results;  // Those whose stages accumulate this tile.
  std::vector<const Store*> stores;
};

class PhaseEmitter {
 public:
  PhaseEmitter(const Phase& phase, const Context& context)
      : frame_(phase, context),
        section_(phase.section),
        split_(phase.split),
        code_(frame_.code),
        tile_(frame_.ShapeOf(~uint64_t{0})),
        row_loops_(section_.parallel_axes() & ~phase.tiling.covered),
        column_loops_(section_.inner_axes() & ~phase.tiling.covered) {}

  PhaseCode Run() {
    Step whole, columns;
    for (const Store& store : section_.stores) {
      (store.scope == Store::Scope::kColumn ? columns : whole).stores.push_back(&store);
    }
    for (const Store* store : columns.stores) whole.results.push_back(store->value);
    for (int axis = 0; axis < section_.rank(); ++axis) {
      if (!(frame_.tiling.covered & Bit(axis))) continue;
      code_.Line("const i64 a", axis, " = 0;");
      code_.Line("const i32 n", axis, " = ", Text(section_.extents[axis]), ";");
    }
    if (row_loops_ != 0) Hoist(whole, row_loops_ | column_loops_, /*before_stages=*/true);

    for (const int32_t id : whole.results) {
      accumulators_[id] = NewAccumulator(frame_, StageOf(id), tile_);
    }
    const bool serial = IsSerial(section_, frame_.context);
    const Expr blocks = Steps(row_loops_);
    OpenLoop("block", row_loops_, "turn", Text(blocks), serial ? "1" : "xf_cores()");
    if (column_loops_ == 0 && !split_) {
      StartScans();
      Run(whole);
    } else {
      Stream();
    }
    CloseLoop();
    for (const Store* store : columns.stores) {
      const int32_t id = store->value;
      frame_.known[id] = Fold(frame_, StageOf(id), accumulators_[id]);
      code_.Line("b", store->buffer, " += turn * ",
                 Text(section_.columns() * ByteSize(section_.body[id].dtype)), ";");
    }
    if (!columns.stores.empty()) Run(columns);
    code_.Line("xf_end();");
    return {frame_.Declarations() + code_.text(), serial ? Expr(1) : blocks, frame_.scratch_bytes(),
            frame_.scalar_loops};
  }

 private:
  std::string Text(const Expr& e) const { return frame_.Index(e, 0); }
  const Stage& StageOf(int32_t result) const { return section_.stages[section_.body[result].ref]; }
  bool IsResult(int32_t id, Stage::Kind kind) const {
    return section_.body[id].kind == Instr::Kind::kResult && StageOf(id).kind == kind;
  }

  Expr Steps(uint64_t axes) const { return CountTiles(section_, frame_.tiling, axes); }

  // A loop over the tiles along these axes, in row-major order.
  void OpenLoop(const std::string& name, uint64_t axes, const std::string& begin,
                const std::string& end, const std::string& stride) {
    frame_.Use(Unit::kVector);
    code_.Open(StrCat("for (i64 ", name, " = ", begin, "; ", name, " < ", end, "; ", name,
                      " += ", stride, ")"));
    if (axes == 0) return;
    const std::string rest = code_.Variable("i64", name);
    for (int axis = section_.rank() - 1; axis >= 0; --axis) {
      if (!(axes & Bit(axis))) continue;
      axes &= ~Bit(axis);
      const std::string steps = Text(Steps(Bit(axis)));
      const int step = frame_.tiling.step(axis);
      code_.Line("const i64 a", axis, " = ", rest, axes == 0 ? "" : " % " + steps, " * ", step,
                 ";");
      if (axes != 0) code_.Line(rest, " /= ", steps, ";");
      if (!(tile_.axes() & Bit(axis))) continue;
      code_.Line("const i32 n", axis, " = xf_min_i64(", Text(section_.extents[axis]), " - a", axis,
                 ", ", step, ");");
    }
  }

  void CloseLoop() {
    frame_.Use(Unit::kVector);
    code_.Close();
  }

  void ForEachOperand(int32_t id, absl::FunctionRef<void(int32_t)> visit) const {
    if (section_.body[id].kind == Instr::Kind::kResult) return visit(StageOf(id).operands[0]);
    ForEachInput(section_.body[id], visit);
  }

  std::vector<int32_t> Roots(const Step& step) const {
    std::vector<int32_t> roots = step.kept;
    for (const int32_t result : step.results) roots.push_back(StageOf(result).operands[0]);
    for (const Store* store : step.stores)
      ForEachInput(*store, [&](int32_t id) { roots.push_back(id); });
    return roots;
  }

  // What a step has to compute, depth first, which keeps few values alive at once.
  std::vector<int32_t> Needed(const Step& step) const {
    std::vector<int32_t> order;
    std::vector<bool> seen(section_.body.size());
    const auto visit = [&](const auto& self, int32_t id) -> void {
      if (seen[id] || frame_.known.contains(id)) return;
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
      const Dependence& on = frame_.dependence[id];
      return !(on.axes & axes) && !on.after_scan && !(before_stages && on.pass > 0);
    };
    std::set<int32_t> frontier;
    const auto consider = [&](int32_t id) {
      if (invariant(id) && !frame_.known.contains(id) &&
          section_.body[id].kind > Instr::Kind::kScalar) {
        frontier.insert(id);
      }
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
    for (int32_t id = 0; id < std::ssize(section_.body); ++id) {
      if (!IsResult(id, Stage::Kind::kScan)) continue;
      accumulators_[id] =
          NewAccumulator(frame_, StageOf(id), frame_.ShapeOf(section_.parallel_axes()));
    }
  }

  // Element stores wait for the last pass, since they may replace what the others read.
  void Stream() {
    std::vector<Step> passes(1);
    const auto pass = [&](int32_t number) -> Step& {
      passes.resize(std::max<size_t>(passes.size(), number + 1));
      return passes[number];
    };
    for (int32_t id = 0; id < std::ssize(section_.body); ++id) {
      if (IsResult(id, Stage::Kind::kRow))
        pass(frame_.dependence[id].pass - 1).results.push_back(id);
    }
    Step elements, rows;
    for (const Store& store : section_.stores) {
      (store.scope == Store::Scope::kElement ? elements : rows).stores.push_back(&store);
    }
    for (const int32_t id : Roots(elements)) pass(frame_.dependence[id].pass);
    passes.back().stores = elements.stores;
    StartScans();
    for (const Step& step : passes) {
      if (!step.results.empty() || !step.stores.empty()) Sweep(step);
    }
    if (!rows.stores.empty()) Run(rows);
  }

  void Sweep(const Step& step) {
    const std::vector<int32_t> hoisted = Hoist(step, column_loops_, /*before_stages=*/false);
    std::map<int32_t, Value> totals;
    for (const int32_t id : step.results) {
      const Stage& stage = StageOf(id);
      accumulators_[id] = NewAccumulator(frame_, stage, tile_);
      if (frame_.tiling.long_rows && stage.combiner == Combiner::kSum &&
          IsFloat(section_.body[id].dtype)) {
        totals[id] = NewAccumulator(frame_, stage, tile_);
      }
    }
    const auto drain = [&] {
      for (const auto& [id, total] : totals) Drain(frame_, StageOf(id), total, accumulators_[id]);
    };
    std::string begin = "0", end = Text(Steps(column_loops_));
    if (split_) {
      const int part = section_.parallel - 1;
      const std::string share = StrCat(" * ", end, " / ", Text(section_.extents[part]));
      begin = StrCat("a", part, share);
      end = StrCat("(a", part, " + 1)", share);
    }
    OpenLoop("step", column_loops_, begin, end, "1");
    Run(step);
    if (!totals.empty()) {
      code_.OpenIf(StrCat("step % ", kSumBlock, " == ", kSumBlock - 1));
      drain();
      CloseLoop();
    }
    CloseLoop();
    drain();
    for (const int32_t id : hoisted) frame_.known.erase(id);
    for (const int32_t id : step.results) {
      frame_.known[id] =
          Fold(frame_, StageOf(id), totals.contains(id) ? totals[id] : accumulators_[id]);
      accumulators_.erase(id);
    }
  }

  void Run(const Step& step) {
    const std::vector<int32_t> order = Needed(step);
    std::map<int32_t, int> uses;
    for (const int32_t id : order) uses[id] = 0;
    const auto count = [&](int32_t id) {
      if (uses.contains(id)) ++uses[id];
    };
    const auto release = [&](int32_t id) {
      if (uses.contains(id) && --uses[id] == 0) frame_.known.erase(id);
    };
    for (const int32_t id : order) ForEachOperand(id, count);
    std::ranges::for_each(Roots(step), count);

    frame_.BeginStep();
    std::map<int32_t, Transfer> loads;
    for (const int32_t id : order) {
      if (section_.body[id].kind != Instr::Kind::kLoad) continue;
      const Shape shape = frame_.ShapeOf(frame_.dependence[id].axes);
      loads.try_emplace(id, frame_, section_.body[id], shape).first->second.StartLoad();
    }
    std::list<Transfer> stores;
    std::set<int32_t> in_output;
    for (const Store* store : step.stores) {
      const Shape shape =
          frame_.ShapeOf((store->scope == Store::Scope::kColumn ? 0 : section_.parallel_axes()) |
                         (store->scope == Store::Scope::kRow ? 0 : section_.inner_axes()));
      if (stores.emplace_back(frame_, *store, shape).StoresInPlace() &&
          frame_.ShapeOf(frame_.dependence[store->value].axes).axes() == shape.axes()) {
        in_output.insert(store->value);
      }
    }
    code_.Line("xf_before_compute(side);");
    for (const int32_t id : order) {
      const Region region = in_output.contains(id) ? Region::kOutput : Region::kTemporary;
      frame_.known[id] = loads.contains(id) ? loads.at(id).FinishLoad() : Evaluate(id, region);
      ForEachOperand(id, release);
    }
    for (const int32_t id : step.results) {
      const int32_t operand = StageOf(id).operands[0];
      Accumulate(frame_, StageOf(id), accumulators_[id],
                 frame_.Expand(frame_.known.at(operand), tile_));
      release(operand);
    }
    auto transfer = stores.begin();
    for (const Store* store : step.stores) {
      (transfer++)->Stage(frame_.known.at(store->value));
      ForEachInput(*store, release);
    }
    for (const int32_t id : step.kept) Keep(frame_.known.at(id));
    frame_.Use(Unit::kVector);
    code_.Line("xf_before_stores(side);");
    for (Transfer& store : stores) store.Send();
    frame_.EndStep();
  }

  Value Evaluate(int32_t id, Region region) {
    if (section_.body[id].kind != Instr::Kind::kResult) return Compute(frame_, id, region);
    const Stage& stage = StageOf(id);
    const Value& x = frame_.known.at(stage.operands[0]);
    if (stage.kind == Stage::Kind::kScan) return Scan(frame_, stage, x, accumulators_[id]);
    return Fold(frame_, stage, frame_.Copy(x, tile_));
  }

  // Moves a value out of the step's buffers, and into a variable if it is a single element.
  void Keep(Value& value) {
    if (value.slot && value.shape.lane_axis < 0) {
      frame_.Use(Unit::kScalar);
      value = {.dtype = value.dtype,
               .scalar = code_.Read(simt::TypeName(value.dtype), frame_.Read(value))};
    } else if (value.transient) {
      value = frame_.Copy(value, value.shape);
    }
  }

  Frame frame_;
  const Section& section_;
  const bool split_;
  simt::Code& code_;
  const Shape tile_;
  const uint64_t row_loops_, column_loops_;
  std::map<int32_t, Value> accumulators_;  // By result. A scan's is its carry.
};

}  // namespace

PhaseCode Emit(const Phase& phase, const Context& context) {
  return PhaseEmitter(phase, context).Run();
}

Expr CountTiles(const Section& section, const Tiling& tiling, uint64_t axes) {
  Expr count = 1;
  for (int axis = 0; axis < section.rank(); ++axis) {
    if (!(axes & ~tiling.covered & Bit(axis))) continue;
    count = count * FloorDiv(section.extents[axis] + (tiling.step(axis) - 1), tiling.step(axis));
  }
  return count;
}

bool IsSerial(const Section& section, const Context& context) {
  return std::ranges::any_of(section.stores, [&](const Store& store) {
    return store.mode == Store::Mode::kCombine ||
           (context.deterministic && store.index.Contains(VarKind::kValue));
  });
}

}  // namespace crossfuse::tile
