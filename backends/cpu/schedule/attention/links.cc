#include "schedule/attention/links.h"

#include <algorithm>
#include <bit>

#include "crossfuse/internal/grid.h"

namespace crossfuse::cpu {
namespace {

class LinkDecomposer : DotDecomposer {
 public:
  LinkDecomposer(ChainBuilder& c, const Contraction& product, const ContractionSchedule& s)
      : DotDecomposer(c.machine, c.kernel, product, s,
                      RoundUp(s.dot_form ? kKeysOfFewQueries : kChunkRows, s.rows), c.out),
        chain_(c) {
    tiles_ = c.TileBuffers();
    cold_ = c.schedule.few;
  }

  table::Link Run(int tile) {
    const ChainBuilder::Tile& sums = chain_.tiles[tile];
    sums_m_ = sums.stride;
    sums_n_ = sums.query_stride;
    ranged_rows_ = sums.span == ChainBuilder::Span::kKeys;
    table::ContractionT& t = DescribeProduct(chain_.number);
    t.link = true;
    t.parts = out_.Add(1);
    t.task_rows = chunk_;
    return {static_cast<uint32_t>(out_.table.contractions.size() - 1), static_cast<uint32_t>(tile)};
  }

 private:
  const ChainBuilder& chain_;
};

// As many accumulators as there are, in a tile no wider than the queries.
ContractionSchedule OuterTile(const ChainBuilder& c) {
  const int registers = c.machine.target.registers() - 1 - !c.machine.target.has_fma();
  int vectors = std::clamp(c.schedule.queries / c.lanes, 1, 4);
  while (vectors > 1 && 6 * vectors > registers) --vectors;
  const int rows =
      std::min({c.machine.accumulators / vectors, registers / vectors - 1, kMostTileRows});
  return {.rows = rows, .columns = vectors * c.lanes};
}

// For few queries.
ContractionSchedule DotTile(const ChainBuilder& c, bool across) {
  const int queries = c.schedule.queries;
  const int count =
      std::clamp(c.machine.accumulators / queries, 1, across ? kMostVectorsAcross : 4);
  const int rows = across ? static_cast<int>(std::bit_floor<unsigned>(count)) * c.lanes : count;
  return {.dot_form = true, .across = across, .rows = rows, .columns = queries};
}

}  // namespace

void AddScoreLink(ChainBuilder& c, const Chain::Dot& dot, int scores) {
  const Axes depth = ListAxes(c.section.stages[dot.stage].axes);
  Roles roles{&c.section,
              c.chain.batch,
              c.chain.keys,
              c.chain.queries,
              {{dot.stage, depth, {dot.of_keys}, {dot.of_queries}}}};
  DescribeOperands(roles);
  const int queries = c.schedule.queries;
  ContractionSchedule s = c.schedule.few ? DotTile(c, /*across=*/false) : OuterTile(c);
  s.depth =
      RoundUp(static_cast<int>(std::clamp<int64_t>(c.Count(depth).max(), 1, kDeepestScore)), 64);
  s.width = RoundUp(queries, s.columns);
  s.pack_b = true;
  s.pack_a = roles.dots[0].a.IsPagesApart() && s.rows > c.machine.crowded_rows;
  c.table.scores.push_back(
      LinkDecomposer(c, Contraction(c.machine.target, std::move(roles), s), s).Run(scores));
}

void AddSumLink(ChainBuilder& c, const Chain::Dot& dot, int weights, int sums) {
  const bool few = c.schedule.few;
  Roles roles{&c.section,
              c.chain.batch,
              c.chain.features,
              c.chain.queries,
              {{dot.stage,
                c.chain.keys,
                {c.b.Cast(dot.of_keys, c.chain.dtype)},
                {.value = c.Load(weights), .padded = true}}}};
  DescribeOperands(roles);
  const Operand& a = roles.dots[0].a;
  ContractionSchedule s = few ? DotTile(c, /*across=*/!a.along_k) : OuterTile(c);
  s.pack_a = !few && a.strides && IsWholePages(a.strides->step, c.chain.dtype) &&
             s.rows > c.machine.crowded_rows;
  s.depth = few ? kKeysOfFewQueries : kSummedKeys;
  s.width = RoundUp(std::min(c.schedule.queries, kDeepestScore), s.columns);
  c.table.sums.push_back(
      LinkDecomposer(c, Contraction(c.machine.target, std::move(roles), s), s).Run(sums));
}

}  // namespace crossfuse::cpu
