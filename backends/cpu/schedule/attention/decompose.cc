#include "schedule/attention/decompose.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"
#include "crossfuse/section/softmax.h"
#include "schedule/attention/key_range.h"
#include "schedule/attention/links.h"
#include "schedule/attention/sweeps.h"
#include "schedule/normalize.h"

namespace crossfuse::cpu {
namespace {

using Span = ChainBuilder::Span;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

class ChainDecomposer {
 public:
  explicit ChainDecomposer(ChainBuilder& c)
      : c_(c),
        b_(c.b),
        chain_(c.chain),
        home_(chain_.softmax ? table::Home_Segment : table::Home_Scratch) {}

  void Run() {
    DescribeSizes();
    AddKeyRange(c_);
    for (Instr& instr : c_.section.body) {
      if (SubtractedMaximum(c_.section, instr)) instr.tag = kNotPositive;
    }
    for (const Chain::Dot& dot : chain_.scores) {
      const int tile = c_.AddTile(chain_.dtype, Span::kKeys);
      AddScoreLink(c_, dot, tile);
      for (int32_t id : ResultsOf(dot, 0)) tiles_[id] = tile;
    }
    std::vector<int32_t> weights;
    for (const Chain::Dot& dot : chain_.sums) {
      const int32_t weight = chain_.softmax ? ExpandSoftmax(dot) : dot.of_queries;
      if (!chain_.features.empty()) weights.push_back(b_.Cast(weight, chain_.dtype));
    }
    AddSweeps(c_, weights, home_, tiles_);
    for (size_t i = 0; i < weights.size(); ++i) {
      sums_.push_back(c_.AddTile(chain_.dtype, Span::kFeatures, home_));
      AddSumLink(c_, chain_.sums[i], tiles_.at(weights[i]), sums_[i]);
    }
    if (chain_.softmax) {
      AddMerge();
      FinishSoftmax();
    } else {
      for (size_t i = 0; i < sums_.size(); ++i) {
        for (int32_t id : ResultsOf(chain_.sums[i], 0)) tiles_[id] = sums_[i];
      }
    }
    AddStores(Store::Scope::kRow, {});
    AddStores(Store::Scope::kAxes, chain_.features);
  }

 private:
  void DescribeSizes() {
    table::AttentionT& t = c_.table;
    const Expr keys = c_.Count(chain_.keys), queries = c_.Count(chain_.queries);
    const Expr tasks = c_.Count(chain_.batch) * CeilDiv(queries, c_.schedule.queries);
    t.section = c_.number;
    t.batch = c_.out.Add(c_.Count(chain_.batch));
    t.queries = c_.out.Add(queries);
    t.keys = c_.out.Add(keys);
    t.block = c_.schedule.queries;
    t.segment = c_.out.Add(c_.segment);
    t.sharing = c_.out.Add(1);
    // With few tasks, long rows are cut at fixed points, into parts.
    const Expr parts = Min(FloorDiv(kFewTasks, Max(tasks, 1)), FloorDiv(keys, kFewestKeysInPart));
    t.parts = c_.out.Add(chain_.softmax && !chain_.whole_rows ? Max(parts, 1) : 1);
  }

  std::vector<int32_t> ResultsOf(const Chain::Dot& dot, int result) const {
    std::vector<int32_t> ids;
    for (int32_t id = 0; id < std::ssize(c_.section.body); ++id) {
      const Instr& instr = c_.section.body[id];
      if (instr.kind == Instr::Kind::kResult && instr.ref == dot.stage && instr.result == result) {
        ids.push_back(id);
      }
    }
    return ids;
  }

  // A maximum that can be subtracted from -inf.
  int32_t Finite(int32_t maximum) {
    const double lowest = chain_.dtype == DType::kF64 ? std::numeric_limits<double>::lowest()
                                                      : std::numeric_limits<float>::lowest();
    return b_.Apply(Op::kMax, {maximum, b_.ConstantLike(maximum, lowest)});
  }

  // Gives the weights of a segment. One that would be subnormal is zero, since some processors
  // multiply those a hundred times slower.
  int32_t ExpandSoftmax(const Chain::Dot& dot) {
    const int32_t none = b_.ConstantLike(dot.of_queries, -kInfinity);
    int32_t score = dot.of_queries;
    if (const Guard guard = c_.section.stages[dot.stage].guard; !guard.empty()) {
      score = b_.Apply(Op::kSelect, {b_.Test(guard), score, none});
    }
    maximum_ = b_.Reduce(Combiner::kMax, {score});
    const int32_t gap = b_.Apply(Op::kSub, {score, Finite(maximum_)});
    const int32_t least = b_.ConstantLike(gap, chain_.dtype == DType::kF64 ? -708 : -87.3);
    const int32_t power = b_.Apply(Op::kSelect, {b_.Apply(Op::kLt, {gap, least}), none, gap});
    c_.section.body[power].tag = kNotPositive;
    const int32_t weight = b_.Apply(Op::kExp, {power});
    total_ = b_.Reduce(Combiner::kSum, {weight});
    return weight;
  }

