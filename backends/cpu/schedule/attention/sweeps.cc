#include "schedule/attention/sweeps.h"

#include <algorithm>

#include "crossfuse/device_api/analysis.h"
#include "crossfuse/internal/grid.h"
#include "schedule/loop_nest.h"

namespace crossfuse::cpu {
namespace {

struct ChainSweep {
  std::vector<int32_t> inputs;  // Of its stages and stores.
  std::vector<int32_t> saves, results;
  std::vector<Store> stores;
  std::vector<int32_t> reads;  // What it loads from tiles.
};

// A piece with row stages cannot transpose what it loads, so a map does that first.
bool LoadsAcross(const ChainBuilder& c, absl::Span<const int32_t> values) {
  return !c.schedule.few && !c.chain.queries.empty() &&
         std::ranges::any_of(Slice(c.section, values), [&](int32_t id) {
           const Instr& instr = c.section.body[id];
           return instr.kind == Instr::Kind::kLoad &&
                  (instr.index.axes() & c.section.inner_axes()) &&
                  (instr.index.axes() & AxisBit(c.chain.queries.back()));
         });
}

std::vector<ChainSweep> ListSweeps(const ChainBuilder& c, absl::Span<const int32_t> weights,
                                   absl::Span<const Dependence> dependence) {
  const Section& section = c.section;
  std::vector<ChainSweep> sweeps(1);
  const auto sweep_of = [&](int32_t value) -> ChainSweep& {
    const size_t number = dependence[value].sweep;
    sweeps.resize(std::max(sweeps.size(), number + 1));
    sweeps[number].inputs.push_back(value);
    return sweeps[number];
  };
  for (int32_t id = 0; id < std::ssize(section.body); ++id) {
    const Instr& instr = section.body[id];
    if (instr.kind != Instr::Kind::kResult || section.stages[instr.ref].is_dot()) continue;
    sweep_of(section.stages[instr.ref].operands[0]).results.push_back(id);
  }
  for (int32_t weight : weights) sweep_of(weight).saves.push_back(weight);
  for (const Store& store : section.stores) {
    if (store.scope == Store::Scope::kElement) sweep_of(store.value).stores.push_back(store);
  }
  if (!sweeps[0].results.empty() && LoadsAcross(c, sweeps[0].inputs)) {
    sweeps.insert(sweeps.begin(), {sweeps[0].inputs, sweeps[0].inputs});
  }
  return sweeps;
}

void SaveCostlyValues(const Section& section, absl::Span<const Dependence> dependence,
                      const std::map<int32_t, int>& scores, std::vector<ChainSweep>& sweeps) {
  std::vector<int> first_sweep(section.body.size(), -1);
  std::vector<int> cost(section.body.size());  // Of making it again, given what is saved.
  std::vector<bool> saved(section.body.size());
  for (const auto& [id, tile] : scores) saved[id] = true;
  for (int number = 0; number < std::ssize(sweeps); ++number) {
    for (size_t i = 0; i < cost.size(); ++i) {
      cost[i] = 0;
      if (saved[i] || !(dependence[i].axes & section.inner_axes())) continue;
      cost[i] = Cost(section.body[i]);
      ForEachInput(section.body[i],
                   [&](int32_t x) { cost[i] = std::min(cost[i] + cost[x], kReloadCost); });
    }
    ChainSweep& sweep = sweeps[number];
    const std::vector<int32_t> work = Slice(section, sweep.inputs, [&](int32_t i) {
      if (!saved[i] && first_sweep[i] >= 0 && cost[i] >= kReloadCost) {
        sweeps[first_sweep[i]].saves.push_back(i);
        saved[i] = true;
      }
      if (saved[i]) sweep.reads.push_back(i);
      return static_cast<bool>(saved[i]);
    });
    for (int32_t i : work) first_sweep[i] = first_sweep[i] < 0 ? number : first_sweep[i];
    for (int32_t i : sweep.saves) saved[i] = true;
  }
}

}  // namespace

void AddSweeps(ChainBuilder& c, absl::Span<const int32_t> weights, table::Home home,
               std::map<int32_t, int>& tiles) {
  const std::vector<Dependence> dependence = AnalyzeDependence(c.section);
  std::vector<ChainSweep> sweeps = ListSweeps(c, weights, dependence);
  SaveCostlyValues(c.section, dependence, tiles, sweeps);
  for (auto sweep = sweeps.begin(); sweep != sweeps.end(); ++sweep) {
    const std::map<int32_t, int> loads = tiles;
    const auto is_needed = [&](int32_t id) {
      return std::ranges::count(weights, id) > 0 ||
             std::any_of(sweep + 1, sweeps.end(),
                         [&](const ChainSweep& s) { return std::ranges::count(s.reads, id) > 0; });
    };
    const auto take_tile = [&](DType dtype) {
      for (int tile = 0; tile < std::ssize(c.tiles); ++tile) {
        const auto holds = [&](const auto& entry) { return entry.second == tile; };
        if (c.tiles[tile].span == ChainBuilder::Span::kKeys && c.tiles[tile].dtype == dtype &&
            std::ranges::none_of(tiles, [&](auto& e) { return holds(e) && is_needed(e.first); })) {
          std::erase_if(tiles, holds);
          return tile;
        }
      }
      return c.AddTile(dtype, ChainBuilder::Span::kKeys);
    };
    std::vector<Store> stores;
    for (int32_t id : sweep->saves) {
      if (tiles.contains(id) || !is_needed(id)) continue;
      const int tile = take_tile(c.b.TypeOf(id));
      stores.push_back(c.StoreTo(tiles[id] = tile, id));
    }
    stores.insert(stores.end(), sweep->stores.begin(), sweep->stores.end());
    for (int32_t id : sweep->results) {
      tiles[id] = c.AddTile(c.b.TypeOf(id), ChainBuilder::Span::kQueries, home);
      stores.push_back(c.StoreTo(tiles[id], id));
    }
    if (!stores.empty()) c.table.sweeps.push_back(c.AddPiece(stores, c.chain.keys, loads));
  }
}

}  // namespace crossfuse::cpu
