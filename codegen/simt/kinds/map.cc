// The kinds in which no two threads combine anything along a row.
#include "simt/emit/section.h"
#include "simt/schedule/chooser.h"

namespace crossfuse::simt {

void NoColumns::Emit(SectionEmitter& out) const { out.AddMap(Store::Scope::kRow); }

Map Map::Choose(const Chooser& chooser, const Layout& layout) {
  const SectionFacts& facts = chooser.facts;
  const MachineModel& machine = chooser.machine;
  Map map = {layout};
  if (facts.Count(facts.all_axes()).max() / layout.lanes >= machine.min_unrolled_vectors &&
      facts.accesses().size() <= kMaxEarlyAccesses) {
    const int usual = machine.map_unroll * (layout.lanes > machine.few_lanes ? 1 : 2);
    map.unroll = chooser.Unroll(layout, 1, chooser.overrides.unroll.value_or(usual));
  }

  // Where the axis is shorter than a cache line, look for an access that goes on along another axis
  // than the one that threads would take next.
  const uint64_t others = facts.all_axes() & ~AxisBit(layout.axis);
  const int64_t run = chooser.extents[layout.axis];
  for (int i = 0; i < facts.accesses().size(); ++i) {
    const MemoryAccess& access = facts.accesses()[i];
    const int64_t run_bytes = run * ElementBytes(access);
    if (run_bytes >= kLineBytes || !facts.IsDirect(i) || (access.axes & others) != others) continue;
    const int next = chooser.DensestAxis(i, others);
    if (next < 0 || next == chooser.LastLongAxis(others) || chooser.Step(i, layout.axis) != 1 ||
        chooser.Step(i, next) != run || !facts.IsPointwise()) {
      continue;
    }
    const int line = PowerOfTwo(DivideUp(kLineBytes, run_bytes), 2, machine.max_short_axis_tile);
    map.tile = chooser.FitLanes(next, chooser.overrides.tile.value_or(line));
    if (map.tile > 1) map.tile_axis = next;
    break;
  }
  return map;
}

void Map::VisitFields(FieldVisitor visit) {
  Layout::VisitFields(visit);
  visit("unroll", &unroll, {1, 64});
  visit("tile_axis", &tile_axis, {.min = 0});
  visit("tile", &tile, PowersOfTwo(1, 64));
}

bool Map::Fits(const SectionFacts& facts) const {
  return Layout::Fits(facts) && facts.section().stages.empty() &&
         (tile_axis < 0 || facts.CanTile(axis, tile_axis));
}

void Map::Emit(SectionEmitter& out) const {
  for (Store::Scope scope : {Store::Scope::kElement, Store::Scope::kRow, Store::Scope::kColumn}) {
    out.AddMap(scope, *this);
  }
}

std::optional<PeeledMap> PeeledMap::Choose(const Chooser& chooser, const Layout& layout) {
  PeeledMap map = {chooser.Peel(layout)};
  if (!map.peeled()) return std::nullopt;
  const MachineModel& machine = chooser.machine;
  const int64_t vectors = chooser.extents[map.axis] / map.lanes;
  map.rows = {vectors < kBlockThreads                 ? machine.line_threads
              : vectors < machine.long_peeled_vectors ? machine.peeled_team
                                                      : map.threads,
              chooser.Unroll(map, 1, chooser.overrides.unroll.value_or(machine.map_unroll))};
  return map;
}

void PeeledMap::VisitFields(FieldVisitor visit) {
  Layout::VisitFields(visit);
  rows.VisitFields(visit);
}

bool PeeledMap::Fits(const SectionFacts& facts) const {
  return Layout::Fits(facts) && facts.IsPointwise() && rows.Fits(*this);
}

// Any axis of a pointwise section can serve as the direction of its rows.
void PeeledMap::Emit(SectionEmitter& out) const {
  out.AddPart([&](BodyEmitter& body) {
    Partials none;
    SweepEmitter(body, out.facts.all_axes() & ~AxisBit(axis), rows)
        .EmitChunks({.stores = out.facts.Stores(Store::Scope::kElement)}, none);
  });
}

void Columns::VisitFields(FieldVisitor visit) {
  Layout::VisitFields(visit);
  columns.VisitFields(visit, "column_");
}

bool Columns::Fits(const SectionFacts& facts) const {
  return Layout::Fits(facts) && !facts.CombinesAlongRows() && columns.Fits(*this);
}

void Columns::Emit(SectionEmitter& out) const {
  out.AddMap(Store::Scope::kElement);
  out.AddMap(Store::Scope::kRow);
  out.AddColumns(columns);
}

}  // namespace crossfuse::simt
