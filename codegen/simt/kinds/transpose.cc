// A block reads a square tile along one axis and does the stores along the other. The tile keeps
// each element in whole words, its rows are padded by one element, and neighbouring threads touch a
// patch that is as wide as the banks, so neither side has bank conflicts.
#include <algorithm>
#include <utility>

#include "simt/emit/section.h"
#include "simt/schedule/chooser.h"

namespace crossfuse::simt {
namespace {

int TileWords(const MemoryAccess& load) { return (ElementBytes(load) + 3) / 4; }
int TileBytes(int side, int words) { return side * (side + 1) * 4 * words; }

struct TileVector {
  Position position;
  Value along, across;  // Within the tile.
};

// The vectors that a thread has of the tile at `corner`, where they lie along `along`.
std::vector<TileVector> TileVectors(BodyEmitter& body, const Position& corner, int side, int along,
                                    int across) {
  Part& code = body.code;
  const int lanes = body.layout.lanes, patch = kBanks / lanes, count = side * side / lanes;
  std::vector<TileVector> vectors;
  for (int first = 0; first < count; first += code.threads) {
    const Value number = code.Let(code.thread + first);
    TileVector vector = {corner,
                         code.Let(number % patch * lanes + number / (patch * side) * kBanks),
                         code.Let(number / patch % side)};
    const Value valid = count < code.threads ? code.Let(number < count) : true;
    Place& place = vector.position.swept = body.NewPlace(corner.swept.axes, valid, along, lanes);
    for (const auto& [axis, offset] : {std::pair(along, vector.along), {across, vector.across}}) {
      place.first[axis] = code.Let(corner.swept.first[axis] + offset);
      const Expr& extent = body.section.extents[axis];
      if (extent.divisor() % side == 0) continue;
      place.valid = place.valid & code.Let(place.first[axis] < code.Uniform(extent));
    }
    vectors.push_back(std::move(vector));
  }
  return vectors;
}

Position LocateTile(BodyEmitter& body, const Transpose& schedule) {
  Part& code = body.code;
  Place corner = body.NewPlace(AxisBit(schedule.axis) | AxisBit(schedule.tile_axis), true, -1, 1);
  const uint64_t others = body.facts.all_axes() & ~corner.axes;
  code.blocks = body.facts.Count(others);
  Value rest = code.LetIndex(code.block), tile;
  for (int axis : {schedule.axis, schedule.tile_axis}) {
    const Expr tiles = CeilDiv(body.section.extents[axis], schedule.side);
    std::tie(rest, tile) = code.DivMod(rest, tiles);
    corner.first[axis] = code.Let(tile * schedule.side);
    code.blocks = code.blocks * tiles;
  }
  return {body.Locate(others, rest, true, 1), corner};
}

void EmitTile(BodyEmitter& body, const Transpose& s) {
  Part& code = body.code;
  const Position corner = LocateTile(body, s);
  std::vector<int32_t> loads;
  std::vector<Value> tiles;
  for (int access : s.tiled) {
    const MemoryAccess& load = body.facts.accesses()[access];
    loads.push_back(load.instr);
    tiles.push_back(code.Scratch(c::BitsTypeOf(load.dtype), code.scratch_bytes,
                                 TileBytes(s.side, TileWords(load))));
  }
  const auto element = [&](int tile, const Value& tiled, const Value& stored) {
    return c::Load(tiles[tile] + (tiled * (s.side + 1) + stored));
  };

  const std::vector<TileVector> reads = TileVectors(body, corner, s.side, s.tile_axis, s.axis);
  for (const TileVector& vector : reads) body.IssueLoads(loads, vector.position);
  for (const auto& [position, along, across] : reads) {
    for (int i = 0; i < loads.size(); ++i) {
      const Lanes values = body.Get(loads[i], position);
      for (int lane = 0; lane < s.lanes; ++lane) {
        const Value bits = c::ToBits(body.section.body[loads[i]].dtype, At(values, lane));
        code.Assign(element(i, along + lane, across), bits, position.valid());
      }
    }
  }
  code.Barrier();

  const std::vector<int> stores = body.facts.Stores(Store::Scope::kElement);
  const std::vector<TileVector> writes = TileVectors(body, corner, s.side, s.axis, s.tile_axis);
  for (const auto& [position, along, across] : writes) {
    for (int i = 0; i < loads.size(); ++i) {
      Lanes values;
      for (int lane = 0; lane < s.lanes; ++lane) {
        const Value bits = c::Select(position.valid(), element(i, across, along + lane), 0);
        values.push_back(code.Let(c::FromBits(body.section.body[loads[i]].dtype, bits)));
      }
      body.Define(loads[i], position, std::move(values));
    }
    body.IssueLoads(StoreInputs(body.section, stores), position);
  }
  for (const TileVector& vector : writes) body.EmitStores(stores, vector.position);
}

}  // namespace

std::optional<Transpose> Transpose::Choose(const Chooser& chooser) {
  const SectionFacts& facts = chooser.facts;
  const MachineModel& machine = chooser.machine;
  const int axis = chooser.BestAxis(facts.all_axes(), /*stores_only=*/true);
  if (!facts.IsPointwise() || chooser.extents[axis] < machine.min_tile_extent) return std::nullopt;
  const auto fits = [&](int side, int words, int max_words) {
    return words <= max_words && TileBytes(side, words) <= machine.device.shared_bytes;
  };
  std::vector<int> tiled;
  int tile_axis = -1, words = 0;
  for (int i = 0; i < facts.accesses().size(); ++i) {
    const MemoryAccess& load = facts.accesses()[i];
    if (load.is_store() || !facts.IsDirect(i)) continue;
    const int dense = chooser.DensestAxis(i, facts.all_axes());
    if (dense < 0 || dense == axis || (tile_axis >= 0 && dense != tile_axis) ||
        chooser.Step(i, axis) == 0 || chooser.extents[dense] < machine.min_tile_extent ||
        !fits(kBanks, words + TileWords(load), machine.max_tile_words)) {
      continue;
    }
    words += TileWords(load);
    tile_axis = dense;
    tiled.push_back(i);
  }
  if (tiled.empty()) return std::nullopt;
  Transpose transpose = {chooser.Vectorize(axis, tiled, tile_axis), tile_axis, tiled};
  transpose.threads = kBlockThreads;
  if (!fits(transpose.side, words, machine.large_tile_words)) transpose.side = kBanks;
  return transpose;
}

void Transpose::VisitFields(FieldVisitor visit) {
  Layout::VisitFields(visit);
  visit("tile_axis", &tile_axis);
  visit("tiled", &tiled);
  visit("side", &side, PowersOfTwo(kBanks, 2 * kBanks));
}

bool Transpose::Fits(const SectionFacts& facts) const {
  const auto is_load = [&](int i) { return facts.IsDirect(i) && !facts.accesses()[i].is_store(); };
  return Layout::Fits(facts) && facts.CanTile(axis, tile_axis) &&
         std::ranges::all_of(tiled, is_load);
}

void Transpose::Emit(SectionEmitter& out) const {
  out.AddPart([&](BodyEmitter& body) { EmitTile(body, *this); });
}

}  // namespace crossfuse::simt