  // The tiles of the total follow those of a segment, one for one.
  void AddMerge() {
    std::map<int, int> totals;
    for (int tile = 0, end = static_cast<int>(c_.tiles.size()); tile < end; ++tile) {
      if (c_.table.tiles[tile].home() != table::Home_Segment) continue;
      totals[tile] = c_.AddTile(chain_.dtype, c_.tiles[tile].span, table::Home_Total);
    }
    const int maximum = tiles_.at(maximum_), total = tiles_.at(total_);
    const int32_t peaks[] = {c_.Load(totals[maximum]), c_.Load(maximum)};
    const int32_t peak = b_.Apply(Op::kMax, {peaks[0], peaks[1]});
    std::vector<Store> stores = {c_.StoreTo(totals[maximum], peak)};
    std::map<int32_t, int> factors;
    for (int32_t own : peaks) {
      const int32_t factor = b_.Apply(Op::kExp, {b_.Apply(Op::kSub, {own, Finite(peak)})});
      factors[factor] = c_.AddTile(chain_.dtype, Span::kQueries);
      stores.push_back(c_.StoreTo(factors[factor], factor));
    }
    const auto merged = [&](int tile) {
      const int32_t old = b_.Apply(Op::kMul, {c_.Load(totals[tile]), stores[1].value});
      const int32_t own = b_.Apply(Op::kMul, {c_.Load(tile), stores[2].value});
      return c_.StoreTo(totals[tile], b_.Apply(Op::kAdd, {old, own}));
    };
    stores.push_back(merged(total));
    c_.table.merge.push_back(c_.AddPiece(stores, {}));
    for (int tile : sums_) {
      c_.table.merge.push_back(c_.AddPiece({merged(tile)}, chain_.features, factors));
    }
  }

  // Computes the stage's results from the merged tiles. A row without weights gives 0.
  void FinishSoftmax() {
    const int32_t total = c_.Load(tiles_.at(total_));
    const auto replace = [&](int result, int32_t value) {
      for (int32_t id : ResultsOf(chain_.sums[0], result)) c_.stand_ins[id] = value;
    };
    replace(1, b_.Apply(Op::kAdd, {c_.Load(tiles_.at(maximum_)), b_.Apply(Op::kLog, {total})}));
    if (sums_.empty()) return;
    const int32_t zero = b_.ConstantLike(total, 0);
    const int32_t inverse = b_.Apply(Op::kDiv, {b_.ConstantLike(total, 1), total});
    const int32_t scaled = b_.Apply(Op::kMul, {c_.Load(sums_[0]), inverse});
    replace(0, b_.Apply(Op::kSelect, {b_.Apply(Op::kEq, {total, zero}), zero, scaled}));
    inverse_ = inverse;
  }

  void AddStores(Store::Scope scope, const Axes& others) {
    std::vector<Store> stores;
    for (const Store& store : c_.section.stores) {
      if (store.scope == scope) stores.push_back(store);
    }
    const std::map<int32_t, int> loads = tiles_;
    if (scope == Store::Scope::kRow && inverse_ >= 0) {
      tiles_[inverse_] = c_.AddTile(chain_.dtype, Span::kQueries);
      stores.push_back(c_.StoreTo(tiles_[inverse_], inverse_));
    }
    if (!stores.empty()) c_.table.epilogue.push_back(c_.AddPiece(stores, others, loads));
  }

  ChainBuilder& c_;
  SectionBuilder& b_;
  const Chain& chain_;
  const table::Home home_;        // Of what a segment leaves behind.
  std::map<int32_t, int> tiles_;  // From instructions to the tiles that hold them.
  std::vector<int> sums_;
  int32_t maximum_ = -1, total_ = -1, inverse_ = -1;  // Of a softmax.
};

}  // namespace

void DecomposeChain(const MachineModel& machine, const Kernel& kernel, int section,
                    const AttentionSchedule& schedule, Decomposition& out) {
  ChainBuilder c(machine, kernel, section, ReadChain(kernel, kernel.sections[section]).value(),
                 schedule, out);
  ChainDecomposer(c).Run();
  out.parts[section] = {Normalize({kernel.symbols, {}, {}, {Section()}})};
}

}  // namespace crossfuse::cpu
